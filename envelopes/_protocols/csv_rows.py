"""Cuts CSV into rows, a block at a time, so that memory does not grow with the file.

The `csv` module is the reference. A block of nothing but numbers and empty cells is JSON but for its separators, and
is read as that, with no Python object for a cell. An odd cell sends only its own block the slower way.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from typing import NamedTuple, TextIO

import numpy as np

from envelopes._protocols.csv_cells import is_integer, read_cells
from envelopes._tensors.datatypes import DTYPES, EXACT_FLOATS, FLOATS, Array, Misfit, convert
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.json_reader import read_numbers

_BLOCK_CHARACTERS = 1 << 16
_NUMERIC_CHARACTERS = b"0123456789+-.eE ,"
_COMMON_MISSING_CELLS = (b",nan,", b",NaN,", b",NA,")
_NEGATIVE_ZERO = re.compile(rb"-0[, ]")  # JSON reads it as the integer 0, which has no sign
_LARGEST_CELL = 2**31 - 1
_RUN_TOGETHER = re.compile(r"\d[,;' \xa0\u202f]+-?\d")


class Layout(NamedTuple):
    separator: str = ","
    rows_above: int = 0  # the header, and whatever stands above it
    width: int | None = None  # None: that of the first row of data
    names: Sequence[str] = ()  # of the columns, for messages
    is_padded: bool = True  # spaces after a separator belong to no cell
    is_numeric: bool = False  # no column is read as text
    may_be_missing: bool = True  # a row of empty cells would fit the datatypes


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it: from 1, counting blank rows
    cells: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


class Block:
    """Rows of equal width. `source` is their cells in row order, or their lines if `matrix` has their values."""

    def __init__(
        self, numbers: Sequence[int], width: int, source: list[str], separator: str, matrix: Array | None = None
    ) -> None:
        self.numbers = numbers
        self.width = width
        self._source = source
        self._separator = separator
        self._matrix = matrix

    @cached_property
    def cells(self) -> list[str]:
        if self._matrix is None:
            return self._source
        return [cell.strip() for line in self._source for cell in line.split(self._separator)]

    @property
    def has_only_integers(self) -> bool:
        return all(map(is_integer, self.cells)) if self._matrix is None else self._matrix.dtype == np.int64

    def column(self, position: int) -> list[str]:
        return self.cells[position :: self.width]

    def read(self, datatype: str, position: int | None = None, name: str = "") -> Array:
        """One column as a vector, or with no `position`, all as a matrix."""
        if self._matrix is not None and DTYPES[datatype].kind not in "bO":
            values = self._matrix if position is None else self._matrix[:, position].copy()
            try:
                return convert(values.astype(np.float64, copy=False) if datatype in FLOATS else values, datatype)
            except Misfit:
                pass  # the way below finds the same cell, and has its text
        cells = self.cells if position is None else self.column(position)
        try:
            array = read_cells(cells, datatype)
        except Misfit as misfit:
            row, position = divmod(misfit.index, self.width) if position is None else (misfit.index, position)
            cell, column = cells[misfit.index], f"column {position + 1}" + (f" ({quote(name)})" if name else "")
            is_run_together = datatype != "BOOL" and _RUN_TOGETHER.search(cell)
            hint = "; write numbers with a decimal point and no grouping, between commas" if is_run_together else ""
            raise RequestError(f"row {self.numbers[row]}, {column}: {quote(cell)} {misfit.problem}{hint}") from None
        return array.reshape(-1, self.width) if position is None else array


class _Records:
    """The rows that the `csv` module finds in `lines`, but for blank lines. `number` is that of the last one read."""

    def __init__(self, lines: Iterable[str], layout: Layout, max_cells: int | None, number: int = 0) -> None:
        csv.field_size_limit(_LARGEST_CELL)  # the module has only this global knob; a body's own limit bounds a cell
        self.number = number
        self._lines, self._line = lines, ""
        self._separator, self._max_cells = layout.separator, max_cells
        self._reader = csv.reader(
            self._watched(), delimiter=layout.separator, skipinitialspace=layout.is_padded, strict=True
        )

    def rows(self, line_count: int | None = None, row_count: int | None = None) -> Iterator[Row]:
        """Stops after `row_count` rows, blank ones too, or with the row that takes in `line_count` lines."""
        try:
            for cells in islice(self._reader, row_count):
                self.number += 1
                if len(cells) > 1 or self._line.strip():
                    yield Row(self.number, cells)
                if line_count is not None and self._reader.line_num >= line_count:
                    return
        except csv.Error as error:
            raise RequestError(f"row {self.number + 1} is not valid CSV; check its quotes ({error})") from None

    def _watched(self) -> Iterator[str]:
        limit = self._max_cells
        for self._line in self._lines:  # noqa: B020
            if limit and len(self._line) > limit and _separator_count(self._line, self._separator) >= limit:
                raise LimitError(f"the count of cells in row {self.number + 1}", "max_rows", limit)
            yield self._line


def read_rows(lines: Iterable[str], layout: Layout, max_cells: int | None = None) -> Iterator[Row]:
    """Every row but blank lines, from the top. `max_cells` bounds a line, before a string is made of each cell."""
    return _Records(lines, layout, max_cells).rows()


def read_blocks(file: TextIO, layout: Layout, max_cells: int | None = None) -> Iterator[Block]:
    """The rows of data. Rows of bare separators, which is how a spreadsheet saves a blank row, may surround them."""
    file.seek(0)
    above = _Records(file, layout, max_cells)
    list(above.rows(row_count=layout.rows_above))
    number, width, separator = above.number, layout.width, layout.separator
    has_data, gap = False, 0
    while lines := file.readlines(_BLOCK_CHARACTERS):
        matrix = _plain_numbers(lines, separator, width) if layout.is_numeric and not gap else None
        if matrix is not None:
            has_data, width = True, matrix.shape[1]
            yield Block(range(number + 1, number + 1 + len(lines)), width, lines, separator, matrix)
            number += len(lines)
            continue
        records = _Records(chain(lines, file), layout, max_cells, number)  # a quoted cell may go on past the block
        numbers, cells = [], []
        for row in records.rows(line_count=len(lines)):
            if len(row.cells) > 1 and not row.cells[0].strip() and row.is_empty:
                gap = gap or (row.number if has_data and layout.may_be_missing else 0)
                continue
            if gap:  # pandas saves a row of NaN in the same way
                raise RequestError(
                    f"row {gap} has only empty cells; remove it, or write nan if they are missing values"
                )
            has_data, width = True, width or len(row.cells)
            numbers.append(row.number)
            cells += row.cells if len(row.cells) == width else _trimmed(row, width, layout)
        number = records.number
        if width and numbers:
            yield Block(numbers, width, cells, separator)
    if not has_data:
        raise RequestError("the CSV has no rows of data")


def _trimmed(row: Row, width: int, layout: Layout) -> list[str]:
    """Without the empty cells that separators at the end of a line leave."""
    if len(row.cells) < width or any(map(str.strip, row.cells[width:])) or not layout.width:
        hint = f"; the columns are {quote(list(layout.names))}" if layout.names else ""
        raise RequestError(f"row {row.number} has {len(row.cells)} cells where {width} are expected{hint}")
    return row.cells[:width]


def _plain_numbers(lines: list[str], separator: str, width: int | None) -> Array | None:
    """INT64 if every cell is written as an integer, else FP64. None if the `csv` module must read these lines."""
    width = width or lines[0].count(separator) + 1
    text = "".join(lines).encode()
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
    is_ragged = set(map(str.count, lines, repeat(separator))) != {width - 1}
    if is_ragged or (separator != "," and b"," in text):
        return None
    cells = b",%b," % text.removesuffix(b"\n").translate(bytes.maketrans(f"{separator}\n".encode(), b",,"))
    if b"n" in cells or b"N" in cells:
        for missing in _COMMON_MISSING_CELLS:
            cells = cells.replace(missing, b",,").replace(missing, b",,")  # neighbours share a comma
    if cells.translate(None, _NUMERIC_CHARACTERS) or _NEGATIVE_ZERO.search(cells):
        return None
    values = read_numbers(b"[%b]" % cells[1:-1])
    if values is None:
        values = _numbers_with_gaps(cells, width)
    return None if values is None else values.reshape(len(lines), width)


def _numbers_with_gaps(cells: bytes, width: int) -> Array | None:
    """NaN for each empty cell. `cells` has a comma at both ends. A row of only empty cells is left to the reference."""
    characters = np.frombuffer(cells, np.uint8)
    commas = np.flatnonzero(characters == ord(","))
    is_empty = np.diff(commas) == 1
    if not is_empty.any() or is_empty.reshape(-1, width).all(axis=1).any():
        return None
    values = read_numbers(b"[%b]" % np.insert(characters, commas[1:][is_empty], ord("0"))[1:-1].tobytes())
    if values is None or np.abs(values.astype(np.float64)).max() >= EXACT_FLOATS:
        return None
    return np.where(is_empty, np.nan, values)


def _separator_count(line: str, separator: str) -> int:
    if '"' not in line:
        return line.count(separator)
    characters = np.frombuffer(line.encode(), np.uint8)
    in_quotes = np.logical_xor.accumulate(characters == ord('"'))
    return int(np.count_nonzero(np.greater(characters == ord(separator), in_quotes, out=in_quotes)))
