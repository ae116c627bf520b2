"""Writes a model's outputs in the format of a file's extension, a chunk of rows at a time."""

from __future__ import annotations

import json
import shutil
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import IO, Any, Callable

import numpy as np

from envelopes._client.saving.kept import Kept, as_cell, as_json, as_text
from envelopes._protocols import csv_writer, npy
from envelopes._protocols.json_tensors import describe_shapes, nested, row_count
from envelopes._protocols.model import Model
from envelopes._protocols.sagemaker_outputs import WRITERS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import NotAcceptable, quote
from envelopes._tensors.json_writer import write_json_with_nan
from envelopes._tensors.messages import OCTET_STREAM
from envelopes._tensors.tensor import Outputs, Tensor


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
            self._file.write(csv_writer.write_header([*kept, *csv_writer.column_names(outputs)]))
        self._file.write(csv_writer.write_rows(outputs, [list(map(as_cell, values)) for values in kept.values()]))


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
        self._file.write(WRITERS[OCTET_STREAM](outputs, Model()))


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
