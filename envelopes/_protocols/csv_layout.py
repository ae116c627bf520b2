"""Finds the separator and the header of CSV as people save it, from its first rows.

Whatever could be read in two ways is refused, with the way to make it plain. A first line such as `sep=;`, which
spreadsheets know too, settles the separator.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from typing import TextIO

from envelopes._protocols.csv_cells import is_boolean, is_integer, is_missing, is_number, is_text
from envelopes._protocols.csv_header import column_positions, could_be_data, find_header, folded_name, is_padded_title
from envelopes._protocols.csv_rows import Layout, Row, read_rows
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import FLOATS
from envelopes._tensors.errors import RequestError, quote

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(rf'"?sep=([{_SEPARATORS}])"?[\r\n]+')
_ROWS_SEARCHED = 10
_CHARACTERS_SEARCHED = 512  # of each line of a matrix, which may hold millions of numbers
_CELLS_SEARCHED = 16
_DECIMAL_COMMA = re.compile(r"[^,]*\d,\d[^,]*")
# Numbers split at the wrong separator, or with decimal commas, are not text.
_SIGN_OF_TEXT = re.compile(r"(?<!\d)e|[^\d\s.;|+e-]", re.IGNORECASE)


class _Start:
    """The first rows of a file that are not empty, as each separator would cut them."""

    def __init__(self, file: TextIO, max_cells: int | None, clips_lines: bool = False) -> None:
        self._file, self._max_cells, self._clips_lines = file, max_cells, clips_lines
        file.seek(0)
        stated = _SEPARATOR_LINE.fullmatch(file.readline(16))
        self.rows_above = 1 if stated else 0
        self.by_separator = {one: self.rows(Layout(one)) for one in (stated[1] if stated else _SEPARATORS)}

    def rows(self, layout: Layout) -> list[Row]:
        self._file.seek(0)
        lines = map(_clipped, self._file) if self._clips_lines else self._file
        found = (row for row in read_rows(lines, layout, self._max_cells) if row.number > self.rows_above)
        rows: list[Row] = []
        try:
            rows.extend(islice((row for row in found if not row.is_empty), _ROWS_SEARCHED))
        except RequestError:
            pass  # quotes look broken under the wrong separator
        return rows


def matrix_layout(file: TextIO, datatype: str | None, width: int | None, max_cells: int) -> tuple[Layout, str | None]:
    """Also gives the datatype; None for numbers that no schema describes. `width` is the schema's, if it fixes one."""
    is_text_table = datatype == "BYTES" and (width or 0) > 1
    start = _Start(file, max_cells, clips_lines=not is_text_table)
    cuts = start.by_separator
    if is_text_table:
        separator = _fitting_separator(cuts, ["BYTES"] * (width or 0))
    elif datatype == "BYTES":
        separator = next(iter(cuts))
    else:
        separator = max(cuts, key=lambda one: max(map(_share_of_values, cuts[one]), default=0))
    rows = cuts[separator]
    datatype = datatype or _datatype_unless_numbers([cell for row in rows for cell in row.cells])
    if datatype != "BYTES" or is_text_table:
        _refuse_pandas_labels(rows)
    if datatype != "BYTES" and rows and _is_all_text(rows[0]) and not _is_all_text(rows[-1]):
        raise RequestError(
            f"row {rows[0].number}, column 1: {quote(rows[0].cells[0])} is not a number; "
            "this model has no named columns, so send the rows with no title or header"
        )
    layout = Layout(separator, start.rows_above, width, is_padded=width != 1)
    return _for_datatypes(layout, [datatype or "FP32"]), datatype


def table_layout(file: TextIO, specs: Sequence[TensorSpec], max_cells: int) -> tuple[Layout, list[int] | None]:
    """Also gives the position of each of `specs`, as the header has it; None if there is no header."""
    names, datatypes = [spec.name for spec in specs], [spec.datatype for spec in specs]
    start = _Start(file, max_cells)
    found = find_header(start.by_separator, names, datatypes)
    if found is None:
        separator = _fitting_separator(start.by_separator, datatypes)
        if datatypes != ["BYTES"]:
            _refuse_pandas_labels(start.by_separator[separator])
        return _for_datatypes(Layout(separator, start.rows_above, len(names), names, len(names) > 1), datatypes), None
    separator, header = found
    positions = column_positions(header, names)
    layout = Layout(separator, header.number, max(positions) + 1, names, _is_padded(start, separator, header))
    return _for_datatypes(layout, datatypes), positions


def starts_with_name(file: TextIO, spec: TensorSpec) -> bool:
    """Whether a header names this lone input. Beside other words, the name may just be part of a first text."""
    cuts = _Start(file, None, clips_lines=True).by_separator
    firsts = {one: {*map(folded_name, rows[0].cells)} - {""} for one, rows in cuts.items() if len(rows) > 1}
    return any(
        folded_name(spec.name) in cells and (len(cells) == 1 or separator == "," or spec.datatype != "BYTES")
        for separator, cells in firsts.items()
    )


