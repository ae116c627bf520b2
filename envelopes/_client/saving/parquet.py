"""Writes outputs as Parquet. An output's further axes become lists."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from envelopes._client.saving.kept import Kept, WrittenNumber, as_text
from envelopes._client.saving.writers import Writer, rows_by_name
from envelopes._protocols import npy
from envelopes._tensors.errors import NotAcceptable
from envelopes._tensors.tensor import Outputs, Tensor

_GROUP_BYTES = 8 << 20


class ParquetWriter(Writer):
    needs_even_rows = False

    def __init__(self, file: IO[bytes], kept_types: Mapping[str, Any]) -> None:
        super().__init__(file, kept_types)
        self._tables: list[Any] = []
        self._waiting_bytes = 0
        self._writer: Any = None

    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        import pyarrow

        try:
            columns = {name: _kept_column(values, self._kept_types.get(name)) for name, values in kept.items()}
        except (pyarrow.ArrowException, OverflowError) as error:
            raise NotAcceptable(f"a kept column has no single type ({error})") from None
        self._tables.append(pyarrow.table(columns | rows_by_name(outputs, _column)))
        self._waiting_bytes += self._tables[-1].nbytes
        if self._waiting_bytes >= _GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        if self._tables:
            self._write_group()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()  # left to its finaliser, it would complain of the closed file

    def _write_group(self) -> None:
        import pyarrow.parquet

        earlier = [self._writer.schema.empty_table()] if self._writer else []
        try:
            table = pyarrow.concat_tables([*earlier, *self._tables], promote_options="permissive")
            self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema)
            self._writer.write_table(table)
        except (pyarrow.ArrowException, ValueError) as error:
            raise NotAcceptable(f"a column changes its type from one chunk to another ({error})") from None
        self._tables, self._waiting_bytes = [], 0


def _kept_column(values: list[Any], own_type: Any) -> Any:
    import pyarrow

    if own_type is None:  # they are from CSV or JSON
        values = [json.loads(as_text(one)) if type(one) in (WrittenNumber, list, dict) else one for one in values]
    return pyarrow.array(values, own_type)


def _column(tensor: Tensor) -> Any:
    import pyarrow

    if tensor.datatype == "BYTES":
        column = pyarrow.array(tensor.numpy().ravel(), pyarrow.binary())
        try:
            column = column if tensor.name.endswith("_bytes") else column.cast(pyarrow.string())
        except pyarrow.ArrowInvalid:
            pass
    else:
        column = pyarrow.array(npy.storable(tensor).ravel())
    for axis in range(len(tensor.shape) - 1, 0, -1):
        offsets = np.arange(math.prod(tensor.shape[:axis]) + 1) * tensor.shape[axis]
        column = pyarrow.ListArray.from_arrays(offsets.astype(np.int32), column)
    return column
