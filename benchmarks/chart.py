"""Draws the throughput table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.load import Measurement

_OURS = ("rows", "tensors", "native", "native-grpc", "java", "java-grpc")


def draw(results: Mapping[str, Mapping[str, Measurement | None]], file: Path) -> None:
    workloads = list(next(iter(results.values())))
    figure = Figure(figsize=(2.5 * len(workloads) + 1, 0.3 * len(results) + 1.1), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    colours = ["#1f6fb2" if name in _OURS else "#d9d9d9" if name == "floor" else "#8c8c8c" for name in results]
    for panel, workload in zip(panels, workloads):
        rates = [one.per_second if (one := row[workload]) else 0 for row in results.values()]
        bars = panel.barh(list(results), rates, color=colours)
        panel.bar_label(bars, [f"{rate:,.0f}" if rate else "–" for rate in rates], padding=3, fontsize=9)
        panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(rates)))
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Requests a second; longer is better. Blue is this project.", fontsize=10)
    figure.savefig(file, dpi=110)
