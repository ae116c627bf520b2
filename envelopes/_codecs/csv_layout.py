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

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 10


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it: from 1, counting blank rows
    cells: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


def matrix_rows(text: str, datatype: str | None, width: int | None, limits: Settings) -> list[Row]:
    """Rows of equal width. `width` is the schema's, if it fixes one."""
    separator = next((one for one in _SEPARATORS if datatype != "BYTES" and _starts_with_numbers(text, one)), ",")
    rows = _data_rows(_rows(text, separator, is_one_column=width == 1), [datatype], limits)
    if width is None and datatype != "BYTES" and all(len(row.cells) > 1 and not row.cells[-1] for row in rows):
        raise RequestError(f"every row ends with {quote(separator)}; remove it, or write nan if it is a missing value")
    return _trimmed(rows, width) if width else rows


def table_rows(text: str, specs: Sequence[TensorSpec], limits: Settings) -> tuple[list[Row], list[int]]:
    """The rows below the header, if there is one, and the position of each of `specs` in them."""
    names = [spec.name for spec in specs]
    separator, header = _find_header(text, specs)
    positions = _positions(header, names) if header else list(range(len(names)))
    width = len(header.cells) if header else len(names)
    below = (row for row in _rows(text, separator, width == 1) if not header or row.number > header.number)
    rows = _trimmed(_data_rows(below, [spec.datatype for spec in specs], limits), width)
    check_widths(rows, width, f"; the columns are {quote(names)}")
    return rows, positions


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
            if line.strip():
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
    """Without the empty cell that a separator at the end of a line leaves."""
    return [Row(row.number, row.cells[:width]) if row.cells[width:] == [""] else row for row in rows]


def _first_rows(text: str, separator: str, count: int) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(islice((row for row in _rows(text, separator) if not row.is_empty), count))
    except RequestError:
        pass  # quotes look broken under the wrong separator
    return rows


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell.strip()) is not None


def _starts_with_numbers(text: str, separator: str) -> bool:
    return any(all(map(_is_number, filter(None, row.cells))) for row in _first_rows(text, separator, 1))


def _folded(name: str) -> str:
    return name.strip().casefold()


def _find_header(text: str, specs: Sequence[TensorSpec]) -> tuple[str, Row | None]:
    """The separator, and the row that names the columns. Only a title may stand above that row."""
    wanted = {_folded(spec.name) for spec in specs}
    starts = {separator: _first_rows(text, separator, _ROWS_SEARCHED_FOR_HEADER) for separator in _SEPARATORS}
    for separator, rows in starts.items():
        data_above = None
        for row in rows:
            named = len(wanted.intersection(map(_folded, row.cells)))
            if data_above and named == len(wanted):
                raise RequestError(
                    f"row {row.number} looks like the header, but row {data_above.number} above it could be data; "
                    "start with the header"
                )
            if not data_above and (2 * named > len(wanted) or (named and not any(map(_is_number, row.cells)))):
                return separator, row
            data_above = data_above or (row if _could_be_data(row, specs) else None)
    fitting = (separator for separator, rows in starts.items() if rows and len(rows[0].cells) == len(specs))
    return next(fitting, ","), None


def _could_be_data(row: Row, specs: Sequence[TensorSpec]) -> bool:
    is_padded_title = len(row.cells) > 1 and not any(row.cells[1:]) and not _is_number(row.cells[0])
    fits = all(
        spec.datatype in ("BYTES", "BOOL") or not cell or _is_number(cell) for spec, cell in zip(specs, row.cells)
    )
    return len(row.cells) >= len(specs) and fits and not is_padded_title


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
