"""Reads JSON as `json.loads(bytes)` does, but leaves large arrays of numbers out of Python's hands.

`json.loads` is the reference. simdjson is trusted only where it gives the same values; whatever it refuses
(NaN, UTF-16, integers past 64 bits) and whatever looks irregular goes to the reference.
"""

from __future__ import annotations

import json
import threading
from decimal import Decimal
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import EXACT_FLOATS, MAX_RANK, Array
from envelopes._tensors.errors import LimitError, RequestError

try:
    import simdjson
except ImportError:  # no wheel for this Python or platform
    simdjson = None  # type: ignore[assignment]

LAZY_BYTES = 4096  # below this, Python lists are quicker than walking simdjson's tree
_SHARED_PARSER_BYTES = 16 << 20  # a parser keeps buffers as large as its largest document
_SATURATED = 0xFFFFFF  # simdjson counts no further, and pysimdjson overruns the lists it sizes by that count
_MAX_CONTAINERS = 1 << 22  # each is 3 bytes of a body, and up to 100 in Python
_MAX_WALKED_KEYS = 64  # looking a key up is a linear scan
_MAX_WALKED_OBJECTS = 4096

_this_thread = threading.local()


class NumberBlock:
    """An evenly nested JSON array that starts with a number and is still in simdjson's memory."""

    __slots__ = ("_source", "shape")

    def __init__(self, source: Any, shape: tuple[int, ...]) -> None:
        self._source = source
        self.shape = shape

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"[... {len(self)} items]"

    def numbers(self) -> Array | None:
        """The values as INT64, else as FP64. None if that could lose anything, or if some are not numbers."""
        try:
            return np.frombuffer(self._source.as_buffer(of_type="i"), np.int64).reshape(self.shape)
        except (TypeError, ValueError):
            pass
        try:
            floats = np.frombuffer(self._source.as_buffer(of_type="d"), np.float64)
        except TypeError:
            return None
        return floats.reshape(self.shape) if floats.min() > -EXACT_FLOATS and floats.max() < EXACT_FLOATS else None

    def tolist(self) -> list[Any]:
        if self.shape[-1] >= _SATURATED:
            return [one.as_dict() if type(one) is simdjson.Object else one for one in self._source]
        values: list[Any] = self._source.as_list()
        return values


def read_json(body: bytes | bytearray, lazy: bool = False) -> Any:
    """The document in `body`. If `lazy`, a `NumberBlock` may stand for any list of numbers in it."""
    if len(body) < LAZY_BYTES:
        try:
            return _this_thread.parser.parse(body, True) if simdjson is not None else json.loads(body)
        except (AttributeError, ValueError, RuntimeError):
            pass  # the way below makes a parser, tries the reference, and words the error
    if len(body) > _MAX_CONTAINERS and not (has_at_most(body, b"[", 4096) and has_at_most(body, b"{", 4096)):
        if body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS:
            raise LimitError("the count of arrays and objects in the JSON", None, _MAX_CONTAINERS)
    if simdjson is not None:
        try:
            if lazy and len(body) >= LAZY_BYTES:
                try:
                    return _Walk().document(body)
                except _Irregular:
                    pass
            if len(body) < 2 * _SATURATED:
                return _parse(body, True)
        except (ValueError, RuntimeError, MemoryError):
            pass
    try:
        return json.loads(body)
    except RecursionError:
        raise RequestError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise RequestError(
            f"the body is not valid JSON: {error}" if body else "the body is empty; expected JSON"
        ) from None


def read_numbers(text: bytes) -> Array | None:
    """A flat JSON list of numbers, as `NumberBlock.numbers` gives it. None wherever simdjson cannot do that."""
    if simdjson is None:
        return None
    try:
        source = _parse(text, False)
        return NumberBlock(source, (-1,)).numbers() if len(source) else None
    except (ValueError, RuntimeError):
        return None


def read_json_exactly(body: bytes | bytearray) -> Any:
    """As `json.loads`, but a whole number that is too long for a float is an integer, however it is written."""
    return json.loads(body, parse_float=exact_number)


def exact_number(text: str) -> int | float:
    number = float(text)
    if EXACT_FLOATS <= abs(number) <= 2.0**64 and Decimal(text) == int(Decimal(text)):
        return int(Decimal(text))
    return number


def detached(value: Any) -> Any:
    """A copy of a document that shares nothing with it and holds no `NumberBlock`."""
    kind = type(value)
    if kind is NumberBlock:
        return value.tolist()
    if kind is dict:
        return {key: detached(item) for key, item in value.items()}
    if kind is list:
        return value.copy() if _CONTAINERS.isdisjoint(map(type, value)) else [detached(item) for item in value]
    return bytearray(value) if kind is bytearray else value


_CONTAINERS = frozenset({dict, list, bytearray, NumberBlock})


def _parse(body: bytes | bytearray, into_python: Any) -> Any:
    if len(body) > _SHARED_PARSER_BYTES:
        return simdjson.Parser().parse(body, into_python)
    try:
        return _this_thread.parser.parse(body, into_python)
    except (AttributeError, RuntimeError):  # no parser yet, or a block of its last document is still alive
        _this_thread.parser = simdjson.Parser()
        return _this_thread.parser.parse(body, into_python)


class _Irregular(Exception):
    pass


class _Walk:
    """Copies a document's skeleton and counts its arrays.

    simdjson flattens ragged nesting unnoticed, and looking at every number would cost what it saves. But each array
    takes one `[`, so if the body has no more of those than the walk found arrays, none hides among the numbers.
    """

    def __init__(self) -> None:
        self._arrays = 0
        self._objects = 0

    def document(self, body: bytes | bytearray) -> Any:
        document = self._value(_parse(body, False))
        if not has_at_most(body, b"[", self._arrays):
            raise _Irregular
        return document

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is simdjson.Array:
            return self._array(value)
        if kind is not simdjson.Object:
            return value
        self._objects += 1
        if len(value) > _MAX_WALKED_KEYS or self._objects > _MAX_WALKED_OBJECTS:
            raise _Irregular
        keys = list(value.keys())
        # A lookup finds the first of two equal keys where the reference keeps the last, and stops at a NUL.
        if len(set(keys)) != len(keys) or "\0" in "".join(keys):
            raise _Irregular
        return {key: self._value(value[key]) for key in keys}

    def _array(self, array: Any) -> Any:
        shape = []
        first = array
        while type(first) is simdjson.Array and len(first):
            shape.append(len(first))
            first = first[0]
        if len(shape) > MAX_RANK or (len(shape) > 1 and _SATURATED in shape):
            raise _Irregular
        if type(first) not in (int, float):
            self._arrays += 1
            return [self._value(item) for item in array]
        if shape == [_SATURATED]:
            shape = [sum(1 for _ in array)]
        self._count_even_nesting(array, shape[1:])
        return NumberBlock(array, tuple(shape))

    def _count_even_nesting(self, array: Any, inner_shape: list[int]) -> None:
        self._arrays += 1
        if not inner_shape:
            return
        length, *deeper = inner_shape
        for item in array:
            if type(item) is not simdjson.Array or len(item) != length:
                raise _Irregular
            self._count_even_nesting(item, deeper)


def has_at_most(body: bytes | bytearray, byte: bytes, count: int) -> bool:
    if count * 256 > len(body):
        return body.count(byte) <= count
    position = -1
    for _ in range(count + 1):  # `find` runs about twenty times as fast as `count`
        position = body.find(byte, position + 1)
        if position < 0:
            return True
    return False
