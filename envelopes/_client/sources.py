"""The files and folders that can be read a block of rows at a time."""

from __future__ import annotations

import codecs
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from envelopes._client.chunks import Rows
from envelopes._client.input_files import is_media, narrowed
from envelopes._client.output_files import WrittenCell, WrittenNumber
from envelopes._protocols.csv_reader import UnknownColumn, read_parts
from envelopes._protocols.json_tensors import is_record, lone_input_name, read_rows
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DATATYPES, convert
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.tensor import Tensor, trusted_tensor, with_array

FILE_COLUMN = "file"

_READ_CHARACTERS = 1 << 20
_BLOCK_BYTES = 1 << 18
_BLOCK_ROWS = 4096


class Source(ABC):
    """`name` is the input that the user gave the file for, if any."""

    def __init__(
        self, path: Path, name: str | None, takes: Signature, keep: Sequence[str], csv_header: str | None
    ) -> None:
        self.path, self._csv_header = path, csv_header
        self._name, self._takes, self._keep = name, narrowed(takes, name), list(dict.fromkeys(keep))

    @property
    @abstractmethod
    def row_count(self) -> int:
        """About how many rows there are."""

    @property
    def kept_types(self) -> Mapping[str, Any]:
        """The Arrow types of the kept columns, where the file has any."""
        return {}

    @property
    def remark(self) -> str:
        """What the user should know about how it is read, if anything."""
        return ""

    def blocks(self) -> Iterator[Rows]:
        floats = set() if self._takes.specs or self._takes.follows_pandas else self._float_inputs()
        blocks = (_with_floats(block, floats) for block in self._read())
        first = None
        for block in blocks:
            first = first or block[:1]
            if block.form != first.form and not self._takes.follows_pandas:
                raise RequestError(f"{block[:1]} is {quote(block.form)}, but {first} is {quote(first.form)}")
            yield self._named(block)
        if not first:
            raise RequestError("it has no rows")

    @abstractmethod
    def _read(self) -> Iterator[Rows]: ...

    def _float_inputs(self) -> set[str]:
        """With no schema, one float anywhere in an input makes floats of all of it, as in a single request."""
        floats: set[str] = set()
        for block in self._read():
            floats.update(name for name, tensor in block.inputs.items() if tensor.datatype == "FP32")
            if all(name in floats or tensor.datatype != "INT64" for name, tensor in block.inputs.items()):
                break
        return floats

    def _named(self, block: Rows) -> Rows:
        if self._name is None:
            return block
        if len(block.inputs) > 1:
            raise RequestError("it holds several inputs, so give it without a name")
        (tensor,) = block.inputs.values()
        return Rows(block.places, {self._name: Tensor(self._name, tensor)}, block.kept)


class TextSource(Source):
    @cached_property
    def row_count(self) -> int:
        """Reading it all also finds a wrong encoding before any row is sent."""
        lines, last = 0, "\n"
        try:
            with self._open(newline=None) as file:
                while text := file.read(_READ_CHARACTERS):
                    if "\0" in text:
                        raise RequestError("it holds NUL characters; save the file as UTF-8")
                    lines, last = lines + text.count("\n"), text[-1]
        except UnicodeError:
            raise RequestError(f"line {self._first_undecodable_line()} is not UTF-8; save the file as UTF-8") from None
        return lines + (last != "\n")

    def _open(self, newline: str | None, errors: str = "strict") -> TextIO:
        with self.path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return self.path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors=errors, newline=newline)

    def _first_undecodable_line(self) -> int:
        with self._open(None, "replace") as file:
            return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


class CsvSource(TextSource):
    def _read(self) -> Iterator[Rows]:
        with self._open(newline="") as file:
            try:
                for numbers, arrays, kept in read_parts(file, self._takes, UNLIMITED, self._csv_header, self._keep):
                    inputs = {
                        key: trusted_tensor(key, x, DATATYPES[x.dtype], is_text=True) for key, x in arrays.items()
                    }
                    yield Rows(numbers, inputs, {name: list(map(WrittenCell, cells)) for name, cells in kept.items()})
            except UnknownColumn as error:
                raise RequestError(f"{error}; --keep carries another column through") from None


