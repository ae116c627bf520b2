"""Finds the row that names a table's columns, and each column's place in it."""

from __future__ import annotations

from collections.abc import Sequence

from envelopes._protocols.csv_cells import is_number, is_text
from envelopes._protocols.csv_rows import Row
from envelopes._tensors.errors import RequestError, quote


class UnknownColumn(RequestError):
    """The header names a column that the model does not take."""


def find_header(cuts: dict[str, list[Row]], names: list[str], datatypes: Sequence[str]) -> tuple[str, Row] | None:
    """The separator, and the row that names the columns. Only a title may stand above that row."""
    wanted = set(map(folded_name, names))
    incomplete = None
    for separator, rows in cuts.items():
        data_above = None
        for row in rows:
            filled = [cell.strip() for cell in row.cells if cell.strip()]
            # Columns may be named by numbers, as pandas names them by default.
            is_data = all(map(is_number, filled)) and (data_above or filled != names)
            named = 0 if is_data else len(wanted.intersection(map(folded_name, filled)))
            if named == len(wanted) and not data_above:
                return separator, row
            if named == len(wanted) and data_above and not incomplete:
                raise RequestError(
                    f"row {row.number} looks like the header, but row {data_above.number} above it could be data; "
                    "start with the header"
                )
            if not data_above and (2 * named > len(wanted) or (named and not any(map(is_number, filled)))):
                incomplete = incomplete or (separator, row)
            data_above = data_above or (row if could_be_data(row, datatypes) else None)
    return incomplete


def column_positions(header: Row, names: list[str]) -> list[int]:
    cells = [cell.strip() for cell in header.cells]
    folded = list(map(folded_name, cells))
    positions = []
    for name in names:
        among, key = (cells, name) if name in cells else (folded, folded_name(name))
        if among.count(key) != 1:
            problem = "repeats" if key in among else "lacks"
            raise RequestError(
                f"the header in row {header.number} {problem} column {quote(name)}; the columns are {quote(names)}"
            )
        positions.append(among.index(key))
    # A column with no name is pandas' index, or what a trailing separator leaves.
    for position in sorted(set(range(len(cells))).difference(positions)):
        if cells[position]:
            raise UnknownColumn(f"column {quote(cells[position])} is unknown; the columns are {quote(names)}")
    return positions


def could_be_data(row: Row, datatypes: Sequence[str]) -> bool:
    fits = all(kind == "BYTES" or not is_text(cell) for kind, cell in zip(datatypes, row.cells))
    return len(row.cells) >= len(datatypes) and fits and not is_padded_title(row)


def is_padded_title(row: Row, rows: Sequence[Row] = ()) -> bool:
    """A spreadsheet fills a title's row with empty cells. If all of `rows` are so, they merely end in a separator."""
    is_padded = len(row.cells) > 1 and not any(row.cells[1:]) and not is_number(row.cells[0])
    return is_padded and (not rows or any(any(one.cells[1:]) for one in rows))


def folded_name(name: str) -> str:
    return name.strip().casefold()
