"""Writes JSON with orjson, which reads numpy's memory directly."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import date, datetime, time
from itertools import chain
from typing import Any

import numpy as np
import orjson

from envelopes._tensors.datatypes import DTYPES, Array, python_values
from envelopes._tensors.errors import ResultError
from envelopes._tensors.series import cells, is_frame, is_series, plain
from envelopes._tensors.tensor import Tensor, is_array

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_HALVES = (DTYPES["FP16"], DTYPES["BF16"])


def write_json(document: Any) -> bytes:
    """Strict JSON: NaN and the infinities become `null`. Arrays must have been through `writable`."""
    try:
        return orjson.dumps(document, option=_OPTIONS)
    except TypeError:  # an integer past 64 bits or a lone surrogate
        return _write_slowly(document, nan_literals=False)


def write_json_with_nan(document: Any) -> bytes:
    """As `write_json`, but with the `NaN` and `Infinity` literals that TF-Serving's clients expect."""
    text = write_json(document)
    if b"null" not in text:
        return text
    try:
        return orjson.dumps(_with_literals(document), option=_OPTIONS)
    except TypeError:
        return _write_slowly(document, nan_literals=True)


def write_result(result: Any, nan_literals: bool = False) -> bytes:
    """Any object that a handler returned, with arrays, torch tensors and bytes anywhere in it."""
    try:
        document = _prepared(result)
    except RecursionError:
        raise ResultError("the handler's result is circular or nested too deeply") from None
    return write_json_with_nan(document) if nan_literals else write_json(document)


def writable(array: Array) -> Any:
    """A numeric array in a form that orjson takes."""
    if array.dtype in _HALVES:
        array = array.astype(np.float32)
    return np.ascontiguousarray(array) if array.ndim else array[()]


def text_or_base64(element: bytes) -> str | dict[str, str]:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return base64_object(element)


def base64_object(element: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(element).decode()}


_SCALARS = frozenset({str, int, float, bool, type(None)})


def _prepared(value: Any) -> Any:
    # orjson's `default` hook is not enough: it takes any ndarray itself, and misreads a big-endian one.
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (list, tuple)):
        return list(value) if _SCALARS.issuperset(map(type, value)) else [_prepared(item) for item in value]
    if isinstance(value, Mapping):
        return {key.item() if isinstance(key, np.generic) else key: _member(key, item) for key, item in value.items()}
    if isinstance(value, (bytes, bytearray)):
        return text_or_base64(bytes(value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _prepared(value.tolist())
    if is_series(value):
        return _prepared(cells(value))
    if is_frame(value):
        return [dict(zip(map(str, value.columns), row)) for row in zip(*(_prepared(one) for _, one in value.items()))]
    if is_array(value) or (isinstance(value, np.generic) and value.dtype.kind not in "Mm"):
        try:
            array = Tensor("", value if is_array(value) else np.asarray(value)).numpy()
        except TypeError as error:
            raise ResultError(f"the handler's result cannot be sent: {error}") from None
        return _prepared(array) if array.dtype == object else writable(array)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _prepared(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value if type(value) in (date, datetime, time) else plain(value)  # orjson writes those itself


def _member(key: Any, value: Any) -> Any:
    is_binary = isinstance(value, (bytes, bytearray)) and str(key).endswith("_bytes")  # TF-Serving's convention
    return base64_object(bytes(value)) if is_binary else _prepared(value)


def _with_literals(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_literals(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_literals(item) for item in value]
    if isinstance(value, (float, np.floating)):
        return value if math.isfinite(value) else orjson.Fragment(json.dumps(float(value)))
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    literals = [json.dumps(number).encode() for number in value[~np.isfinite(value)].tolist()]
    between = write_json(value).split(b"null")
    return orjson.Fragment(b"".join(chain.from_iterable(zip(between, [*literals, b""]))))


def _write_slowly(document: Any, nan_literals: bool) -> bytes:
    def builtin(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            value = python_values(np.asarray(value))
            if nan_literals:
                return value
        if isinstance(value, dict):
            return {key: builtin(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [builtin(item) for item in value]
        return None if not nan_literals and isinstance(value, float) and not math.isfinite(value) else value

    try:
        return json.dumps(builtin(document), separators=(",", ":")).encode()
    except TypeError as error:
        raise ResultError(f"the handler's result cannot be sent: {error}") from None
