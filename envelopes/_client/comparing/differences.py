"""Where two JSON values differ, in words."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from envelopes._tensors.errors import quote

_NUMBERS = frozenset({int, float})
_SHOWN_BEFORE = 20  # characters, before the place where two long texts part
_SHORT_TEXT = 60


def differences(a: Any, b: Any, tolerance: float, path: str = "") -> Iterator[str]:
    """Floats may be `tolerance` apart. Integers, which may be classes or ids, must be equal."""
    where = path or "the body"
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            inner = f"{path}.{key}" if path else str(key)
            if key not in a or key not in b:
                yield f"{inner}: only in {'A' if key in a else 'B'}, as {quote(a[key] if key in a else b[key])}"
            elif key == "shape" and a[key] != b[key]:
                yield f"{inner}: {_versus(a[key], b[key])}"
            else:
                yield from differences(a[key], b[key], tolerance, inner)
    elif isinstance(a, list) and isinstance(b, list):
        yield from _list_differences(a, b, tolerance, path)
    elif type(a) in _NUMBERS and type(b) in _NUMBERS:
        if _gap(a, b, tolerance):
            yield f"{where}: {_versus(a, b)}"
    elif type(a) is not type(b):
        yield f"{where}: {_versus(a, b)}"
    elif a != b:
        documents = _document(a), _document(b)
        if None not in documents:  # JSON text in a BYTES element, whose floats get the tolerance too
            yield from differences(*documents, tolerance, path)
        else:
            yield f"{where}: {_text_difference(a, b) if isinstance(a, (str, bytes)) else _versus(a, b)}"


def _list_differences(a: list[Any], b: list[Any], tolerance: float, path: str) -> Iterator[str]:
    where = path or "the body"
    (shape, values), (other_shape, others) = _as_grid(a), _as_grid(b)
    if shape != other_shape and (len(a) != len(b) or _are_numbers(values + others)):
        yield f"{where}: shape {_versus(shape, other_shape)}"
    elif _are_numbers(values + others):
        gaps = {at: gap for at, (x, y) in enumerate(zip(values, others)) if x != y and (gap := _gap(x, y, tolerance))}
        if gaps:
            worst = max(gaps, key=gaps.__getitem__)
            place = "".join(f"[{index}]" for index in np.unravel_index(worst, shape))
            yield (
                f"{where}: {len(gaps):,} of {len(values):,} values differ, by up to {gaps[worst]:.3g}; "
                f"at {place}, {_versus(values[worst], others[worst])}"
            )
    else:
        for index, (x, y) in enumerate(zip(a, b)):
            yield from differences(x, y, tolerance, f"{path}[{index}]")


def _as_grid(values: list[Any]) -> tuple[list[int], list[Any]]:
    """The shape as far as the nesting is even, and what lies at that depth."""
    shape = [len(values)]
    while values and all(type(item) is list and len(item) == len(values[0]) for item in values):
        shape.append(len(values[0]))
        values = [value for item in values for value in item]
    return shape, values


def _are_numbers(values: list[Any]) -> bool:
    return _NUMBERS.issuperset(map(type, values))


def _gap(a: float, b: float, tolerance: float) -> float:
    """How far apart two numbers are; 0 if they count as the same."""
    if a == b or (a != a and b != b):
        return 0
    try:
        gap = float(abs(a - b))
    except OverflowError:
        return math.inf
    if type(a) is int and type(b) is int:
        return gap
    if gap == 0:
        return 0 if tolerance >= 1 else 1  # an integer that is too long for a float to equal
    if not math.isfinite(gap):
        return math.inf
    return 0 if gap <= tolerance or _is_short_for(a, b) or _is_short_for(b, a) else gap


def _is_short_for(short: float, long: float) -> bool:
    """Servers write one FP32 as 1234.5677 or as 1234.5677490234375."""
    with np.errstate(over="ignore"):
        single = np.float32(long)
    return type(short) is type(long) and float(single) == long and float(str(single)) == short


def _document(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _text_difference(a: Any, b: Any) -> str:
    start = next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b))) - _SHOWN_BEFORE
    if start <= 0 or max(len(a), len(b)) <= _SHORT_TEXT:
        return _versus(a, b)
    return f"from position {start:,}, {_versus(a[start : start + _SHORT_TEXT], b[start : start + _SHORT_TEXT])}"


def _versus(a: Any, b: Any) -> str:
    return f"A has {_shown(a)}, B has {_shown(b)}"


def _shown(value: Any) -> str:
    return quote(value).removeprefix("b") if isinstance(value, bytes) else quote(value)
