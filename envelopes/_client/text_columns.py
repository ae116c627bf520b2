"""Finds the texts in a CSV file, for a model whose only input is a list of texts.

The column seldom has the input's name. The CSV reader then takes the file to have no header, and each whole line for a
text, so a table of ids and reviews would be scored as `7,A fine film.`, header and all.
"""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Sequence
from itertools import islice
from typing import TextIO

from envelopes._protocols.csv_header import folded_name
from envelopes._protocols.csv_layout import header_names
from envelopes._schema.signature import Signature
from envelopes._tensors.errors import RequestError, quote

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED = 10


def takes_only_texts(takes: Signature) -> bool:
    return [(spec.datatype, spec.shape) for spec in takes.specs] == [("BYTES", (-1,))]


def text_column(file: TextIO, name: str, keep: Sequence[str]) -> str | None:
    """The column for the input `name`: the one of that name, or else the only one that is not kept.

    None for a file of one column and no such header, whose first row is then a text too.
    """
    cuts = [_first_rows(file, separator) for separator in _SEPARATORS]
    if folded_name(name) in {folded_name(cell) for rows in cuts for row in rows for cell in row}:
        return name
    if not keep and not any(map(_is_table, cuts)):
        return None
    columns, kept = header_names(file), set(map(folded_name, keep))
    others = [column for column in columns if folded_name(column) not in kept]
    if keep and len(others) == 1:
        return others[0]
    raise RequestError(
        f"its first row is {quote(columns)}, and the model takes one column of texts; "
        f"name that column {quote(name)}, or have `envelopes infer` --keep each of the others"
    )


def _first_rows(file: TextIO, separator: str) -> list[list[str]]:
    file.seek(0)
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # a cell that is too long for that module
        rows.extend(islice(filter(any, csv.reader(file, delimiter=separator)), _ROWS_SEARCHED))
    return rows[1:] if rows and rows[0][0].startswith("sep=") else rows


def _is_table(rows: list[list[str]]) -> bool:
    return len(rows) > 1 and all(len(row) >= len(rows[0]) > 1 for row in rows)
