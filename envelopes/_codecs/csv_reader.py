"""Reads CSV, as people save it, into one matrix or into the schema's columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from envelopes._codecs.json_tensors import lone_input_name
from envelopes._core.datatypes import DATATYPES, DTYPES, FLOATS, Array, Misfit
from envelopes._core.errors import RequestError, quote
from envelopes._core.json_reader import NumberBlock, read_json
from envelopes._core.limits import check_row_count
from envelopes._core.settings import Settings
from envelopes._core.tensor import NO_PARAMETERS, Tensor, trusted_tensor
from envelopes._core.values import to_array
from envelopes._schema.signature import Signature

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 10
_INTEGER = re.compile(r"[+-]?\d{1,400}", re.ASCII)
_FLOAT = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
_NUMERIC_CHARACTERS = b"0123456789+-.eE, \n"


class _Row(NamedTuple):
    number: int  # as a spreadsheet shows it: from 1, counting blank rows
    cells: list[str]


def read_csv(text: str, takes: Signature, limits: Settings) -> dict[str, Tensor]:
    if any(spec.is_opaque for spec in takes.specs):
        raise RequestError(f"the model expects {takes}, which CSV cannot hold")
    if takes.has_columns:
        arrays = _read_columns(text, takes, limits)
    else:
        name = lone_input_name(takes)
        datatype = takes.datatype_of(name)
        matrix = _read_plain_numbers(text, datatype, limits)
        if matrix is None:
            matrix = _read_matrix(text, datatype, limits)
        is_vector = takes.specs and len(takes.specs[0].shape) == 1 and 1 in matrix.shape
        arrays = {name: matrix.ravel() if is_vector else matrix}
    return {
        name: trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, True) for name, array in arrays.items()
    }


def _read_plain_numbers(text: str, datatype: str | None, limits: Settings) -> Array | None:
    """The fast path: lines of bare numbers are JSON, but for the brackets."""
    lines = text.encode(errors="replace").replace(b"\r\n", b"\n").strip()
    if not lines or datatype in ("BOOL", "BYTES") or lines.translate(None, _NUMERIC_CHARACTERS) or b"\n\n" in lines:
        return None
    check_row_count(lines.count(b"\n") + 1, limits)
    try:
        document = read_json(b"[[" + lines.replace(b"\n", b"],[") + b"]]", lazy=True)
        return to_array(document, datatype) if type(document) is NumberBlock else None
    except (RequestError, Misfit):
        return None


def _read_matrix(text: str, datatype: str | None, limits: Settings) -> Array:
    separator = next((one for one in _SEPARATORS if datatype != "BYTES" and _starts_with_numbers(text, one)), ",")
    rows = _limited(_rows(text, separator), limits)
    width = len(rows[0].cells)
    if datatype is None:
        datatype = _natural_datatype(rows)
    if (
        datatype != "BYTES"
        and len(rows) > 1
        and all(type(_value(cell, datatype)) is str for cell in rows[0].cells if cell)
    ):
        raise RequestError(
            f"row {rows[0].number}, column 1: {quote(rows[0].cells[0])} is not a number; "
            "this model has no named columns, so send the rows with no title or header"
        )
    _check_widths(rows, width)
    return _cells_as(datatype, rows, range(width)).reshape(len(rows), width)


def _read_columns(text: str, takes: Signature, limits: Settings) -> dict[str, Array]:
    names = list(takes.by_name)
    separator, header = _find_header(text, names)
    rows = _limited(_rows(text, separator), limits, header.number if header else 0)
    positions = _positions(header, names) if header else list(range(len(names)))
    _check_widths(rows, len(header.cells) if header else len(names), f"; the columns are {quote(names)}")
    return {
        spec.name: _cells_as(spec.datatype, rows, [position], spec.name).reshape(len(rows), *spec.shape[1:])
        for spec, position in zip(takes.specs, positions)
    }


def _rows(text: str, separator: str) -> Iterator[_Row]:
    if len(text) > csv.field_size_limit():
        csv.field_size_limit(len(text))  # the body's own limit bounds a cell
    number = 0
    try:
        for number, cells in enumerate(
            csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True), 1
        ):
            if any(map(str.strip, cells)):
                yield _Row(number, cells)
    except csv.Error as error:
        raise RequestError(f"row {number + 1} is not valid CSV; check its quotes ({error})") from None


def _first_rows(text: str, separator: str, count: int) -> list[_Row]:
    rows: list[_Row] = []
    try:
        rows.extend(islice(_rows(text, separator), count))
    except RequestError:
        pass  # quotes look broken under the wrong separator
    return rows


def _limited(rows: Iterator[_Row], limits: Settings, after: int = 0) -> list[_Row]:
    kept = list(islice((row for row in rows if row.number > after), limits.max_rows + 1))
    check_row_count(len(kept), limits)
    if not kept:
        raise RequestError("the CSV has no rows of data")
    return kept


def _starts_with_numbers(text: str, separator: str) -> bool:
    return any(
        all(_FLOAT.fullmatch(cell.strip()) for cell in row.cells if cell) for row in _first_rows(text, separator, 1)
    )


def _folded(name: str) -> str:
    return name.strip().casefold()


def _find_header(text: str, names: list[str]) -> tuple[str, _Row | None]:
    """The separator, and the row that names the columns. Only a title may stand above that row."""
    wanted = set(map(_folded, names))
    starts = {separator: _first_rows(text, separator, _ROWS_SEARCHED_FOR_HEADER) for separator in _SEPARATORS}
    for separator, rows in starts.items():
        for row in rows:
            if 2 * len(wanted.intersection(map(_folded, row.cells))) > len(wanted):
                return separator, row
            if sum(map(bool, row.cells)) >= len(names):
                break  # data, so what follows is no header
    fitting = (separator for separator, rows in starts.items() if rows and len(rows[0].cells) == len(names))
    return next(fitting, ","), None


def _positions(header: _Row, names: list[str]) -> list[int]:
    cells = [cell.strip() for cell in header.cells]
    folded = list(map(_folded, cells))
    positions = []
    for name in names:
        among, key = (cells, name) if name in cells else (folded, _folded(name))
        if among.count(key) != 1:
            problem = "repeats" if key in among else "lacks"
            raise RequestError(
                f"the header in row {header.number} {problem} column {quote(name)}; the columns are {quote(names)}"
            )
        positions.append(among.index(key))
    # A column with no name is pandas' index, or what a trailing separator leaves.
    for position in sorted(set(range(len(cells))).difference(positions)):
        if cells[position]:
            raise RequestError(f"column {quote(cells[position])} is unknown; the columns are {quote(names)}")
    return positions


def _check_widths(rows: list[_Row], width: int, hint: str = "") -> None:
    for row in rows:
        if len(row.cells) != width:
            raise RequestError(f"row {row.number} has {len(row.cells)} cells where {width} are expected{hint}")


def _natural_datatype(rows: list[_Row]) -> str:
    kinds = {type(_value(cell, "FP32")) for row in rows for cell in row.cells}
    if kinds.isdisjoint({int, float}):
        if kinds == {bool}:
            return "BOOL"
        # Numbers split at the wrong separator, or with decimal commas, are not text.
        if any(re.search(r"[^\d\s.;|+-]", cell) for row in rows for cell in row.cells):
            return "BYTES"
    return "FP32" if float in kinds or type(None) in kinds else "INT64"


def _value(cell: str, datatype: str) -> Any:
    """The cell as a JSON value; as it is, if it is no number or boolean."""
    if datatype == "BYTES":
        return cell
    word = cell.strip()
    if _INTEGER.fullmatch(word):
        return bool(int(word)) if datatype == "BOOL" and word in ("0", "1") else int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    return None if not word and datatype in FLOATS else _BOOLEANS.get(word.lower(), cell)


def _cells_as(datatype: str, rows: list[_Row], positions: Sequence[int], name: str = "") -> Array:
    try:
        return to_array([_value(row.cells[position], datatype) for row in rows for position in positions], datatype)
    except Misfit as misfit:
        row, position = rows[misfit.index // len(positions)], positions[misfit.index % len(positions)]
        cell = row.cells[position]
        column = f"column {position + 1}" + (f" ({quote(name)})" if name else "")
        is_numeric = DTYPES[datatype].kind not in "bO"
        hint = (
            "; write numbers with a decimal point and no grouping"
            if is_numeric and re.search(r"\d[,;]\d", cell)
            else ""
        )
        raise RequestError(f"row {row.number}, {column}: {quote(cell)} {misfit.problem}{hint}") from None
