"""The values of the columns that `--keep` carries from the input to the output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import orjson

from envelopes._protocols.csv_writer import inert
from envelopes._tensors.json_writer import text_or_base64, write_json_with_nan

Kept = Mapping[str, list[Any]]


class WrittenCell(str):
    """A cell of the user's own CSV. It goes back into CSV unchanged, even if it looks like a formula."""

    __slots__ = ()


class WrittenNumber(str):
    """A number of the user's own JSON, with the digits that it was written with."""

    __slots__ = ()


def as_json(value: Any) -> Any:
    if isinstance(value, str):
        return orjson.Fragment(str(value)) if type(value) is WrittenNumber else str(value)
    if type(value) is int and not -(2**63) <= value < 2**64:
        return orjson.Fragment(str(value))
    if isinstance(value, (list, tuple)):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return text_or_base64(value)
    return value if value is None or isinstance(value, (int, float)) else str(value)  # a date or a decimal


def as_text(value: Any) -> str:
    plain = value if isinstance(value, str) else as_json(value)
    return plain if isinstance(plain, str) else "" if plain is None else write_json_with_nan(plain).decode()


def as_cell(value: Any) -> str:
    return value if type(value) is WrittenCell else inert(as_text(value))
