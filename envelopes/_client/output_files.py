"""Saves a model's outputs, and the columns kept beside them, in the format of a file's extension, a chunk at a time."""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import shutil
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Callable

import numpy as np
import orjson

from envelopes._protocols import csv_format, npy
from envelopes._protocols.csv_format import inert
from envelopes._protocols.json_tensors import describe_shapes, nested, row_count
from envelopes._protocols.sagemaker import write_element
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import NotAcceptable, quote
from envelopes._tensors.json_writer import text_or_base64, write_json_with_nan
from envelopes._tensors.tensor import Outputs, Tensor

Kept = Mapping[str, list[Any]]
_GROUP_BYTES = 8 << 20


class WrittenCell(str):
    """A cell of the user's own CSV. It goes back into CSV unchanged, even if it looks like a formula."""

    __slots__ = ()


class WrittenNumber(str):
    """A number of the user's own JSON, with the digits that it was written with."""

    __slots__ = ()


def as_json(value: Any) -> Any:
    if isinstance(value, str):
        return orjson.Fragment(str(value)) if type(value) is WrittenNumber else str(value)
    if type(value) is int and not -(2**63) <= value < 2**64:
        return orjson.Fragment(str(value))
    if isinstance(value, (list, tuple)):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return text_or_base64(value)
    return value if value is None or isinstance(value, (int, float)) else str(value)  # a date or a decimal


def as_text(value: Any) -> str:
    plain = value if isinstance(value, str) else as_json(value)
    return plain if isinstance(plain, str) else "" if plain is None else write_json_with_nan(plain).decode()


def as_cell(value: Any) -> str:
    return value if type(value) is WrittenCell else inert(as_text(value))


class Writer(ABC):
    """`kept_types` has the Arrow types of any kept columns that came from Parquet."""

    needs_even_rows = True  # of the same shape in every chunk

    def __init__(self, file: IO[bytes], kept_types: Mapping[str, Any]) -> None:
        self._file, self._kept_types = file, kept_types
        self._form: dict[str, Any] | None = None

    def add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        if shared := [name for name in kept if name in outputs]:
            raise ValueError(f"the kept column {quote(shared[0])} has the name of one of the model's outputs")
        form = {name: list(tensor.shape[1:]) if self.needs_even_rows else [] for name, tensor in outputs.items()}
        first = self._form or form
        if form != first:
            raise NotAcceptable(f"its rows were {quote(first)} at first, and are {quote(form)} later")
        self._add(Outputs({name: outputs[name] for name in first}), kept)
        self._form = first

    def finish(self) -> None:  # noqa: B027
        """Completes the file, if its format needs more than the rows."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the file, whether or not it was finished."""

    @abstractmethod
    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None: ...


class CsvWriter(Writer):
    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        if self._form is None and (kept or len(outputs) > 1):
            self._file.write(csv_format.write_header([*kept, *csv_format.column_names(outputs)]))
        self._file.write(csv_format.write_rows(outputs, [list(map(as_cell, values)) for values in kept.values()]))


class JsonLinesWriter(Writer):
    needs_even_rows = False

    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        columns = {name: list(map(as_json, values)) for name, values in kept.items()} | rows_by_name(outputs, nested)
        for row in zip(*columns.values()):
            self._file.write(write_json_with_nan(dict(zip(columns, row))) + b"\n")


class JsonWriter(Writer):
    """One object, with a line for each output. Each waits in a temporary file until the last row has come."""

    needs_even_rows = False

    def __init__(self, file: IO[bytes], kept_types: Mapping[str, Any]) -> None:
        super().__init__(file, kept_types)
        self._spools: dict[str, IO[bytes]] = defaultdict(_spool)

    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        columns = {name: list(map(as_json, values)) for name, values in kept.items()}
        for name, values in (columns | {name: nested(tensor) for name, tensor in outputs.items()}).items():
            spool, text = self._spools[name], write_json_with_nan(values)
            if spool.tell():
                spool.seek(-len(b"]"), 1)
                text = b"," + text[len(b"[") :]
            spool.write(text)

    def finish(self) -> None:
        self._file.write(b"{")
        for position, (name, spool) in enumerate(self._spools.items()):
            self._file.write(f"{',' if position else ''}\n  {json.dumps(name, ensure_ascii=False)}: ".encode())
            _copy(spool, self._file)
        self._file.write(b"\n}\n")


