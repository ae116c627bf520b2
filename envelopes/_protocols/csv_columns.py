"""The schema of a sample table: for each column, a datatype that keeps its codes, ids and missing values."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from envelopes._protocols.csv_cells import is_boolean, is_integer, is_missing, is_number, read_cells
from envelopes._protocols.csv_layout import header_names
from envelopes._protocols.csv_reader import read_csv, text_file
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import EXACT_FLOATS, Misfit
from envelopes._tensors.errors import RequestError, quote

_CODE = re.compile(r"[+-]?0\d+|\+\d{7,}", re.ASCII)  # such as a postcode or a telephone number
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d[\d.,' \xa0\u202f]*", re.ASCII)
_WHOLE_NUMBER = re.compile(r"[+-]?\d+(\.0*)?", re.ASCII)
_EXACT_IN_FP32 = 2**24


def table_signature(text: str) -> Signature:
    """The columns of CSV whose header names them; nothing for any other CSV."""
    names = header_names(text_file(text))
    if any(map(is_number, names)) or all(map(is_boolean, names)):
        return Signature()
    texts = read_csv(text, _table(dict.fromkeys(names, "BYTES")), UNLIMITED)
    columns = {name: [cell.decode().strip() for cell in texts[name].numpy()] for name in names}
    datatypes = {name: _datatype(name, cells) for name, cells in columns.items()}
    if list(datatypes.values()) == ["BYTES"] and not all(map(is_number, filter(None, columns[names[0]]))):
        return Signature()  # one column of words gives no sign that its first row is a header
    return _table(datatypes)


def _table(datatypes: dict[str, str]) -> Signature:
    specs = tuple(TensorSpec(name, datatype, (-1,)) for name, datatype in datatypes.items())
    return Signature(specs, "text/csv", "table")


def _datatype(name: str, cells: Sequence[str]) -> str:
    if all(map(is_boolean, cells)):
        return "BOOL"
    present = [cell for cell in cells if not is_missing(cell)]
    others = [cell for cell in present if not is_number(cell)]
    if others and all("," in cell and _NUMBER_WITH_COMMA.fullmatch(cell) for cell in others):
        raise RequestError(
            f"column {quote(name)} holds {quote(others[0])}; write numbers with a decimal point and no grouping, "
            "or declare the column as BYTES"
        )
    if others or not present or any(map(_CODE.fullmatch, present)):
        return "BYTES"
    try:
        values = read_cells(cells, "FP64")
        finite = np.abs(values[np.isfinite(values)])
        largest = finite.max(initial=0)
        is_too_long = largest >= EXACT_FLOATS and all(map(_WHOLE_NUMBER.fullmatch, present))
        if is_too_long or all(map(is_integer, cells)):
            read_cells(cells, "INT64")
            return "INT64"
    except Misfit:
        return "BYTES"  # no number holds all its digits, so it is an id
    # Whole numbers need floats where one is missing, and pandas then writes them as `1.0`. They may be ids.
    may_be_ids = np.isnan(values).any() and finite.size and (finite == np.trunc(finite)).all()
    return "FP64" if may_be_ids or largest >= _EXACT_IN_FP32 else "FP32"
