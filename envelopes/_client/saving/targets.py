"""Where an answer goes. A file appears under its name only once it is whole."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from envelopes._client.saving import writers
from envelopes._client.saving.parquet import ParquetWriter
from envelopes._tensors.errors import NotAcceptable

_WRITERS: dict[str, type[writers.Writer]] = {
    ".json": writers.JsonWriter,
    ".jsonl": writers.JsonLinesWriter,
    ".ndjson": writers.JsonLinesWriter,
    ".csv": writers.CsvWriter,
    ".npy": writers.NpyWriter,
    ".npz": writers.NpzWriter,
    ".parquet": ParquetWriter,
}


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
def writing(file: IO[bytes], path: Path | None, kept_types: Mapping[str, Any]) -> Iterator[writers.Writer]:
    """Writes to `file` in the format that `path` names; with none, as JSON."""
    writer = _WRITERS.get(path.suffix.lower() if path else ".json", writers.ElementWriter)(file, kept_types)
    try:
        yield writer
        writer.finish()
    except NotAcceptable as refusal:
        if path is None:
            raise
        others = ".json" if path.suffix.lower() == ".npz" else ".npz or .json"
        if isinstance(writer, writers.ElementWriter):
            others = f".csv, .jsonl, .parquet, {others}"
        raise ValueError(f"{path} cannot hold the answer: {refusal}; save it as {others}") from None
    finally:
        writer.close()
