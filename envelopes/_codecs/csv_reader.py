"""Reads CSV, as people save it, into one matrix or into the schema's columns."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from envelopes._codecs.csv_layout import BOOLEANS, NUMBER, Row, check_widths, matrix_rows, starts_with_name, table_rows
from envelopes._codecs.json_tensors import lone_input_name
from envelopes._core.datatypes import DATATYPES, DTYPES, FLOATS, Array, Misfit
from envelopes._core.errors import RequestError, quote
from envelopes._core.json_reader import NumberBlock, read_json
from envelopes._core.limits import check_row_count
from envelopes._core.settings import Settings
from envelopes._core.tensor import NO_PARAMETERS, Tensor, trusted_tensor
from envelopes._core.values import to_array
from envelopes._schema.signature import Signature

_INTEGER = re.compile(r"[+-]?\d{1,400}", re.ASCII)
_PAST_EVERY_FLOAT = 10**400  # stands for 1e999, which float() takes for infinity
# Numbers split at the wrong separator, or with decimal commas, are not text.
_SIGN_OF_TEXT = re.compile(r"(?<!\d)e|[^\d\s.;|+e-]", re.IGNORECASE)
_NUMERIC_CHARACTERS = b"0123456789+-.eE, \n"


def read_csv(text: str, takes: Signature, limits: Settings) -> dict[str, Tensor]:
    if any(spec.is_opaque for spec in takes.specs):
        raise RequestError(f"the model expects {takes}, which CSV cannot hold")
    if "\0" in text:
        raise RequestError("the CSV holds NUL characters; save it as UTF-8, or name its charset in Content-Type")
    is_one_column = [spec.shape for spec in takes.specs] == [(-1,)]
    if takes.has_columns or (is_one_column and starts_with_name(text, takes.specs[0].name)):
        arrays = _read_columns(text, takes, limits)
    else:
        name = lone_input_name(takes)
        datatype = takes.datatype_of(name)
        matrix = _read_plain_numbers(text, datatype, limits)
        if matrix is None:
            matrix = _read_matrix(text, takes, datatype, limits)
        is_vector = takes.specs and len(takes.specs[0].shape) == 1 and 1 in matrix.shape
        arrays = {name: matrix.ravel() if is_vector else matrix}
    return {
        name: trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, True) for name, array in arrays.items()
    }


def _read_plain_numbers(text: str, datatype: str | None, limits: Settings) -> Array | None:
    """The fast path: lines of bare numbers are JSON, but for the brackets."""
    lines = text.encode(errors="replace").replace(b"\r\n", b"\n").strip(b" \n")  # a tab may be a separator
    if not lines or datatype in ("BOOL", "BYTES") or lines.translate(None, _NUMERIC_CHARACTERS) or b"\n\n" in lines:
        return None
    check_row_count(lines.count(b"\n") + 1, limits)
    try:
        document = read_json(b"[[" + lines.replace(b"\n", b"],[") + b"]]", lazy=True)
        return to_array(document, datatype) if type(document) is NumberBlock else None
    except (RequestError, Misfit):
        return None


def _read_matrix(text: str, takes: Signature, datatype: str | None, limits: Settings) -> Array:
    shape = takes.specs[0].shape if takes.specs else ()
    rows = matrix_rows(text, datatype, shape[1] if len(shape) == 2 and shape[1] > 0 else None, limits)
    width = len(rows[0].cells)
    if datatype is None:
        datatype = _natural_datatype(rows)
    if datatype == "BYTES":
        check_row_count(len(rows) * width, limits)
    elif _is_all_text(rows[0]) and not _is_all_text(rows[-1]):
        raise RequestError(
            f"row {rows[0].number}, column 1: {quote(rows[0].cells[0])} is not a number; "
            "this model has no named columns, so send the rows with no title or header"
        )
    check_widths(rows, width)
    return _cells_as(datatype, rows, range(width)).reshape(len(rows), width)


def _is_all_text(row: Row) -> bool:
    return not row.is_empty and all(type(_value(cell, "FP32")) is str for cell in row.cells if cell)


def _read_columns(text: str, takes: Signature, limits: Settings) -> dict[str, Array]:
    rows, positions = table_rows(text, takes.specs, limits)
    return {
        spec.name: _cells_as(spec.datatype, rows, [position], spec.name).reshape(len(rows), *spec.shape[1:])
        for spec, position in zip(takes.specs, positions)
    }


def _natural_datatype(rows: list[Row]) -> str:
    kinds = {type(_value(cell, "FP32")) for row in rows for cell in row.cells}
    if kinds.isdisjoint({int, float}):
        if kinds == {bool}:
            return "BOOL"
        if any(_SIGN_OF_TEXT.search(cell) for row in rows for cell in row.cells):
            return "BYTES"
    return "INT64" if kinds == {int} else "FP32"


def _value(cell: str, datatype: str) -> Any:
    """The cell as a JSON value; as it is, if it is no number or boolean."""
    if datatype == "BYTES":
        return cell
    word = cell.strip()
    if _INTEGER.fullmatch(word):
        return bool(int(word)) if datatype == "BOOL" and word in ("0", "1") else int(word)
    if NUMBER.fullmatch(word):
        return _PAST_EVERY_FLOAT if math.isinf(float(word)) and "n" not in word.lower() else float(word)
    return None if not word and datatype in FLOATS else BOOLEANS.get(word.lower(), cell)


def _cells_as(datatype: str, rows: list[Row], positions: Sequence[int], name: str = "") -> Array:
    try:
        return to_array([_value(row.cells[position], datatype) for row in rows for position in positions], datatype)
    except Misfit as misfit:
        row, position = rows[misfit.index // len(positions)], positions[misfit.index % len(positions)]
        cell = row.cells[position]
        column = f"column {position + 1}" + (f" ({quote(name)})" if name else "")
        is_run_together = DTYPES[datatype].kind not in "bO" and re.search(r"\d[,; ]+-?\d", cell)
        hint = "; write numbers with a decimal point and no grouping, between commas" if is_run_together else ""
        raise RequestError(f"row {row.number}, {column}: {quote(cell)} {misfit.problem}{hint}") from None
