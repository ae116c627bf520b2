"""Finds the separator, the header and the rows of data in CSV as people save it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from envelopes._core.datatypes import FLOATS
from envelopes._core.errors import RequestError, quote
from envelopes._core.limits import check_row_count
from envelopes._core.settings import Settings
from envelopes._schema.spec import TensorSpec

NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
BOOLEANS = {"true": True, "false": False}

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED = 10  # for the separator and the header


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it: from 1, counting blank rows
    cells: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


def matrix_rows(text: str, datatype: str | None, width: int | None, limits: Settings) -> list[Row]:
    """Rows of equal width. `width` is the schema's, if it fixes one."""
    if datatype != "BYTES":
        starts = _starts(text)
        separator = max(starts, key=lambda one: max(map(_share_of_values, starts[one]), default=0))
    else:
        separator = _fitting_separator(_starts(text), ["BYTES"] * width) if width and width > 1 else ","
    rows = _data_rows(_rows(text, separator, is_one_column=width == 1), [datatype], limits)
    if width is None and datatype != "BYTES" and all(len(row.cells) > 1 and not row.cells[-1] for row in rows):
        raise RequestError(f"every row ends with {quote(separator)}; remove it, or write nan if it is a missing value")
    return _trimmed(rows, width) if width else rows


def table_rows(text: str, specs: Sequence[TensorSpec], limits: Settings) -> tuple[list[Row], list[int]]:
    """The rows below the header, if there is one, and the position of each of `specs` in them."""
    names, datatypes = [spec.name for spec in specs], [spec.datatype for spec in specs]
    starts = _starts(text)
    separator, header = _find_header(starts, names, datatypes) or (_fitting_separator(starts, datatypes), None)
    positions = _positions(header, names) if header else list(range(len(names)))
    width = max(positions) + 1
    below = (row for row in _rows(text, separator, width == 1) if not header or row.number > header.number)
    rows = _trimmed(_data_rows(below, datatypes, limits), width)
    check_widths(rows, width, f"; the columns are {quote(names)}")
    for position in set(range(min(positions), width)).difference(positions):  # those before are pandas' index
        for row in rows:
            if row.cells[position].strip():
                raise RequestError(f"row {row.number} has a value in column {position + 1}, which has no name")
    return rows, positions


def starts_with_name(text: str, name: str) -> bool:
    """Whether a lone column has its name above it."""
    rows = _first_rows(text, ",")
    return len(rows) > 1 and [_folded(cell) for cell in rows[0].cells if cell] == [_folded(name)]


def check_widths(rows: list[Row], width: int, hint: str = "") -> None:
    for row in rows:
        if len(row.cells) != width:
            raise RequestError(f"row {row.number} has {len(row.cells)} cells where {width} are expected{hint}")


def _rows(text: str, separator: str, is_one_column: bool = False) -> Iterator[Row]:
    """All but blank lines."""
    if len(text) > csv.field_size_limit():
        csv.field_size_limit(len(text))  # the module has only this global knob; the body's own limit bounds a cell
    number, line = 0, ""

    def lines() -> Iterator[str]:
        nonlocal line
        for line in io.StringIO(text, newline=""):  # noqa: UP028
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=not is_one_column, strict=True):
            number += 1
            if len(cells) > 1 or line.strip():
                yield Row(number, cells)
    except csv.Error as error:
        raise RequestError(f"row {number + 1} is not valid CSV; check its quotes ({error})") from None


def _data_rows(rows: Iterator[Row], datatypes: Sequence[str | None], limits: Settings) -> list[Row]:
    """Drops rows of bare separators, which is how a spreadsheet saves a blank row, and pandas a row of NaN."""
    may_be_missing = all(datatype in (None, "BYTES", *FLOATS) for datatype in datatypes)
    kept: list[Row] = []
    gap = None
    for row in rows:
        if len(row.cells) > 1 and row.is_empty:
            gap = gap or row
            continue
        if gap and kept and may_be_missing:
            raise RequestError(
                f"row {gap.number} has only empty cells; remove it, or write nan if they are missing values"
            )
        gap = None
        kept.append(row)
        check_row_count(len(kept), limits)
    if not kept:
        raise RequestError("the CSV has no rows of data")
    return kept


def _trimmed(rows: list[Row], width: int) -> list[Row]:
    """Without the empty cells that separators at the end of a line leave."""
    return [row if any(row.cells[width:]) else Row(row.number, row.cells[:width]) for row in rows]


def _starts(text: str) -> dict[str, list[Row]]:
    """The first rows, as each separator would cut them."""
    return {separator: _first_rows(text, separator) for separator in _SEPARATORS}


def _first_rows(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(islice((row for row in _rows(text, separator) if not row.is_empty), _ROWS_SEARCHED))
    except RequestError:
        pass  # quotes look broken under the wrong separator
    return rows


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell.strip()) is not None


def _share_of_values(row: Row) -> float:
    """How much of a row of several cells is numbers, booleans or empty; 0 unless that is most of it."""
    values = sum(not word or word in BOOLEANS or _is_number(word) for word in map(_folded, row.cells))
    return values / len(row.cells) if 2 * values > len(row.cells) > 1 else 0


def _folded(name: str) -> str:
    return name.strip().casefold()


def _fitting_separator(starts: dict[str, list[Row]], datatypes: Sequence[str]) -> str:
    """Where there is no header. Text holds commas far more often than tabs, so a tab that fits is the separator."""
    fitting = [one for one, rows in starts.items() if rows and len(rows[0].cells) == len(datatypes)]
    typed = [one for one in fitting if all(_could_be_data(row, datatypes) for row in starts[one])]
    return "\t" if "\t" in typed else (typed or fitting or [","])[0]


def _find_header(starts: dict[str, list[Row]], names: list[str], datatypes: Sequence[str]) -> tuple[str, Row] | None:
    """The separator, and the row that names the columns. Only a title may stand above that row."""
    wanted = set(map(_folded, names))
    incomplete = None
    for separator, rows in starts.items():
        data_above = None
        for row in rows:
            filled = [cell.strip() for cell in row.cells if cell.strip()]
            # Columns may be named by numbers, as pandas names them by default.
            is_data = all(map(_is_number, filled)) and (data_above or filled != names)
            named = 0 if is_data else len(wanted.intersection(map(_folded, filled)))
            if named == len(wanted) and not data_above:
                return separator, row
            if named == len(wanted) and data_above and not incomplete:
                raise RequestError(
                    f"row {row.number} looks like the header, but row {data_above.number} above it could be data; "
                    "start with the header"
                )
            if not data_above and (2 * named > len(wanted) or (named and not any(map(_is_number, filled)))):
                incomplete = incomplete or (separator, row)
            data_above = data_above or (row if _could_be_data(row, datatypes) else None)
    return incomplete


def _could_be_data(row: Row, datatypes: Sequence[str]) -> bool:
    is_padded_title = len(row.cells) > 1 and not any(row.cells[1:]) and not _is_number(row.cells[0])
    fits = all(kind in ("BYTES", "BOOL") or not cell or _is_number(cell) for kind, cell in zip(datatypes, row.cells))
    return len(row.cells) >= len(datatypes) and fits and not is_padded_title


def _positions(header: Row, names: list[str]) -> list[int]:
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