class JsonLinesSource(TextSource):
    def _read(self) -> Iterator[Rows]:
        with self._open(newline=None) as file:
            yield from json_lines_blocks(file, self._takes, self._keep)


class ParquetSource(Source):
    @cached_property
    def row_count(self) -> int:
        return int(self._file.metadata.num_rows)

    @property
    def kept_types(self) -> Mapping[str, Any]:
        return {field.name: field.type for field in self._file.schema_arrow if field.name in self._keep}

    @cached_property
    def _file(self) -> Any:
        import pyarrow.parquet

        try:
            # By default a whole row group is read at once, and a file may be one group.
            return pyarrow.parquet.ParquetFile(self.path, buffer_size=_BLOCK_BYTES, pre_buffer=False)
        except ValueError as error:
            raise RequestError(f"it is not Parquet ({error})") from None

    def _read(self) -> Iterator[Rows]:
        return parquet_blocks(self._file, self._takes, self._keep, bool(self._name) or len(self._takes.specs) == 1)


class FolderSource(Source):
    """Each image, sound or video at any depth is a row, in the order of their paths. Hidden files are passed over."""

    @property
    def row_count(self) -> int:
        return len(self._media)

    @property
    def remark(self) -> str:
        skipped = [name for name in self._files if not is_media(name)]
        if not skipped or not self._media:
            return ""
        return f"Passing over what is no image, sound or video: {skipped[0]} (1 of {len(skipped):,})"

    @cached_property
    def _files(self) -> list[str]:
        def fail(error: OSError) -> None:
            raise error

        found = []
        for folder, folders, files in os.walk(self.path, onerror=fail):
            folders[:] = [name for name in folders if not name.startswith(".")]
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]  # not followed, but told
            within = Path(folder).relative_to(self.path)
            found += [(within / name).as_posix() for name in (*files, *links) if not name.startswith(".")]
        return sorted(found)

    @cached_property
    def _media(self) -> list[str]:
        return list(filter(is_media, self._files))

    def _read(self) -> Iterator[Rows]:
        if not self._media:
            raise RequestError("the folder has no images, sounds or videos; give a table or a text as one file")
        name = lone_input_name(self._takes)
        if self._takes.datatype_of(name) not in (None, "BYTES"):
            raise RequestError(f"a folder's files are sent as BYTES, but the model expects {self._takes}")
        if set(self._keep) - {FILE_COLUMN}:
            raise RequestError(f"a folder has only the column {FILE_COLUMN!r}, which is always kept")
        shape = (1,) * (len(self._takes.specs[0].shape) if self._takes.specs else 1)
        for file in self._media:
            shown = os.fsencode(file).decode(errors="backslashreplace")
            yield Rows([shown], {name: Tensor(name, (self.path / file).read_bytes(), shape)}, {FILE_COLUMN: [shown]})


_BY_SUFFIX: dict[str, type[Source]] = {
    ".csv": CsvSource,
    ".tsv": CsvSource,
    ".jsonl": JsonLinesSource,
    ".ndjson": JsonLinesSource,
    ".parquet": ParquetSource,
}


def source_kind(path: Path) -> type[Source] | None:
    return FolderSource if path.is_dir() else _BY_SUFFIX.get(path.suffix.lower()) if path.is_file() else None


def _with_floats(block: Rows, floats: set[str]) -> Rows:
    inputs = {
        name: with_array(one, convert(one.numpy(), "FP32")) if name in floats and one.datatype == "INT64" else one
        for name, one in block.inputs.items()
    }
    return Rows(block.places, inputs, block.kept)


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
    is_unnamed = (
        is_one_input
        and len(names) == 1
        and (not takes.specs or takes.specs[0] == TensorSpec(takes.specs[0].name, "BYTES", (-1,)))
    )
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
    if pyarrow.types.is_temporal(column.type):
        return [None if one is None else str(one) for one in column.to_pylist()]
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
