"""Turns JSON values into arrays, refusing whatever the datatype cannot hold."""

from __future__ import annotations

import base64
import math
import struct
from functools import lru_cache
from itertools import chain
from typing import Any, Callable

import numpy as np

from envelopes._tensors.datatypes import (
    DTYPES,
    EXACT_FLOATS,
    FLOATS,
    INTEGER_RANGES,
    MAX_RANK,
    Array,
    Misfit,
    bytes_array,
    convert,
)
from envelopes._tensors.json_reader import NumberBlock, detached

_NULL = type(None)
_INTEGERS = frozenset({int})
NUMBERS = frozenset({int, float})
_TEXTS = frozenset({str, bytes})
_LISTS = frozenset({list, NumberBlock})
STRUCT_CODES = {
    **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q"},
    **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FP32": "f", "FP64": "d"},
}


class RoundedNumber(Misfit):
    """An integer was written as a float, and is so long that reading it may have changed its last digits."""


def to_array(data: Any, datatype: str | None) -> Array:
    """`data`, shaped by its own nesting. With no datatype, floats are FP32, integers INT64 and strings BYTES."""
    numbers = _block_numbers(data)
    if numbers is not None and datatype not in ("BOOL", "BYTES"):
        try:
            return convert(numbers, datatype or ("INT64" if numbers.dtype == np.int64 else "FP32"))
        except Misfit:
            pass  # the path below finds the same fault, so that both word it alike
    values, shape, kinds = _flattened(data)
    datatype = datatype or _natural_datatype(values, kinds)
    if datatype in STRUCT_CODES and kinds <= (NUMBERS if datatype in FLOATS else _INTEGERS):
        array = np.empty(shape, DTYPES[datatype])
        try:
            struct.pack_into(f"={len(values)}{STRUCT_CODES[datatype]}", array.data, 0, *values)  # checks ranges
        except (struct.error, OverflowError):
            pass
        else:
            return array
    if datatype == "BYTES":
        return bytes_array(_each(_as_bytes, values, datatype), shape)
    if datatype in FLOATS:
        floats = values if kinds == {float} else _each(_as_float, values, datatype)
        return convert(np.array(floats, np.float64), datatype).reshape(shape)
    if not (datatype == "BOOL" and kinds == {bool}):
        values = _each(_as_bool if datatype == "BOOL" else _as_integer, values, datatype)
    return np.array(values, DTYPES[datatype]).reshape(shape)


def flat_numbers(values: list[Any], shape: list[Any], datatype: str) -> Array | None:
    """The short way for what most small requests hold: a flat list of numbers that fills `shape`. Else None."""
    if datatype not in STRUCT_CODES or len(shape) > MAX_RANK or not NUMBERS.issuperset(map(type, values)):
        return None
    try:
        # `pack` checks the count, the ranges, and that no float stands for an integer.
        return np.ndarray(shape, DTYPES[datatype], bytearray(_packer(datatype, *shape)(*values)))
    except (struct.error, OverflowError, TypeError, ValueError):
        return None


@lru_cache(maxsize=256, typed=True)
def _packer(datatype: str, *shape: Any) -> Callable[..., bytes]:
    if not all(type(size) is int and size > 0 for size in shape):
        raise TypeError("the shape is not plain")
    return struct.Struct(f"={math.prod(shape)}{STRUCT_CODES[datatype]}").pack


def text_count(value: Any) -> int:
    """How many elements nested lists have, if they start with a string. It costs far less than converting them."""
    lists = [value]
    for _ in range(MAX_RANK):
        if not all(type(one) is list for one in lists) or not lists[0]:
            break
        if type(lists[0][0]) is str:
            return sum(map(len, lists))
        if type(lists[0][0]) is not list:
            break
        lists = list(chain.from_iterable(lists))
    return 0


def is_list(value: Any) -> bool:
    return type(value) in _LISTS


def decode_base64(text: str | bytes) -> bytes:
    """Takes what `base64` tools and web clients write: wrapped lines, the URL-safe alphabet, no padding."""
    compact = b"".join((text.encode(errors="replace") if isinstance(text, str) else text).split())
    try:
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise Misfit("the text is not valid base64") from None


def _block_numbers(data: Any) -> Array | None:
    if type(data) is NumberBlock:
        return data.numbers()
    if type(data) is list and data and type(data[0]) is NumberBlock:
        parts = [part.numbers() if type(part) is NumberBlock and part.shape == data[0].shape else None for part in data]
        whole = [part for part in parts if part is not None]
        if len(whole) == len(data) and whole[0].ndim < MAX_RANK:
            stacked = np.stack(whole)
            if stacked.dtype == np.int64 or np.abs(stacked).max() < 2**53:
                return stacked
    return None


def _flattened(data: Any) -> tuple[list[Any], tuple[int, ...], set[type]]:
    if type(data) is list:
        values, shape = data, [len(data)]
    else:
        values, shape = [data], []
    while True:
        kinds = set(map(type, values))
        if _LISTS.isdisjoint(kinds):
            return values, tuple(shape), kinds
        if not kinds <= _LISTS or len(set(map(len, values))) > 1:
            raise Misfit("the data is ragged: lists at the same depth must have the same length")
        if len(shape) == MAX_RANK:
            raise Misfit(f"the data is nested more than {MAX_RANK} deep")
        shape.append(len(values[0]))
        if NumberBlock in kinds:
            values = [item.tolist() if type(item) is NumberBlock else item for item in values]
        values = list(chain.from_iterable(values))


def _natural_datatype(values: list[Any], kinds: set[type]) -> str:
    first = type(values[0]) if values else float
    if first in _TEXTS:
        return "BYTES"
    if first is bool:
        return "BOOL"
    return "FP32" if first is float or float in kinds or _NULL in kinds else "INT64"


def _each(read: Callable[[Any, str], Any], values: list[Any], datatype: str) -> list[Any]:
    checked: list[Any] = []
    try:
        for value in values:
            checked.append(read(value, datatype))
    except Misfit as problem:
        raise type(problem).at(len(checked), detached(value), str(problem)) from None
    return checked


def _as_bytes(value: Any, datatype: str) -> bytes:
    if type(value) is bytes:
        return value
    if type(value) is not str:
        raise Misfit(f"is not a string, as {datatype} needs")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise Misfit("holds half of a surrogate pair") from None


def _as_bool(value: Any, datatype: str) -> bool:
    if type(value) is not bool:
        raise Misfit(f"is not true or false, as {datatype} needs")
    return value


def _as_float(value: Any, datatype: str) -> float:
    if value is None:
        return math.nan
    if type(value) not in NUMBERS:
        raise Misfit(f"is not a number, as {datatype} needs")
    try:
        return float(value)
    except OverflowError:
        raise Misfit(f"overflows {datatype}") from None


def _as_integer(value: Any, datatype: str) -> int:
    if type(value) not in NUMBERS or (type(value) is float and not value.is_integer()):
        raise Misfit(f"is not a whole number, as {datatype} needs")
    low, high = INTEGER_RANGES[datatype]
    if type(value) is float and abs(value) >= EXACT_FLOATS and float(low) <= value <= float(high):
        raise RoundedNumber("has too many digits for a float; write it without a decimal point or exponent")
    if not low <= value <= high:
        raise Misfit(f"overflows {datatype}")
    return int(value)
