"""Writes outputs as CSV rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from envelopes._protocols.csv_cells import NUMBER
from envelopes._protocols.json_tensors import describe_shapes, row_count
from envelopes._tensors.datatypes import DTYPES, Array
from envelopes._tensors.errors import NotAcceptable, quote
from envelopes._tensors.json_writer import writable, write_json
from envelopes._tensors.tensor import Tensor

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def write_csv(outputs: Mapping[str, Tensor], with_header: bool) -> bytes:
    """One row for each index of axis 0. Several outputs stand side by side."""
    rows = write_rows(outputs)
    return write_header(column_names(outputs)) + rows if with_header else rows


def column_names(outputs: Mapping[str, Tensor]) -> list[str]:
    widths = {name: math.prod(tensor.shape[1:]) for name, tensor in outputs.items()}
    return [name if width == 1 else f"{name}[{index}]" for name, width in widths.items() for index in range(width)]


def write_header(names: Iterable[str]) -> bytes:
    return f"{','.join(_quoted(inert(name)) for name in names)}\n".encode()


def write_rows(outputs: Mapping[str, Tensor], leading_columns: Iterable[Sequence[str]] = ()) -> bytes:
    """The cells of `leading_columns` are written as they are."""
    if len(outputs) > 1 and row_count(outputs) is None and any(tensor.size != 1 for tensor in outputs.values()):
        raise NotAcceptable(f"CSV needs outputs with the same number of rows, and these are {describe_shapes(outputs)}")
    matrices = {name: _matrix(tensor) for name, tensor in outputs.items()}
    columns = [list(map(_quoted, cells)) for cells in leading_columns]
    columns += [_lines(name, matrix) for name, matrix in matrices.items() if matrix.shape[1]]
    if not columns:
        return b"\n" * (row_count(outputs) or 0)
    # A lone empty cell would be a blank line, which readers skip.
    return "".join([(",".join(parts) or '""') + "\n" for parts in zip(*columns)]).encode()


def inert(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. A signed number is left as it is."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and len(text) > 1 and not NUMBER.fullmatch(text) else text


def _matrix(tensor: Tensor) -> Array:
    if tensor.datatype not in DTYPES or sum(size > 1 for size in tensor.shape[1:]) > 1:
        raise NotAcceptable(
            f"output {quote(tensor.name)}, {tensor.datatype} {list(tensor.shape)}, is not rows by columns"
        )
    return tensor.numpy().reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def _lines(name: str, matrix: Array) -> list[str]:
    """Each row's cells, joined."""
    if matrix.dtype == object:
        try:
            return [",".join([_quoted(inert(element.decode())) for element in row]) for row in matrix.tolist()]
        except UnicodeDecodeError:
            raise NotAcceptable(f"output {quote(name)} is not UTF-8 text, which CSV needs") from None
    values = writable(matrix)
    text = write_json(values).decode()
    if "null" in text:
        words = map(str, values[~np.isfinite(values)].tolist())
        text = re.sub("null", lambda _: next(words), text)
    return text[2:-2].split("],[") if len(matrix) else []


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
