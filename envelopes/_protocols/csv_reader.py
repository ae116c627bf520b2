"""Reads CSV into one matrix or into the schema's columns, whole or a part at a time."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

import numpy as np

from envelopes._protocols.csv_cells import is_integer, is_number
from envelopes._protocols.csv_layout import header_names, matrix_layout, starts_with_name, table_layout
from envelopes._protocols.csv_rows import Block, read_blocks
from envelopes._protocols.json_tensors import lone_input_name
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DATATYPES, Array, convert
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Tensor, trusted_tensor

_CELLS_ALLOWED_IN_ANY_ROW = 1 << 16


class CsvPart(NamedTuple):
    numbers: Sequence[int]  # of its rows
    arrays: dict[str, Array]
    kept: dict[str, list[str]]


def text_file(text: str) -> TextIO:
    """A StringIO would take four bytes for each character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")


def read_csv(text: str, takes: Signature, limits: Settings) -> dict[str, Tensor]:
    if "\0" in text:
        raise RequestError("the CSV holds NUL characters; save it as UTF-8, or name its charset in Content-Type")
    parts, rows = [], 0
    for part in read_parts(text_file(text), takes, limits):
        parts.append(part.arrays)
        # A row counts once, or once for each cell if it is a row of a matrix of texts.
        rows += max(array.size if array.dtype == object else len(array) for array in part.arrays.values())
        check_row_count(rows, limits)
    tensors = {}
    for name in parts[0]:
        arrays = [part[name] for part in parts]
        if len({array.dtype for array in arrays}) > 1:  # with no schema, one float makes floats of all
            arrays = [convert(array, "FP32") for array in arrays]
        array = np.concatenate(arrays)
        if takes.specs and len(takes.by_name[name].shape) == 1 and 1 in array.shape:
            array = array.ravel()
        tensors[name] = trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, True)
    return tensors


def read_parts(file: TextIO, takes: Signature, limits: Settings, keep: Sequence[str] = ()) -> Iterator[CsvPart]:
    """`file` is opened with `newline=""`. The columns named in `keep` are also given as they are written."""
    if any(spec.is_opaque for spec in takes.specs):
        raise RequestError(f"the model expects {takes}, which CSV cannot hold")
    max_cells = max(limits.max_rows, _CELLS_ALLOWED_IN_ANY_ROW)
    is_one_column = [spec.shape for spec in takes.specs] == [(-1,)]
    if takes.has_columns or (is_one_column and (keep or starts_with_name(file, takes.specs[0]))):
        return _table_parts(file, takes.specs, keep, max_cells)
    name = lone_input_name(takes)
    if keep:
        return _matrix_parts_beside(file, name, takes.datatype_of(name), keep, max_cells)
    shape = takes.specs[0].shape if takes.specs else ()
    width = shape[1] if len(shape) == 2 and shape[1] > 0 else None
    return _matrix_parts(file, name, takes.datatype_of(name), width, max_cells)


def _table_parts(file: TextIO, specs: Sequence[TensorSpec], keep: Sequence[str], max_cells: int) -> Iterator[CsvPart]:
    for block, position_of in _table_blocks(file, specs, keep, max_cells):
        arrays = {
            spec.name: block.read(spec.datatype, position_of[spec.name], spec.name).reshape(-1, *spec.shape[1:])
            for spec in specs
        }
        yield CsvPart(block.numbers, arrays, {name: block.column(position_of[name]) for name in keep})


def _table_blocks(
    file: TextIO, specs: Sequence[TensorSpec], keep: Sequence[str], max_cells: int
) -> Iterator[tuple[Block, dict[str, int]]]:
    columns = {spec.name: spec for spec in specs}
    columns |= {name: TensorSpec(name, "BYTES", (-1,)) for name in keep if name not in columns}
    layout, positions = table_layout(file, list(columns.values()), max_cells)
    if positions is None and keep:
        raise RequestError(f"the file has no header with the columns {quote(list(columns))}")
    position_of = dict(zip(columns, positions or range(len(columns))))
    # Unnamed columns before the first named one are pandas' index.
    unnamed = sorted(set(range(min(position_of.values()), layout.width or 0)).difference(position_of.values()))
    for block in read_blocks(file, layout._replace(is_numeric=layout.is_numeric and not keep), max_cells):
        for position in unnamed:
            for number, cell in zip(block.numbers, block.column(position)):
                if cell.strip():
                    raise RequestError(f"row {number} has a value in column {position + 1}, which has no name")
        yield block, position_of


def _matrix_parts(
    file: TextIO, name: str, declared: str | None, width: int | None, max_cells: int
) -> Iterator[CsvPart]:
    layout, datatype = matrix_layout(file, declared, width, max_cells)
    may_end_in_separators = width is None and datatype != "BYTES"
    for block in read_blocks(file, layout, max_cells if datatype == "BYTES" else None):
        if datatype == "BYTES" and not declared:
            _refuse_numbers(block)
        array = block.read(datatype or ("INT64" if block.has_only_integers else "FP32"))
        if may_end_in_separators:
            is_all_nan = bool((array[:, -1] != array[:, -1]).all())
            may_end_in_separators = is_all_nan and block.width > 1 and not any(block.column(block.width - 1))
        yield CsvPart(block.numbers, {name: array}, {})
    if may_end_in_separators:
        raise RequestError(
            f"every row ends with {quote(layout.separator)}; remove it, or write nan if it is a missing value"
        )


def _matrix_parts_beside(
    file: TextIO, name: str, datatype: str | None, keep: Sequence[str], max_cells: int
) -> Iterator[CsvPart]:
    """The matrix is the columns that are not kept, in the file's order."""
    kept = {one.casefold() for one in keep}
    names = [one for one in header_names(file) if one.casefold() not in kept]
    if not names:
        raise RequestError(f"the file needs a header that names {quote(list(keep))} and the columns of {quote(name)}")
    specs = [TensorSpec(one, datatype or "BYTES", (-1,)) for one in names]
    are_numbers = False
    for block, position_of in _table_blocks(file, specs, keep, max_cells):
        own = datatype
        if own is None:
            cells = [cell for one in names for cell in block.column(position_of[one])]
            are_numbers = are_numbers or any(map(is_number, cells))
            own = "INT64" if all(map(is_integer, cells)) else "FP32" if are_numbers else "BYTES"
        matrix = np.stack([block.read(own, position_of[one], one) for one in names], axis=1)
        yield CsvPart(block.numbers, {name: matrix}, {one: block.column(position_of[one]) for one in keep})


def _refuse_numbers(block: Block) -> None:
    for index, cell in enumerate(block.cells):
        if is_number(cell):
            raise RequestError(
                f"row {block.numbers[index // block.width]}, column {index % block.width + 1}: {quote(cell)} is a "
                "number among texts; a model needs a schema to take both"
            )
