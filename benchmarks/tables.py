"""Prints Markdown tables, as the manual has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

LATENCY_CORNER = "requests/s (p50, p99 in ms)"


def print_heading(corner: str, columns: Sequence[str]) -> None:
    print_row(corner, columns)
    print_row("---", ["---"] * len(columns))


def print_row(label: str, cells: Iterable[object]) -> None:
    print(f"| {label} | {' | '.join(map(str, cells))} |", flush=True)
