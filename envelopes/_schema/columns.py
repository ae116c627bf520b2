"""Tables whose columns reach a handler as `pandas.read_csv` would give them.

Tensors have no null, so on its way a missing number is NaN and a missing text is empty. A text that really is empty is
a lone NUL, which no CSV can hold. Integers or booleans with a gap travel as FP64, and so never share a call with
another request's, whose datatype they would change.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Callable

import numpy as np

from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import DATATYPES, DTYPES, EXACT_FLOATS, FLOATS, Array, Misfit, bytes_array, convert
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached, read_json
from envelopes._tensors.series import holds_numpy_numbers
from envelopes._tensors.tensor import NO_PARAMETERS, Tensor, arrived_as_text, trusted_tensor, with_array
from envelopes._tensors.values import RoundedNumber, to_array

_EMPTY = b"\0"
_SPECIAL_TEXTS: dict[bytes, Any] = {b"": math.nan, _EMPTY: ""}
_NATURAL = {str: "BYTES", bytes: "BYTES", bool: "BOOL", int: "INT64"}


def column_array(values: Any, datatype: str | None) -> Array:
    """Python's values, with None for a missing one. What `datatype` cannot hold becomes FP64, if that can."""
    values = detached(values)
    if type(values) is not list:
        values = [values]
    elif all(type(value) is list and len(value) == 1 for value in values):
        values = [value for (value,) in values]
    datatype = datatype or _NATURAL.get(type(next((one for one in values if one is not None), None)), "FP64")
    if datatype == "BYTES":
        return to_array([b"" if one is None or one != one else _EMPTY if one == "" else one for one in values], "BYTES")
    try:
        return to_array(values, datatype)
    except RoundedNumber:
        raise
    except Misfit:
        return to_array([int(one) if type(one) is bool else one for one in values], "FP64")


def conforming_columns(inputs: Mapping[str, Tensor], takes: Signature) -> dict[str, Tensor]:
    """A client's datatypes are pandas' choice for the rows at hand, so any will do that holds the same values."""
    columns: dict[str, Tensor] = {}
    for name in takes.by_name or inputs:
        tensor, datatype = inputs[name], takes.datatype_of(name)
        if tensor.shape[1:] not in ((), (1,)) or tensor.datatype not in DTYPES:
            raise RequestError(f"input {quote(name)} has shape {list(tensor.shape)}; the model takes named columns")
        array = tensor.numpy().reshape(-1)
        try:
            if tensor.datatype == "BYTES":
                array = _texts(array, tensor, datatype)
            if datatype and DATATYPES[array.dtype] != datatype:
                array = _converted(array, datatype, takes.may_widen(name))
        except (Misfit, RequestError) as problem:
            raise RequestError(f"column {quote(name)}: {problem}") from None
        parameters = {key: one for key, one in tensor.parameters.items() if key != "content_type"} or NO_PARAMETERS
        columns[name] = trusted_tensor(name, array, DATATYPES[array.dtype], parameters, True)
        first = next(iter(columns.values()))
        if len(array) != first.shape[0]:
            raise RequestError(f"column {quote(name)} has {len(array)} rows, and {quote(first.name)} {first.shape[0]}")
    return columns


def _texts(array: Array, tensor: Tensor, datatype: str | None) -> Array:
    """MLServer's pandas codec marks a column of texts as `str`, and writes any other objects as JSON."""
    content_type = tensor.parameters.get("content_type")
    if content_type == "pd_json":
        return column_array([read_json(element) for element in array], datatype)
    if not arrived_as_text(tensor):
        try:
            b"\n".join(array).decode()
        except UnicodeDecodeError:
            raise Misfit("it is not UTF-8 text") from None
    return bytes_array([one or _EMPTY for one in array], array.shape) if content_type == "str" else array


def _converted(array: Array, datatype: str, may_widen: bool) -> Array:
    if datatype == "BYTES":
        if not (array != array).all():
            raise Misfit("it holds numbers, and the model takes text; read it with dtype=str, or put it in quotes")
        return bytes_array([b""] * len(array), array.shape)
    if array.dtype == object:
        if any(array):
            raise Misfit(f"it holds text, and the model takes {datatype}")
        array = np.full(len(array), np.nan)
    if datatype in FLOATS or DATATYPES[array.dtype] not in FLOATS:
        return convert(array, datatype)
    array = array.astype(np.float64)
    if (np.abs(array) >= EXACT_FLOATS).any():
        raise Misfit(f"as floats, these lose their last digits; send {datatype}, and rows that lack one by themselves")
    try:
        return convert(array, datatype)
    except Misfit:
        if not may_widen:
            raise
    if datatype == "BOOL":
        convert(np.nan_to_num(array), datatype)
    return array


def pandas_values(arrays: Mapping[str, Array], takes: Signature) -> dict[str, Array]:
    """Texts as `str`, and booleans that have gaps as objects, both with NaN for what is missing."""
    columns = dict(arrays)
    for name, array in arrays.items():
        if array.dtype == object:
            values = [_SPECIAL_TEXTS[one] if one in _SPECIAL_TEXTS else one.decode() for one in array.tolist()]
        elif name in takes.with_gaps or (array.dtype != bool and takes.datatype_of(name) == "BOOL"):
            values = [bool(one) if one == one else math.nan for one in array.tolist()]
        else:
            continue
        columns[name] = np.array(values, object)
    return columns


def data_frame(columns: Mapping[str, Any], texts: Collection[str]) -> Any:
    """Of what `pandas_values` gave. pandas knows a column of `texts` by its values, and there may be none."""
    import pandas

    frame = pandas.DataFrame(columns)
    for name in texts:
        if columns[name].dtype == object and (columns[name] != columns[name]).all():
            frame[name] = pandas.Series(columns[name], dtype=str)
    return frame


def for_rows(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A row handler gets an empty text for a missing one too."""
    return {
        name: with_array(one, bytes_array([b"" if text == _EMPTY else text for text in one.numpy()], one.shape))
        if one.datatype == "BYTES"
        else one
        for name, one in inputs.items()
    }


def without_gaps(output: Any, datatype: str | None) -> Any:
    """An output of texts has empty ones where it had NaN. Of nothing but NaN, only `datatype` tells that it is one."""
    if type(output) is np.ndarray or holds_numpy_numbers(output):
        if output.ndim == 1 and (output.dtype == object or datatype == "BYTES"):
            texts = ["" if type(one) is float and one != one else one for one in output.tolist()]
            return np.array(texts, object) if all(isinstance(one, str) for one in texts) else output
    return output


def takes_data_frame(method: Callable[..., Any]) -> bool:
    """Whether its first argument is annotated as pandas' class, which need not have been imported."""
    annotation = next((one.annotation for one in inspect.signature(method).parameters.values()), None)
    if isinstance(annotation, str):
        head, dot, name = annotation.strip("'\"").partition(".")
        found = getattr(inspect.unwrap(method), "__globals__", {}).get(head)
        if found is None:
            return re.fullmatch(r"((pd|pandas)\.)?DataFrame", head + dot + name) is not None
        annotation = getattr(found, name, None) if dot else found
    return getattr(annotation, "__name__", "") == "DataFrame" and annotation.__module__.partition(".")[0] == "pandas"
