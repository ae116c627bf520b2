"""Writes outputs as CSV rows."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from envelopes._codecs.csv_cells import NUMBER
from envelopes._codecs.json_tensors import describe_shapes, row_count
from envelopes._core.datatypes import DTYPES, Array
from envelopes._core.errors import NotAcceptable, quote
from envelopes._core.json_writer import writable, write_json
from envelopes._core.tensor import Tensor

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(outputs: Mapping[str, Tensor], with_header: bool) -> bytes:
    """One row for each index of axis 0. Several outputs stand side by side."""
    if len(outputs) > 1 and row_count(outputs) is None and any(tensor.size != 1 for tensor in outputs.values()):
        raise NotAcceptable(f"CSV needs outputs with the same number of rows, and these are {describe_shapes(outputs)}")
    matrices = [_matrix(tensor) for tensor in outputs.values()]
    if len(matrices) == 1 and not with_header and matrices[0].size and matrices[0].dtype != object:
        text = write_json(writable(matrices[0]))
        if b"null" not in text:
            return text[2:-2].replace(b"],[", b"\n") + b"\n"
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    if with_header:
        writer.writerow(
            _inert(name if matrix.shape[1] == 1 else f"{name}[{index}]")
            for name, matrix in zip(outputs, matrices)
            for index in range(matrix.shape[1])
        )
    for parts in zip(*map(_cells, outputs, matrices)):
        row = [cell for part in parts for cell in part]
        # Before Python 3.10, and with this line ending, csv leaves a carriage return unquoted.
        quoted = any("\r" in cell for cell in row)
        (csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL) if quoted else writer).writerow(row)
    return file.getvalue().encode()


def _matrix(tensor: Tensor) -> Array:
    if tensor.datatype not in DTYPES or sum(size > 1 for size in tensor.shape[1:]) > 1:
        raise NotAcceptable(
            f"output {quote(tensor.name)}, {tensor.datatype} {list(tensor.shape)}, is not rows by columns"
        )
    return tensor.numpy().reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def _cells(name: str, matrix: Array) -> Any:
    if matrix.dtype == np.bool_:
        return np.where(matrix, "true", "false").tolist()
    if matrix.dtype != object:
        return writable(matrix).astype(str).tolist()
    try:
        return [[_inert(element.decode()) for element in row] for row in matrix.tolist()]
    except UnicodeDecodeError:
        raise NotAcceptable(f"output {quote(name)} is not UTF-8 text, which CSV needs") from None


def _inert(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. A signed number is left as it is."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and len(text) > 1 and not NUMBER.fullmatch(text) else text