class _GrowingArray:
    """Numbers wait in a temporary file. Texts wait in memory, since npy pads each to the longest of all."""

    def __init__(self) -> None:
        self._spool = _spool()
        self._texts: list[Array] = []
        self._header: dict[str, Any] = {}

    def add(self, tensor: Tensor) -> None:
        array = tensor.numpy() if tensor.datatype == "BYTES" else npy.storable(tensor)
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        if self._header:
            if header["descr"] != self._header["descr"]:
                raise NotAcceptable(f"output {quote(tensor.name)} changes its datatype to {tensor.datatype}")
            header["shape"] = (self._header["shape"][0] + len(array), *array.shape[1:])
        self._header = header
        if tensor.datatype == "BYTES":
            self._texts.append(array)
        else:
            self._spool.write(array.tobytes())

    def save(self, name: str, file: IO[bytes]) -> None:
        if self._texts:
            texts = np.concatenate(self._texts) if len(self._texts) > 1 else self._texts[0]
            file.write(npy.write_npy(Tensor(name, texts)))
        else:
            np.lib.format.write_array_header_1_0(file, self._header)
        _copy(self._spool, file)


class NpzWriter(Writer):
    def __init__(self, file: IO[bytes], kept_types: Mapping[str, Any]) -> None:
        super().__init__(file, kept_types)
        self._arrays: dict[str, _GrowingArray] = defaultdict(_GrowingArray)

    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        for name, values in kept.items():
            self._arrays[name].add(Tensor(name, list(map(as_text, values))))
        for name, tensor in outputs.items():
            self._arrays[name].add(tensor)

    def finish(self) -> None:
        with zipfile.ZipFile(self._file, "w") as archive:
            for name, array in self._arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.save(name, member)


class NpyWriter(NpzWriter):
    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        if len(outputs) + len(kept) != 1:
            raise NotAcceptable(f"it holds one array, and these are {quote([*kept, *outputs])}")
        super()._add(outputs, kept)

    def finish(self) -> None:
        for name, array in self._arrays.items():
            array.save(name, self._file)


class ElementWriter(Writer):
    """A lone BYTES element as it is, such as a text or an image."""

    def _add(self, outputs: Outputs[Tensor], kept: Kept) -> None:
        if kept or self._form:
            raise NotAcceptable("it holds one BYTES element, and no table")
        self._file.write(write_element(outputs))


def rows_by_name(outputs: Outputs[Tensor], values_of: Callable[[Tensor], Any]) -> dict[str, Any]:
    if row_count(outputs) is None:
        raise NotAcceptable(f"it needs outputs with the same number of rows, and these are {describe_shapes(outputs)}")
    return {name: values_of(tensor) for name, tensor in outputs.items()}


def _spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(1 << 16)


def _copy(spool: IO[bytes], file: IO[bytes]) -> None:
    with spool:
        spool.seek(0)
        shutil.copyfileobj(spool, file)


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


@contextlib.contextmanager
def whole_or_absent(path: Path) -> Iterator[IO[bytes]]:
    """An earlier file of that name stays as it is until the block ends well."""
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(file: IO[bytes], path: Path | None, kept_types: Mapping[str, Any]) -> Iterator[Writer]:
    """Writes to `file` in the format that `path` names; with none, as JSON."""
    writer = _WRITERS.get(path.suffix.lower() if path else ".json", ElementWriter)(file, kept_types)
    try:
        yield writer
        writer.finish()
    except NotAcceptable as refusal:
        if path is None:
            raise
        others = ".json" if path.suffix.lower() == ".npz" else ".npz or .json"
        if isinstance(writer, ElementWriter):
            others = f".csv, .jsonl, .parquet, {others}"
        raise ValueError(f"{path} cannot hold the answer: {refusal}; save it as {others}") from None
    finally:
        writer.close()


_WRITERS: dict[str, type[Writer]] = {
    ".json": JsonWriter,
    ".jsonl": JsonLinesWriter,
    ".ndjson": JsonLinesWriter,
    ".csv": CsvWriter,
    ".npy": NpyWriter,
    ".npz": NpzWriter,
    ".parquet": ParquetWriter,
}
