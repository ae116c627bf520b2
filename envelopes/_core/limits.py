"""Refusals for requests that are past a limit in the settings."""

from __future__ import annotations

import math

from envelopes._core.errors import LimitError, quote
from envelopes._core.settings import Settings
from envelopes._core.tensor import Shape


def check_input_count(count: int, settings: Settings) -> None:
    if count > settings.max_inputs:
        raise LimitError(f"a count of {count:,} inputs", "max_inputs", settings.max_inputs)


def check_row_count(count: int, settings: Settings) -> None:
    if count > settings.max_rows:
        raise LimitError(f"a count of {count:,} rows", "max_rows", settings.max_rows)


def check_empty_shape(name: str, shape: Shape, settings: Settings) -> None:
    """No bytes back the other sizes of a shape with a zero in it, yet lists and reductions are built from them."""
    what = f"the shape {quote(list(shape))} of the empty tensor {quote(name)}"
    if math.prod(shape[: shape.index(0)]) > settings.max_rows:
        raise LimitError(what, "max_rows", settings.max_rows)
    if math.prod(filter(None, shape)) * 8 > settings.max_request_bytes:
        raise LimitError(what, "max_request_bytes", settings.max_request_bytes)
