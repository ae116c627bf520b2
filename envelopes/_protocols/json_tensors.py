"""Tensors as untyped, nested JSON, the way TF-Serving and SageMaker carry them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from envelopes._schema.columns import column_array
from envelopes._schema.enforcement import check_input_names
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import DATATYPES, DTYPES, MAX_RANK, Misfit, bytes_array
from envelopes._tensors.errors import NotAcceptable, RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.json_writer import base64_object, text_or_base64, writable
from envelopes._tensors.limits import check_input_count, check_row_count
from envelopes._tensors.messages import Request
from envelopes._tensors.results import json_tensor
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Tensor, holds_json, trusted_tensor
from envelopes._tensors.values import decode_base64, is_list, text_count, to_array

LONE_INPUT = "input-0"

_CONTAINERS = frozenset({dict, list})
_MLFLOW_KEYS = frozenset({"dataframe_split", "dataframe_records"})


def lone_input_name(takes: Signature) -> str:
    if len(takes.specs) > 1:
        raise RequestError(f"the request has one unnamed input, but the model expects {takes}")
    return takes.name_at(0, LONE_INPUT)


def is_base64_object(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def is_record(value: Any) -> bool:
    return type(value) is dict and not is_base64_object(value)


def with_bytes(value: Any) -> Any:
    """`value` with each `{"b64": ...}` in it decoded; the very same object if there is none."""
    if type(value) is dict:
        if is_base64_object(value):
            return decode_base64(value["b64"])
        decoded = {key: with_bytes(item) for key, item in value.items()}
        return value if all(decoded[key] is item for key, item in value.items()) else decoded
    if type(value) is list and not _CONTAINERS.isdisjoint(map(type, value)):
        items = [with_bytes(item) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else items
    return value


def read_columns(value: Any, takes: Signature, limits: Settings) -> dict[str, Tensor]:
    """An object of named tensors, or one unnamed tensor."""
    columns = value if is_record(value) else {lone_input_name(takes): value}
    if not columns:
        raise RequestError("the request has no inputs")
    check_input_count(len(columns), limits)
    if takes.specs:
        check_input_names(columns, takes)
    return {name: _read_tensor(name, column, takes, limits) for name, column in columns.items()}


def read_rows(rows: Any, takes: Signature, limits: Settings) -> dict[str, Tensor]:
    """A list with one item for each index of axis 0: values of the one input, or objects of named values."""
    check_row_count(len(rows), limits)
    if takes.specs and (takes.follows_pandas or takes.sample_kind == "table") and takes.has_columns:
        rows = detached(rows)
        if type(rows[0]) is list:
            return read_columns(_transposed(rows, list(takes.by_name)), takes, limits)
    if type(rows) is not list or not is_record(rows[0]):
        return read_columns(rows, takes, limits)
    names = rows[0].keys()
    check_input_count(len(names), limits)
    for index, row in enumerate(rows):
        if not is_record(row) or row.keys() != names:
            odd = f"; only one has {quote(min(row.keys() ^ names))}" if is_record(row) else ""
            raise RequestError(f"row {index} must name the same inputs as row 0, {quote(list(names))}{odd}")
    return read_columns({name: [row[name] for row in rows] for name in names}, takes, limits)


def mlflow_key(document: Any, takes: Signature) -> str | None:
    keys = document.keys() & _MLFLOW_KEYS - takes.by_name.keys() if type(document) is dict else ()
    return min(keys) if keys and (takes.specs or takes.follows_pandas) and not takes.is_document else None


def read_mlflow(document: dict[str, Any], key: str, takes: Signature, limits: Settings) -> Request:
    """A DataFrame as pandas writes it by records, or split into its `columns` and `data`."""
    table, parameters = document[key], detached(document.get("params") or {})
    if document.keys() - {key, "params"} or type(parameters) is not dict:
        raise RequestError(f'beside "{key}" there may only be an object "params", not {quote(list(document))}')
    names = None
    if key == "dataframe_split":
        if type(table) is not dict or table.keys() - {"columns", "data", "index"}:
            raise RequestError('"dataframe_split" must be an object with "columns" and "data"')
        names, table = detached(table.get("columns")), table.get("data")
    if not is_list(table) or not len(table):
        raise RequestError(f'"{key}" must hold a list of one or more rows')
    if names is None or (len(takes.specs) == 1 and not takes.has_columns and len(takes.specs[0].shape) > 1):
        return Request(read_rows(table, takes, limits), parameters)
    if type(names) is not list or len(set(map(str, names))) < len(names):
        raise RequestError(f'"columns" must be a list of different names, not {quote(names)}')
    check_row_count(len(table), limits)
    return Request(read_columns(_transposed(detached(table), list(map(str, names))), takes, limits), parameters)


def _transposed(rows: list[Any], names: list[str]) -> dict[str, list[Any]]:
    for index, row in enumerate(rows):
        if type(row) is not list or len(row) != len(names):
            raise RequestError(f"row {index} must be a list of {len(names)} values, for the columns {quote(names)}")
    return dict(zip(names, map(list, zip(*rows))))


def nested(tensor: Tensor) -> Any:
    """The tensor as a JSON value. BYTES are base64 if the name ends in `_bytes`, or if they are not UTF-8."""
    if tensor.datatype not in DTYPES:
        raise NotAcceptable(f"output {quote(tensor.name)} is {tensor.datatype}, which travels in v2's binary form only")
    array = tensor.numpy()
    if tensor.datatype != "BYTES":
        return writable(array)
    render: Any = (
        json.loads if holds_json(tensor) else base64_object if tensor.name.endswith("_bytes") else text_or_base64
    )
    values = bytes_array([b""] * array.size, (array.size,))
    for index, element in enumerate(array.flat):
        values[index] = render(element)
    return values.reshape(array.shape).tolist()


def write_columns(outputs: Mapping[str, Tensor]) -> Any:
    """A lone output as its value, several as an object."""
    columns = {name: nested(tensor) for name, tensor in outputs.items()}
    return next(iter(columns.values())) if len(columns) == 1 else columns


def write_rows(outputs: Mapping[str, Tensor]) -> Any:
    """The rows of outputs that `row_count` has passed."""
    columns = write_columns(outputs)
    return columns if len(outputs) == 1 else [dict(zip(columns, row)) for row in zip(*columns.values())]


def with_listed_rows(outputs: Mapping[str, Tensor], gives: Signature) -> dict[str, Tensor]:
    """A tensor handler's list of objects is one JSON text. Where rows are wanted, its items are the rows.

    A JSON tensor with an axis has its rows already, even if it has only one and that is a list. A document does not.
    """
    listed = dict(outputs)
    for name, tensor in outputs.items():
        is_one_value = tensor.size == 1 and (gives.is_document or not tensor.shape)
        if is_one_value and holds_json(tensor) and tensor.numpy().flat[0].startswith(b"["):
            items = json.loads(tensor.numpy().flat[0])
            listed[name] = json_tensor(name, items, (len(items),), nan_literals=True)
    return listed


def row_count(outputs: Mapping[str, Tensor]) -> int | None:
    """The length of axis 0, if every output has that axis and they agree."""
    lengths = {tensor.shape[0] if tensor.shape else None for tensor in outputs.values()}
    return lengths.pop() if len(lengths) == 1 else None


def describe_shapes(outputs: Mapping[str, Tensor]) -> str:
    return quote({name: list(tensor.shape) for name, tensor in outputs.items()})


def _read_tensor(name: str, value: Any, takes: Signature, limits: Settings) -> Tensor:
    datatype = takes.datatype_of(name)
    check_row_count(text_count(value), limits)
    try:
        if datatype is not None and datatype not in DTYPES:
            raise Misfit(f"{datatype} travels in v2's binary form only")
        decoded = value if _starts_with_number(value) else with_bytes(value)
        array = column_array(decoded, datatype) if takes.follows_pandas else to_array(decoded, datatype)
    except Misfit as problem:
        expected = f"; the model expects {takes.by_name[name]}" if datatype else ""
        raise RequestError(f"input {quote(name)}: {problem}{expected}") from None
    if array.dtype == object or takes.follows_pandas:
        check_row_count(array.size, limits)
    return trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, decoded is value)


def _starts_with_number(value: Any) -> bool:
    for _ in range(MAX_RANK):
        if type(value) is list and value:
            value = value[0]
    return type(value) not in (str, dict)
