"""Makes tensors of a caller's values, and picks the form in which they travel."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from envelopes._protocols import v2
from envelopes._protocols.json_tensors import lone_input_name, read_rows
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.columns import column_array
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DATATYPES, DTYPES, FLOATS, Misfit, convert
from envelopes._tensors.series import cells, is_frame, is_series, plain, series_array
from envelopes._tensors.tensor import Parameters, Tensor, arrived_as_text, is_torch_tensor, trusted_tensor, with_array

_NUMPY_NAMES = frozenset(dtype.name for dtype in DTYPES.values()) - {"object"}


def needs_schema(inputs: Any) -> bool:
    return not isinstance(inputs, Mapping) or any(_is_untyped(one) or _has_gaps(one) for one in inputs.values())


def input_tensors(inputs: Any, takes: Signature) -> list[Tensor]:
    if hasattr(inputs, "to_pandas") and hasattr(inputs, "columns"):  # Arrow's table, or polars'
        inputs = inputs.to_pandas()
    if takes.follows_pandas and type(inputs) is list and inputs and all(type(row) is dict for row in inputs):
        return list(
            read_rows([{str(key): plain(one) for key, one in row.items()} for row in inputs], takes, UNLIMITED).values()
        )
    if takes.follows_pandas and hasattr(inputs, "keys"):
        return [_table_column(str(name), column, takes.datatype_of(str(name))) for name, column in inputs.items()]
    if is_frame(inputs):
        if [len(spec.shape) for spec in takes.specs] == [2] and takes.specs[0].name not in inputs.columns:
            (spec,) = takes.specs  # a matrix, which takes the columns in their order
            columns = [_column_tensor(str(name), column, spec).numpy().ravel() for name, column in inputs.items()]
            return [Tensor(spec.name, np.stack(columns, axis=1))]
        return [_column_tensor(str(name), column, takes.by_name.get(str(name))) for name, column in inputs.items()]
    named = inputs.items() if isinstance(inputs, Mapping) else [(lone_input_name(takes), inputs)]
    return [_input_tensor(str(name), value, takes.datatype_of(name)) for name, value in named]


def request_body(
    tensors: Collection[Tensor], binary: bool, request_id: str | None, parameters: Parameters, outputs: Collection[str]
) -> tuple[bytes, Mapping[str, str]]:
    if not binary:
        for tensor in tensors:
            if tensor.datatype in FLOATS and np.isinf(tensor.numpy()).any():
                raise ValueError(f"input {tensor.name!r} holds an infinity, which JSON cannot carry to this server")
    elif any(map(_is_text, tensors)) and all(map(_is_exact_in_json, tensors)):
        # A row handler gets `str` from JSON and `bytes` from binary, and must get what its caller gave.
        binary, parameters = False, {**parameters, "binary_data_output": True}
    return v2.write_request(tensors, binary=binary, request_id=request_id, parameters=parameters, outputs=outputs)


def _is_untyped(value: Any) -> bool:
    """Whether `value` is Python's own numbers, which say nothing of their datatype."""
    return type(_first_element(value)) in (int, float) or (isinstance(value, (list, tuple)) and not value)


def _has_gaps(value: Any) -> bool:
    if type(value) is np.ndarray and value.dtype == object:
        return not {str, bytes}.issuperset(map(type, value.flat))
    return (
        value is None
        or is_series(value)
        or (type(value) is list and any(one is None or type(one) is float for one in value))
    )


def _input_tensor(name: str, value: Any, declared: str | None) -> Tensor:
    """`declared` is the model's datatype for this input. Only untyped numbers are converted to it."""
    try:
        tensor = Tensor(name, bytes(value) if isinstance(value, bytearray) else value)
        if _is_untyped(value):
            if declared == "BYTES" and tensor.size:
                raise ValueError("it holds numbers, and the model takes text")
            natural = "FP32" if tensor.datatype == "FP64" else None
            untyped = value if declared == "BYTES" else tensor
            return Tensor(name, untyped, None, declared if declared in DTYPES else natural)
    except (TypeError, ValueError) as error:
        raise ValueError(f"input {name!r}, a {type(value).__name__}, cannot be sent: {error}") from None
    if tensor.datatype == "BYTES" and isinstance(_first_element(value), str):
        return trusted_tensor(name, tensor.numpy(), "BYTES", is_text=True)
    return tensor


def _table_column(name: str, column: Any, declared: str | None) -> Tensor:
    """Numbers go as they are, for the server to convert."""
    if isinstance(column, Tensor) or str(getattr(column, "dtype", None)) in _NUMPY_NAMES or is_torch_tensor(column):
        return Tensor(name, column)
    if is_series(column):
        values = cells(column)
    else:  # an empty text is a missing one, as in a tensor, whether or not the schema was asked for
        values = [None if one == "" else one for one in map(plain, np.asarray(column, object).reshape(-1))]
    try:
        array = column_array(values, declared)
    except Misfit as problem:
        advice = "; read it with dtype=str" if declared == "BYTES" else ""
        raise ValueError(f"column {name!r} cannot be sent: {problem}{advice}") from None
    return trusted_tensor(name, array, DATATYPES[array.dtype], is_text=bytes not in map(type, values))


def _column_tensor(name: str, column: Any, spec: TensorSpec | None) -> Tensor:
    """A DataFrame's dtypes are pandas' choice rather than the caller's, so a column takes the model's datatype."""
    declared = spec.datatype if spec and not spec.is_opaque else None
    if declared and column.isna().all():
        column = np.full(len(column), "" if declared == "BYTES" else np.nan)
    tensor = _input_tensor(name, column, declared)
    if declared == "BYTES" and tensor.datatype != "BYTES":
        raise ValueError(f"column {name!r} holds {column.dtype}, but the model takes text; read it with dtype=str")
    try:
        array = convert(tensor.numpy(), declared or tensor.datatype)
    except Misfit as problem:
        raise ValueError(f"column {name!r} cannot be sent: {problem}; the model expects {spec}") from None
    return with_array(tensor, array[:, None] if spec and array.ndim == 1 and spec.shape[1:] == (1,) else array)


def _first_element(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    value = series_array(value) if is_series(value) else value
    if not isinstance(value, Tensor) and getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T"):
        return next(iter(np.asarray(value).flat), None)
    return value


def _is_text(tensor: Tensor) -> bool:
    return tensor.datatype == "BYTES" and arrived_as_text(tensor)


def _is_exact_in_json(tensor: Tensor) -> bool:
    if tensor.datatype in ("FP32", "FP64"):
        return bool(np.isfinite(tensor.numpy()).all())
    return _is_text(tensor) or tensor.datatype == "BOOL" or (tensor.datatype in DTYPES and "INT" in tensor.datatype)
