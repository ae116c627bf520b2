"""Makes a row handler's rows of a request, and outputs of its results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from operator import mul
from typing import Any, NamedTuple

from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import DTYPES, INTEGER_RANGES, MAX_RANK, python_values
from envelopes._tensors.errors import LimitError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.messages import Request
from envelopes._tensors.results import columns_if_table, is_dict_of_arrays, output_name, result_tensor, stacked_tensor
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Outputs, Parameters, Shape, Tensor, arrived_as_text

_LISTS_PER_NUMBER = 4
_REPEATED_KEYS_PER_ROW = 16
_MAX_COLUMNS = 256
_LOWEST, _HIGHEST = INTEGER_RANGES["INT64"]


class RowGroup(NamedTuple):
    """The rows of one input. `grid` is their arrangement; None if the whole input is one row."""

    tensor: Tensor
    grid: Shape | None

    @property
    def size(self) -> int:
        return 1 if self.grid is None else math.prod(self.grid)

    @property
    def row_shape(self) -> Shape:
        return self.tensor.shape[len(self.grid or ()) :]


def row_group(tensor: Tensor, split: bool) -> RowGroup:
    if tensor.datatype == "BYTES":
        return RowGroup(tensor, tensor.shape)
    return RowGroup(tensor, tensor.shape[:1] if split and tensor.shape and tensor.datatype in DTYPES else None)


def check_row_cost(groups: Sequence[RowGroup], request: Request, limits: Settings) -> None:
    """Rows must cost no more than the bytes sent justify: sizes of 1 multiply lists, and every row repeats keys."""
    check_row_count(sum(group.size for group in groups), limits)
    repeated_keys = len(request.parameters) * (len(groups) - 1)
    spare_lists = limits.max_rows
    for group in groups:
        name, shape = group.tensor.name, group.tensor.shape
        if len(shape) > 2:
            spare_lists -= max(0, sum(accumulate(shape[:-1], mul)) - _LISTS_PER_NUMBER * math.prod(shape))
        if spare_lists < 0:
            raise LimitError(f"the count of nested lists in input {quote(name)}", "max_rows", limits.max_rows)
        keys_in_a_row = len(request.row_fields.get(name, ())) + len(request.parameters) + len(group.tensor.parameters)
        repeated_keys += keys_in_a_row * (group.size - 1)
    if repeated_keys > _REPEATED_KEYS_PER_ROW * limits.max_rows:
        raise LimitError("the count of parameters and extra keys repeated in the rows", "max_rows", limits.max_rows)


def check_instance_cost(request: Request, limits: Settings) -> None:
    rows = request.rows or ()
    check_row_count(len(rows), limits)
    if len(request.parameters) * (len(rows) - 1) > _REPEATED_KEYS_PER_ROW * limits.max_rows:
        raise LimitError("the count of parameters repeated in the rows", "max_rows", limits.max_rows)


def with_parameters(instances: list[Any], parameters: Parameters) -> list[Any]:
    """An instance in the form of TorchServe's own rows gets them as a v2 row does. Any other may be pure data."""
    if not parameters:
        return instances
    fresh = detached(dict(parameters))
    return [
        {**one, "parameters": {**fresh, **one.get("parameters", {})}}
        if type(one) is dict and ("data" in one or "body" in one) and type(one.get("parameters", {})) is dict
        else one
        for one in instances
    ]


def bare_values(group: RowGroup) -> list[Any]:
    tensor = group.tensor
    array = tensor.numpy()
    if tensor.datatype == "BYTES":
        elements: list[Any] = array.ravel().tolist()
        return [element.decode() for element in elements] if arrived_as_text(tensor) else elements
    if tensor.datatype not in DTYPES:
        return [array.tobytes()]
    values = python_values(array)
    return [values] if group.grid is None else list(values)


def full_rows(group: RowGroup, request: Request) -> list[dict[str, Any]]:
    """Fresh rows each time, so that a retry sees nothing that the handler did to the last ones."""
    tensor = group.tensor
    extra_keys = detached(dict(request.row_fields[tensor.name])) if tensor.name in request.row_fields else {}
    parameters = detached({**request.parameters, **tensor.parameters})
    name, datatype, shape = tensor.name, tensor.datatype, (1,) if tensor.datatype == "BYTES" else group.row_shape
    return [
        {**extra_keys, "name": name, "shape": [*shape], "datatype": datatype, "data": one, "parameters": {**parameters}}
        for one in bare_values(group)
    ]


def named_outputs(
    parts: Sequence[tuple[str, Shape | None, Sequence[Any]]], gives: Signature, stock: bool
) -> Outputs[Tensor]:
    """Each part is an input's name, the grid of its rows, and their results."""
    outputs: Outputs[Tensor] = Outputs({})
    for position, (name, grid, results) in enumerate(parts):
        results = [columns_if_table(result) for result in results]
        if results and all(_names_outputs(result, results[0], gives, stock) for result in results):
            columns = {output_name(key): [result[key] for result in results] for key in results[0]}
        else:
            columns = {name if name in gives.by_name else gives.name_at(position, name): list(results)}
        for key, values in columns.items():
            while key in outputs:
                key = f"{name}.{key}"
            outputs[key] = result_tensor(key, values[0]) if grid is None else stacked_tensor(key, values, grid)
    return outputs


def _names_outputs(result: Any, first: Any, gives: Signature, stock: bool) -> bool:
    if type(result) is list or not isinstance(result, Mapping) or result.keys() != first.keys():
        return False
    return (bool(result) and result.keys() == gives.by_name.keys()) or (not stock and is_dict_of_arrays(result))


class InstancesKey:
    """Equal for requests whose ready-made rows may share a call. It looks at the rows only once it is compared."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @cached_property
    def _value(self) -> Hashable:
        return kinds(self._request.rows or ()), repr(dict(self._request.parameters))

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InstancesKey) and self._value == other._value


def kinds(values: Sequence[Any], depth: int = 0) -> Hashable:
    """The types among JSON values, and among what they hold: under each key, and in each column of mixed lists.

    An integer beside a float becomes a float, and loses digits. A number beside a string becomes a string. A key that
    one record lacks becomes NaN there, and makes floats of its column. Requests of equal kinds bring each other no
    type that they did not have already.
    """
    types = frozenset(map(type, values))
    if depth > MAX_RANK:
        return object()
    found: list[Hashable] = [types]
    if int in types:
        integers = values if len(types) == 1 else [value for value in values if type(value) is int]
        found.append(min(integers) < _LOWEST or max(integers) > _HIGHEST)
    if list in types:
        lists = values if len(types) == 1 else [value for value in values if type(value) is list]
        items = list(chain.from_iterable(lists))
        if len(lists[0]) <= _MAX_COLUMNS and len({*map(len, lists)}) == 1 and len({*map(type, items)}) > 1:
            found.append(tuple(kinds(column, depth + 1) for column in zip(*lists)))
        else:
            found.append(kinds(items, depth + 1))
    if dict in types:
        records = [value for value in values if type(value) is dict]
        columns = defaultdict(list)
        for record in records:
            for key, value in record.items():
                columns[key].append(value)
        found.append(tuple((key, len(one) == len(records), kinds(one, depth + 1)) for key, one in columns.items()))
    return tuple(found)
