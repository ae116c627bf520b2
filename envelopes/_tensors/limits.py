"""Refusals for requests that are past a limit in the settings."""

from __future__ import annotations

import math
from collections.abc import Mapping

from envelopes._tensors.errors import LimitError, quote
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Shape

_BYTES_CHARGED_PER_ABSENT_ELEMENT = 64


def check_input_count(count: int, settings: Settings) -> None:
    if count > settings.max_inputs:
        raise LimitError(f"a count of {count:,} inputs", "max_inputs", settings.max_inputs)


def check_row_count(count: int, settings: Settings) -> None:
    if count > settings.max_rows:
        raise LimitError(f"a count of {count:,} rows", "max_rows", settings.max_rows)


def check_empty_shapes(shapes: Mapping[str, Shape], settings: Settings) -> None:
    """No bytes back the other sizes of a shape with a zero in it, yet lists and reductions are built from them."""
    lists = elements = 0
    for name, shape in shapes.items():
        if 0 in shape:
            lists += math.prod(shape[: shape.index(0)])
            elements += math.prod(filter(None, shape))
            what = f"the shape {quote(list(shape))} of the empty tensor {quote(name)}"
            if lists > settings.max_rows:
                raise LimitError(what, "max_rows", settings.max_rows)
            if elements * _BYTES_CHARGED_PER_ABSENT_ELEMENT > settings.max_request_bytes:
                raise LimitError(what, "max_request_bytes", settings.max_request_bytes)
