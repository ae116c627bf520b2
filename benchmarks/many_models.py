"""How long thirty small models take to be ready on each engine, and how much memory they then hold. Linux only."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import psutil
import requests
from support.gateway import gateway
from support.rig import archive

from benchmarks.servers import MODELS
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import WORKLOADS

_COUNT = 30


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        for number in range(_COUNT):
            archive(store, f"m{number}", MODELS / "tensor_echo.py")
        native, java = (_measure(Path(store), engine) for engine in ("native", "torchserve"))
    print_heading(f"{_COUNT} models", ["Ready after, s", "Memory (PSS), MB"])
    for label, (seconds, megabytes) in {"native": native, "java": java}.items():
        print_row(label, [f"{seconds:.1f}", f"{megabytes:,.0f}"])
    print_row("native / java", [f"{ours / theirs:.2f}" for ours, theirs in zip(native, java)])


def _measure(store: Path, engine: str) -> tuple[float, float]:
    """Memory is read after each model has answered once."""
    started, workload = time.monotonic(), WORKLOADS["small-json"]
    with gateway(store, "--engine", engine) as running:
        seconds = time.monotonic() - started
        body, headers = workload.request()
        for number in range(_COUNT):
            response = requests.post(f"{running.url}/v2/models/m{number}/infer", body, headers=headers, timeout=60)
            workload.check(response.json()["outputs"][0]["data"])
        family = [psutil.Process(running.process.pid), *running.family()]
        return seconds, sum(process.memory_full_info().pss for process in family) / 1e6


if __name__ == "__main__":
    main()
