"""Protobuf's repeated fields, to and from arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import DTYPES, Array, bytes_array, convert

# Protobuf has no narrow integers, so these travel in a wider field, and may overflow.
_WIDENED = frozenset({"INT8", "INT16", "UINT8", "UINT16"})


def read_values(values: Sequence[Any], datatype: str) -> Array:
    """A flat array. Raises `Misfit`."""
    if datatype == "BYTES":
        return bytes_array(list(values), (len(values),))
    return convert(np.fromiter(values, np.int64 if datatype in _WIDENED else DTYPES[datatype], len(values)), datatype)


def write_values(field: Any, array: Array) -> None:
    field.extend(array.ravel().tolist())
