"""Tells apart rows that a handler's `torch.tensor(rows)` or `DataFrame(rows)` would change by joining them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from envelopes._tensors.datatypes import INTEGER_RANGES, MAX_RANK
from envelopes._tensors.messages import Request

_MAX_COLUMNS = 256
_LOWEST, _HIGHEST = INTEGER_RANGES["INT64"]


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
