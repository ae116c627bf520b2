"""The files and folders that can be read a block of rows at a time."""

from __future__ import annotations

import codecs
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from envelopes._client.input_files import is_media, narrowed
from envelopes._client.saving.kept import WrittenCell
from envelopes._client.scoring.records import json_lines_blocks, parquet_blocks, parquet_file
from envelopes._client.scoring.rows import Rows, of_one_form
from envelopes._client.text_columns import takes_only_texts, text_column
from envelopes._protocols.csv_header import UnknownColumn
from envelopes._protocols.csv_reader import read_parts
from envelopes._protocols.json_tensors import lone_input_name
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DATATYPES, convert
from envelopes._tensors.errors import RequestError
from envelopes._tensors.tensor import Tensor, trusted_tensor, with_array

FILE_COLUMN = "file"

_READ_CHARACTERS = 1 << 20


class Source(ABC):
    """`name` is the input that the user gave the file for, if any."""

    def __init__(self, path: Path, name: str | None, takes: Signature, keep: Sequence[str]) -> None:
        self.path = path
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
        floats = set() if self._takes.specs else self._float_inputs()
        blocks = (_with_floats(block, floats) for block in self._read())
        has_rows = False
        for block in of_one_form(blocks):
            has_rows = True
            yield self._named(block)
        if not has_rows:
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
    @property
    def remark(self) -> str:
        if not takes_only_texts(self._takes) or self.row_count < 2 or self._text_column:
            return ""
        return f"Row 1 is sent as a text too. If it is a header, make it read {self._takes.specs[0].name!r}"

    @cached_property
    def _text_column(self) -> str | None:
        with self._open(newline="") as file:
            return text_column(file, self._takes.specs[0].name, self._keep)

    def _read(self) -> Iterator[Rows]:
        takes, input_of_column = self._takes, {}
        if takes_only_texts(takes) and self._text_column:
            input_of_column[self._text_column] = takes.specs[0].name
            takes = replace(takes, specs=(TensorSpec(self._text_column, "BYTES", (-1,)),))
        is_vector = [len(spec.shape) for spec in takes.specs] == [1]
        with self._open(newline="") as file:
            try:
                for numbers, arrays, kept in read_parts(file, takes, UNLIMITED, self._keep):
                    inputs = {}
                    for column, array in arrays.items():
                        name = input_of_column.get(column, column)
                        array = array[:, 0] if is_vector and array.shape[1:] == (1,) else array
                        inputs[name] = trusted_tensor(name, array, DATATYPES[array.dtype], is_text=True)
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
        try:
            return parquet_file(self.path)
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
