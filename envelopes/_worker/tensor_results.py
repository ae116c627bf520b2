"""Names what a tensor handler returns, and cuts it among the callers of a shared call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from envelopes._protocols.notes import NOTES
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import DTYPES
from envelopes._tensors.errors import ResultError, quote
from envelopes._tensors.results import columns_if_table, json_tensor, output_name, result_tensor
from envelopes._tensors.series import holds_numpy_numbers, is_series
from envelopes._tensors.tensor import (
    JSON_CONTENT,
    NO_PARAMETERS,
    Outputs,
    Tensor,
    is_array,
    is_torch_tensor,
    trusted_tensor,
)


def by_name(result: Any, gives: Signature) -> Outputs[Any]:
    if type(result) is not dict:
        result = columns_if_table(result)
    if isinstance(result, Outputs):
        return Outputs({output_name(key): value for key, value in result.items()}, _checked(result.parameters))
    if (type(result) is dict or isinstance(result, Mapping)) and _names_outputs(result, gives):
        return Outputs({key if type(key) is str else output_name(key): value for key, value in result.items()})
    is_several = (
        isinstance(result, tuple) and result and (len(result) == len(gives.specs) > 1 or all(map(is_array, result)))
    )
    values = result if is_several else (result,)
    fields = getattr(result, "_fields", None) if is_several and not gives.specs else None
    names = fields or [gives.name_at(position, f"output-{position}") for position in range(len(values))]
    return Outputs({value.name if type(value) is Tensor else name: value for name, value in zip(names, values)})


def as_tensors(values: Outputs[Any], gives: Signature) -> Outputs[Tensor]:
    """Converts `values` in place."""
    for name, value in values.items():
        if type(value) is not Tensor or value.name != name:
            is_json = gives.is_document and not is_array(value) and name not in NOTES
            values[name] = json_tensor(name, [value], (1,)) if is_json else result_tensor(name, value)
    return values


def why_not_by_rows(values: Outputs[Any], rows: int) -> str | None:
    """None if all that a call of `rows` rows gave could be cut among several callers."""
    if values.parameters:
        return "a call gave response parameters, which may tell of any of its rows"
    for name, value in values.items():
        if type(value) is np.ndarray:
            keeps_rows = value.shape[:1] == (rows,)
        elif isinstance(value, (list, tuple)):
            keeps_rows = len(value) == rows
        elif isinstance(value, Tensor) and value.parameters and value.parameters != JSON_CONTENT:
            return f"output {quote(name)} has parameters, which may tell of any of its rows"
        else:
            is_opaque = isinstance(value, Tensor) and value.datatype not in DTYPES
            keeps_rows = is_array(value) and value.shape[:1] == (rows,) and not is_opaque
        if not keeps_rows:
            return f"output {quote(name)} did not have one row for each of a call's {rows} row{'s' * (rows != 1)}"
    return None


def is_ambiguous(result: Any, values: Outputs[Any], rows: int, gives: Signature) -> bool:
    """Whether a sequence may be as long as the call by chance, so that cutting it would mix the callers' data."""
    if type(result) is tuple and len(result) == len(values) == rows != len(gives.specs):
        return len({getattr(item, "shape", None) for item in result}) == 1
    sequences = [value for value in values.values() if isinstance(value, (list, tuple))]
    return any(all(getattr(item, "shape", ())[:1] == (rows,) for item in value) for value in sequences)


def as_arrays(values: Outputs[Any]) -> Outputs[Any]:
    """Makes arrays of torch's tensors and pandas' numbers, in place, and so once for all the callers of a run."""
    for name, value in values.items():
        if type(value) is not np.ndarray and (is_torch_tensor(value) or holds_numpy_numbers(value)):
            values[name] = result_tensor(name, value).numpy()
    return values


def cut(values: Outputs[Any], rows: slice) -> Outputs[Any]:
    """Lists and pandas' columns are cut before they are converted, so that no datatype depends on another caller."""
    part: Outputs[Any] = Outputs({})
    for name, value in values.items():
        if isinstance(value, (list, tuple, np.ndarray)):
            part[name] = value[rows]
        elif is_series(value):
            part[name] = getattr(value, "iloc", value)[rows]
        else:
            tensor = values[name] = result_tensor(name, value)
            part[name] = trusted_tensor(name, tensor.numpy()[rows], tensor.datatype, tensor.parameters)
    return part


def _names_outputs(result: Mapping[Any, Any], gives: Signature) -> bool:
    """Whether a dict holds outputs by name, rather than being one JSON value such as a classifier's scores."""
    if gives.is_document or not result:
        return False
    for value in result.values():
        if type(value) is np.ndarray or isinstance(value, (list, tuple)) or is_array(value):
            return True
    if result.keys() <= gives.by_name.keys() or not NOTES.isdisjoint(result):
        return True
    return all(isinstance(value, np.generic) for value in result.values())


def _checked(parameters: Mapping[str, Any]) -> Any:
    if not parameters:
        return NO_PARAMETERS
    checked = {key: value.item() if isinstance(value, np.generic) else value for key, value in parameters.items()}
    for key, value in checked.items():
        if not isinstance(key, str) or not isinstance(value, (bool, int, float, str)):
            raise ResultError(f"response parameter {quote(key)} must be a boolean, a number or a string")
    return checked
