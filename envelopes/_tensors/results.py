"""Turns what a handler returned into output tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import DATATYPES, MAX_RANK, bytes_array
from envelopes._tensors.errors import ResultError, quote
from envelopes._tensors.json_writer import write_result
from envelopes._tensors.series import is_frame, is_series, series_array
from envelopes._tensors.tensor import JSON_CONTENT, Shape, Tensor, holds_json, is_array, is_torch_tensor, trusted_tensor

_TEXTS = (str, bytes, bytearray)
_NUMBERS = (int, float, np.generic)


def result_tensor(name: str, result: Any) -> Tensor:
    """One result with its true shape and numpy's datatype, or as JSON text if it has neither."""
    if type(result) is np.ndarray:
        datatype = DATATYPES.get(result.dtype, "BYTES")
        if datatype != "BYTES":
            return trusted_tensor(name, result, datatype)
    return _regular_tensor(name, result) or json_tensor(name, [result], ())


def stacked_tensor(name: str, results: Sequence[Any], shape: Shape | None) -> Tensor:
    """A row handler's results, one for each element of `shape`, as a tensor of that shape and then a result's own.

    With no `shape` there is one result. An empty list, unlike an empty array, has no datatype or rank to go by. It
    becomes JSON text, which is what a detector's list is whenever it has found something.
    """
    if not results:
        return trusted_tensor(name, bytes_array([], shape or ()), "BYTES")
    if all(isinstance(result, (list, tuple)) and not result for result in results):
        return json_tensor(name, results, shape or ())
    if shape is None:
        return result_tensor(name, results[0])
    stacked = _regular_tensor(name, list(results))
    if stacked is None or len(shape) + len(stacked.shape) - 1 > MAX_RANK:
        return json_tensor(name, results, shape)
    return trusted_tensor(name, stacked.numpy().reshape(shape + stacked.shape[1:]), stacked.datatype)


def json_tensor(name: str, results: Sequence[Any], shape: Shape, nan_literals: bool = False) -> Tensor:
    # Copied, because each of orjson's results keeps kilobytes of spare room.
    texts = [bytes(memoryview(write_result(result, nan_literals))) for result in results]
    return trusted_tensor(name, bytes_array(texts, shape), "BYTES", JSON_CONTENT)


def columns_if_table(value: Any) -> Any:
    """A DataFrame as a dict of its columns, and anything else as it is."""
    if not is_frame(value):
        return value
    if not value.columns.is_unique:
        raise ResultError("the DataFrame has two columns of one name")
    return {str(name): column for name, column in value.items()}


def is_dict_of_arrays(result: Any) -> bool:
    return isinstance(result, Mapping) and bool(result) and all(map(is_array, result.values()))


def output_name(key: Any) -> str:
    if not isinstance(key, (str, int)):
        raise ResultError(f"the handler named an output with a {type(key).__name__}, not a string")
    return str(key)


def snapshot(result: Any) -> Any:
    """A copy that stays as it is when the handler reuses its buffers."""
    if is_torch_tensor(result):
        return result.detach().clone()
    if isinstance(result, Tensor):
        kept = Tensor(result.name, result.numpy().copy(), result.shape, result.datatype)
        kept.parameters = result.parameters
        return kept
    if isinstance(result, Mapping):
        return {key: snapshot(value) for key, value in result.items()}
    if isinstance(result, (list, tuple)):
        return [snapshot(item) for item in result]
    return result.copy() if isinstance(result, (np.ndarray, bytearray)) or is_series(result) else result


def _regular_tensor(name: str, result: Any) -> Tensor | None:
    if isinstance(result, _TEXTS):
        return trusted_tensor(name, Tensor(name, result, None, "BYTES").numpy().reshape(()), "BYTES")
    if is_series(result):
        result = series_array(result)
    elif isinstance(result, np.ndarray) and result.dtype.kind == "M":
        result = np.where(np.isnat(result), "", result.astype(str))
    if isinstance(result, np.ndarray) and result.dtype == object and result.size:
        result = result.tolist()
        if not isinstance(result, list):
            return _regular_tensor(name, result)
    if hasattr(result, "__array__"):
        try:
            return Tensor(name, result)
        except TypeError as error:
            if not is_array(result):
                return None
            raise ResultError(f"output {quote(name)} cannot be sent: {error}") from None
    if not isinstance(result, (*_NUMBERS, list, tuple)):
        return None
    try:
        tensor = Tensor(name, _on_host(result))
    except (TypeError, ValueError, OverflowError, RuntimeError):  # ragged, mixed, or holding objects
        return None
    return None if holds_json(tensor) else tensor


def _on_host(value: Any, depth: int = 0) -> Any:
    """Lists of torch tensors as lists of arrays, which numpy can stack whatever their device or gradients."""
    if is_torch_tensor(value) or isinstance(value, Tensor):
        return Tensor("", value).numpy()
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], _NUMBERS) and depth < MAX_RANK:
        return [_on_host(item, depth + 1) for item in value]
    return value
