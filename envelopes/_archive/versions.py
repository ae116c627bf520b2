"""TorchServe's versions are free text, usually `1.0`. TF-Serving's and Triton's clients count in whole numbers."""

from __future__ import annotations

import re

_WHOLE = re.compile(r"([0-9]{1,18})(?:\.0+)*")
_RELEASE = re.compile(r"v?([0-9]+(?:\.[0-9]+)*)(.*)", re.DOTALL)


def whole_number(version: str) -> int | None:
    match = _WHOLE.fullmatch(version)
    return int(match[1]) if match else None


def version_order(version: str) -> tuple[list[int], bool, list[str]]:
    """A sort key: 9 < 10, 1.9 < 1.10, and 2.0-rc1 < 2.0. A version that starts with no number is below them all."""
    match = _RELEASE.fullmatch(version)
    numbers, suffix = ([int(part) for part in match[1].split(".")], match[2]) if match else ([], version)
    return numbers, not suffix, [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", suffix)]