def header_names(file: TextIO) -> list[str]:
    """For a file that no schema describes: the cells of its first row of full width, which would be its header."""
    cuts = _Start(file, None).by_separator.values()
    # Under the true separator, the most rows are as wide as the last one, and a header is among them.
    headers = []
    for rows in filter(None, cuts):
        width = len(rows[-1].cells)
        full = [row for row in rows if len(row.cells) == width and not is_padded_title(row, rows)]
        if full:
            headers.append(((width > 1, len(full), width), full[0]))
    cells = max(headers, key=lambda one: one[0])[1].cells if headers else []
    return [cell.strip() for cell in cells if cell.strip()]


def _for_datatypes(layout: Layout, datatypes: Sequence[str]) -> Layout:
    return layout._replace(
        is_numeric={"BYTES", "BOOL"}.isdisjoint(datatypes), may_be_missing={*datatypes} <= {"BYTES", *FLOATS}
    )


def _clipped(line: str) -> str:
    start = line[:_CHARACTERS_SEARCHED]
    return line if len(line) == len(start) else start + '"' * (start.count('"') % 2)


def _share_of_values(row: Row) -> float:
    """How much of a row of several cells is numbers, booleans or missing; 0 unless that is most of it."""
    cells = row.cells[:_CELLS_SEARCHED]
    words = [cell for cell in cells if cell.strip() and not is_boolean(cell)]
    # NA is a missing number only beside a number.
    values = len(cells) - (sum(map(is_text, words)) if any(map(is_number, words)) else len(words))
    return values / len(cells) if 2 * values > len(cells) > 1 else 0


def _is_all_text(row: Row) -> bool:
    return any(map(is_text, row.cells)) and all(is_text(cell) or is_missing(cell) for cell in row.cells)


def _datatype_unless_numbers(cells: list[str]) -> str | None:
    if any(map(is_number, cells)) or not any(map(_SIGN_OF_TEXT.search, cells)):
        return None
    return "BOOL" if all(map(is_boolean, cells)) else "BYTES"


def _refuse_pandas_labels(rows: list[Row]) -> None:
    """pandas numbers the columns of a plain matrix from 0, and by default saves those numbers and an index.

    With the index, the first row starts with an empty cell. Without it, `0,1,2` may as well be data, and is taken
    for labels only above a column that has no integer, since whatever wrote that column would have written `0.0`.
    """
    if len(rows) < 2:
        return
    first = rows[0].cells[:_CELLS_SEARCHED]
    has_index = not first[0]
    labels = first[has_index:]
    if labels != [str(number) for number in range(len(labels))]:
        return
    columns = zip(*(row.cells[:_CELLS_SEARCHED] for row in rows[1:]))
    if has_index or any(not any(map(is_integer, column)) and not all(map(is_missing, column)) for column in columns):
        raise RequestError(
            f"row {rows[0].number} looks like the column numbers that pandas saves; "
            "save with header=False and index=False, or if it is data, write its 0 as 0.0"
        )


def _fitting_separator(cuts: dict[str, list[Row]], datatypes: Sequence[str]) -> str:
    """Where there is no header: the one separator that gives rows of these datatypes.

    Text seldom holds tabs, so a tab that fits is the separator. Commas that fit may be decimal commas, as in
    `Ada;1,5`, so they give way to another separator that fits, or that leaves such a number in an even table.
    """
    fitting = [one for one, rows in cuts.items() if rows and len(rows[0].cells) == len(datatypes)]
    typed = [one for one in fitting if all(could_be_data(row, datatypes) for row in cuts[one])]
    if len(datatypes) == 1 or not typed:
        return (fitting or [*cuts])[0]
    rivals = [one for one, rows in cuts.items() if one in typed or _has_decimal_commas(rows)]
    if "\t" in typed or len(rivals) == 1:
        return "\t" if "\t" in typed else typed[0]
    raise RequestError(
        f"the separator could be {' or '.join(map(quote, rivals))}; start with a header or a line such as sep=, "
        "and write numbers with a decimal point"
    )


def _has_decimal_commas(rows: list[Row]) -> bool:
    is_even = len({len(row.cells) for row in rows}) == 1 and len(rows[0].cells) > 1
    return is_even and any(_DECIMAL_COMMA.fullmatch(cell[:_CHARACTERS_SEARCHED]) for row in rows for cell in row.cells)


def _is_padded(start: _Start, separator: str, header: Row) -> bool:
    """Whether the file is typed as `a, b`. If not, a space at the start of a text is part of it."""
    rows = [row for row in start.rows(Layout(separator, is_padded=False)) if row.number >= header.number]
    return not rows or any(
        cell.startswith(" ") and (row is rows[0] or is_number(cell) or cell.lstrip().startswith('"'))
        for row in rows
        for cell in row.cells[1:]
    )
