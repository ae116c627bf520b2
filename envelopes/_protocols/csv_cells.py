"""What the text of a CSV cell means."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import FLOATS, Array, bytes_array, convert
from envelopes._tensors.json_reader import exact_number
from envelopes._tensors.values import to_array

NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
# How pandas, R, spreadsheets and databases write a missing number. In a column of text these are text.
MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"})

_BOOLEANS = {"true": True, "false": False}
_MAX_DIGITS = 400  # `int` takes quadratic time
_INTEGER = re.compile(rf"[+-]?\d{{1,{_MAX_DIGITS}}}", re.ASCII)
_PAST_EVERY_FLOAT = 10**400  # stands for 1e999, which float() takes for infinity
_MISSING_AS_NAN = dict.fromkeys(MISSING, "nan")


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell.strip()) is not None


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip() in MISSING


def is_boolean(cell: str) -> bool:
    return cell.strip().lower() in _BOOLEANS


def is_text(cell: str) -> bool:
    return not (is_number(cell) or is_missing(cell) or is_boolean(cell))


def read_cells(cells: Sequence[str], datatype: str) -> Array:
    """A flat array. Raises `Misfit`, with the index of the first cell that does not fit."""
    if datatype == "BYTES":
        return bytes_array(list(map(str.encode, cells)), (len(cells),))
    joined = "".join(cells)
    # Underscores and other scripts' digits aside, `float` and `int` take just what `_value` does, and far sooner.
    if joined.isascii() and "_" not in joined:
        try:
            if datatype in FLOATS:
                floats = np.fromiter(map(float, map(_MISSING_AS_NAN.get, cells, cells)), np.float64, len(cells))
                if not np.isinf(floats).any():
                    return convert(floats, datatype)
            elif datatype != "BOOL" and max(map(len, cells)) <= _MAX_DIGITS:
                return to_array(list(map(int, cells)), datatype)
        except ValueError:
            pass
    return to_array([_value(cell, datatype) for cell in cells], datatype)


def _value(cell: str, datatype: str) -> Any:
    """The cell as a JSON value; as it is, if it is no number or boolean."""
    word = cell.strip()
    if datatype not in FLOATS and _INTEGER.fullmatch(word):
        return bool(int(word)) if datatype == "BOOL" and word in ("0", "1") else int(word)
    if NUMBER.fullmatch(word):
        if math.isinf(float(word)) and "n" not in word.lower():
            return _PAST_EVERY_FLOAT
        return float(word) if datatype in FLOATS else exact_number(word)
    return None if word in MISSING and datatype in FLOATS else _BOOLEANS.get(word.lower(), cell)
