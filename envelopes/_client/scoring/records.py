"""Rows that arrive as Python values, which is how JSON lines and Parquet are read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from envelopes._client.saving.kept import WrittenNumber
from envelopes._client.scoring.rows import Rows
from envelopes._client.text_columns import takes_only_texts
from envelopes._protocols.json_tensors import is_record, read_rows
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.signature import Signature
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.tensor import Tensor, trusted_tensor, with_array

_BLOCK_BYTES = 1 << 18
_BLOCK_ROWS = 4096


def json_lines_blocks(file: TextIO, takes: Signature, keep: Sequence[str]) -> Iterator[Rows]:
    number = 0
    while lines := file.readlines(_BLOCK_BYTES):
        numbers, records = [], []
        kept: dict[str, list[Any]] = {name: [] for name in keep}
        for line in lines:
            number += 1
            if not line.strip():
                continue
            try:
                records.append(read_json(line.encode()))
                for name, values in kept.items():
                    values.append(_take_kept(records[-1], name, line, takes))
            except RequestError as error:
                raise RequestError(f"row {number}: {error}") from None
            numbers.append(number)
        if records:
            yield Rows(numbers, _tensors(records, numbers, takes), kept)


def parquet_file(path: Path) -> Any:
    import pyarrow.parquet

    # By default a whole row group is read at once, and a file may be one group.
    return pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK_BYTES, pre_buffer=False)


def parquet_blocks(file: Any, takes: Signature, keep: Sequence[str], is_one_input: bool) -> Iterator[Rows]:
    """Columns go by their names. A model's only input, if no column has its name, is made of those not kept."""
    import pyarrow

    schema, metadata = file.schema_arrow, file.metadata
    if lacking := [name for name in keep if name not in schema.names]:
        raise RequestError(f"there is no column {quote(lacking[0])} to keep; the columns are {quote(schema.names)}")
    if len(set(schema.names)) < len(schema.names):
        raise RequestError(f"two columns have one name: {quote(schema.names)}")
    left_out = {*keep, *(name for name in schema.names if name.startswith("__index_level_"))}  # the latter are pandas'
    names = [name for name in schema.names if name in takes.by_name or name not in left_out]
    is_matrix = is_one_input and takes.by_name.keys().isdisjoint(names) and all(len(s.shape) > 1 for s in takes.specs)
    is_matrix = is_matrix and all(pyarrow.types.is_primitive(schema.field(name).type) for name in names)
    is_unnamed = is_one_input and len(names) == 1 and (not takes.specs or takes_only_texts(takes))
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    block_rows = max(1, min(_BLOCK_ROWS, _BLOCK_BYTES * metadata.num_rows // max(size, 1)))
    number = 1
    for batch in file.iter_batches(block_rows, use_threads=False):
        numbers = range(number, number + len(batch))
        rows = zip(*(_input_values(batch[name]) for name in names))
        records = [list(row) if is_matrix else row[0] if is_unnamed else dict(zip(names, row)) for row in rows]
        if not records:
            raise RequestError("every column is kept, so none is left for the model")
        yield Rows(numbers, _tensors(records, numbers, takes), {name: _kept_values(batch[name]) for name in keep})
        number += len(batch)


def _input_values(column: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_decimal(column.type):
        return [None if one is None else float(one) if column.type.scale else int(one) for one in column.to_pylist()]
    return column.to_pylist()


def _kept_values(column: Any) -> Any:
    """By way of its text, an FP32 1.1 stays 1.1 rather than becoming 1.100000023841858."""
    return (column.cast("string").cast("float64") if str(column.type) == "float" else column).to_pylist()


def _take_kept(record: Any, name: str, line: str, takes: Signature) -> Any:
    if not is_record(record) or name not in record:
        raise RequestError(f"it has no {quote(name)} to keep")
    value = record[name] if name in takes.by_name else record.pop(name)
    return json.loads(line, parse_float=WrittenNumber)[name] if type(value) in (float, list, dict) else value


def _tensors(records: list[Any], numbers: Sequence[int], takes: Signature) -> dict[str, Tensor]:
    try:
        tensors = read_rows(records, takes, UNLIMITED)
    except RequestError as error:
        raise _located(records, numbers, takes) or error from None
    for name, tensor in tensors.items():
        if isinstance(records[0][name] if is_record(records[0]) else records[0], bytes):
            tensors[name] = tensor = trusted_tensor(name, tensor.numpy(), "BYTES")  # not text, whatever it holds
        if len(tensor.shape) == 1 and name in takes.by_name and takes.by_name[name].shape[1:] == (1,):
            tensors[name] = with_array(tensor, tensor.numpy()[:, None])
    return tensors


def _located(records: list[Any], numbers: Sequence[int], takes: Signature) -> RequestError | None:
    """The first row that is faulty in itself, or that cannot stand in one tensor with the first."""
    for record, number in zip(records, numbers):
        try:
            read_rows([record], takes, UNLIMITED)
        except RequestError as error:
            return RequestError(f"row {number}: {error}")
        try:
            read_rows([records[0], record], takes, UNLIMITED)
        except RequestError:
            return RequestError(f"row {number} has other names, shapes or kinds of value than row {numbers[0]}")
    return None
