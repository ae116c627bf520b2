"""What `envelopes infer` does once its arguments are checked: sends the files, and saves or prints the answer."""

from __future__ import annotations

import codecs
import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Callable

import click
import numpy as np

from envelopes._cli.printing import echo, printable
from envelopes._client.chunks import FAULTS_OF_ROWS, NotByRows, RowsFailed, Sender, listed_rows
from envelopes._client.client import Client
from envelopes._client.errors import ClientError, TimedOut
from envelopes._client.input_files import InputFile, is_own_json, open_input, read_inputs
from envelopes._client.output_files import JsonLinesWriter, ParquetWriter, whole_or_absent, writing
from envelopes._client.sources import Source, TextSource
from envelopes._protocols.json_tensors import row_count
from envelopes._schema.signature import Signature
from envelopes._tensors.errors import NotAcceptable, RequestError
from envelopes._tensors.tensor import Outputs, Tensor, with_array

_PRINTED_BYTES = 1 << 16
_TABLE_SUFFIXES = (".csv", ".npy", ".npz", ".parquet")
_SMALL_FILE_BYTES = 8 << 20
_SMALL_FILE_ROWS = 100_000
_SMALL_FILE_ROWS_OF_TEXT = 1_000
_MAX_WHOLE_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class ModelCall:
    client: Client
    model: str
    version: str | None
    parameters: dict[str, Any]
    takes: Signature
    target: Path | None
    csv_header: str | None

    def infer(
        self, tensors: Sequence[Tensor], more: dict[str, Any] | None = None, wanted: Sequence[str] = ()
    ) -> Outputs[Tensor]:
        outputs = self.client._infer(self.model, self.version, tensors, (more or {}) | self.parameters, wanted)
        if not outputs:
            raise ValueError(f"the answer of {self.model!r} has no outputs")
        return outputs

    def send_whole(self, files: Sequence[InputFile]) -> None:
        with self._output() as file:
            if len(files) == 1 and is_own_json(files[0], self.takes) and not self.parameters:
                if self.target and self.target.suffix.lower() in _TABLE_SUFFIXES:
                    raise ValueError(f"{files[0].label} is not tensors, so its answer is no table; save it as .json")
                file.write(self.client._post_json(self.model, self.version, files[0].body))
                return
            inputs = read_inputs([one._replace(csv_header=self.csv_header) for one in files], self.takes)
            tensors = _batched(inputs.tensors, self.takes)
            if any(output.classification for output in inputs.outputs):
                raise ValueError("classification is not sent by this command; remove it, or post the file with curl")
            wanted = list(dict.fromkeys(output.name for output in inputs.outputs))
            outputs = self.infer(tensors, inputs.parameters, wanted)
            with writing(file, self.target, {}) as writer:
                rows = row_count({tensor.name: tensor for tensor in tensors})
                may_be_listed = isinstance(writer, (JsonLinesWriter, ParquetWriter)) and row_count(outputs) != rows
                is_listed = may_be_listed and row_count(listed_rows(outputs)) == rows
                writer.add(listed_rows(outputs) if is_listed else outputs, {})

    def send_table(self, argument: str, source: Source, sender: Sender, asks_for_chunks: bool) -> None:
        """Unless the user has chosen chunks, each way stands in for the other.

        Chunks find the row for which a whole file was refused, or make it small enough. A model that turns out not to
        answer row by row gets the file whole.
        """
        with _naming(source):
            if source.remark:
                echo(source.remark, err=True)
        refusal: Exception | None = None
        if not asks_for_chunks and is_best_whole(source, self.takes):
            try:
                return self.send_whole([open_input(argument)])
            except TimedOut as error:
                if source.row_count == 1 or fixes_row_count(self.takes):
                    raise
                raise ValueError(f"{error}; send the file in parts with --chunk-rows, or raise --timeout") from None
            except (ClientError, RequestError) as error:
                if error.status not in FAULTS_OF_ROWS or fixes_row_count(self.takes):
                    raise
                refusal = error
        try:
            with self._output() as file:
                score(source, sender, file, self.target)
        except NotByRows as error:
            if asks_for_chunks or refusal or not may_go_whole(source):
                raise refusal or error from None
            return self.send_whole([open_input(argument)])
        if refusal:
            echo(f"The file went in chunks, since it was refused whole: {refusal}", err=True)

    @contextlib.contextmanager
    def _output(self) -> Iterator[IO[bytes]]:
        """Nothing is printed until the answer is whole."""
        for name in ("SIGTERM", "SIGHUP"):  # as Ctrl-C does, so that the partial file is removed
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), signal.default_int_handler)
        if self.target:
            with whole_or_absent(self.target) as file:
                yield file
        else:
            with tempfile.SpooledTemporaryFile(_PRINTED_BYTES) as spool:
                yield spool
                _print(spool)


def _print(file: IO[bytes]) -> None:
    file.seek(0)
    text = ""
    for text in codecs.iterdecode(iter(lambda: file.read(_PRINTED_BYTES), b""), "utf-8", "replace"):
        click.echo("\n".join(map(printable, text.split("\n"))), nl=False)
    if not text.endswith("\n"):
        click.echo()


def _batched(given: dict[str, list[Tensor]], takes: Signature) -> list[Tensor]:
    """The parts of each input joined on axis 0, in the model's datatypes: numpy saves FP64 unless told otherwise."""
    tensors = []
    for name, parts in given.items():
        try:
            parts = [
                Tensor(name, part, None, None if takes.follows_pandas else takes.datatype_of(name)) for part in parts
            ]
        except ValueError as error:
            raise ValueError(f"input {name!r}: {error}; the model expects {takes.by_name[name]}") from None
        if len(parts) > 1:
            if len({(part.datatype, part.shape[1:]) for part in parts}) > 1 or not all(part.shape for part in parts):
                shapes = ", ".join(f"{part.datatype} {list(part.shape)}" for part in parts)
                raise ValueError(f"the files for input {name!r} do not make one batch ({shapes}); send them one by one")
            parts = [with_array(parts[0], np.concatenate([part.numpy() for part in parts]))]
        tensors.append(parts[0])
    return tensors


def may_go_whole(source: Source) -> bool:
    return isinstance(source, TextSource) and source.path.stat().st_size <= _MAX_WHOLE_FILE_BYTES


def is_best_whole(source: Source, takes: Signature) -> bool:
    """A small file goes in one request, which is right even for a model that looks at all its rows together.

    A row of text may cost a model a thousand times what a row of numbers does, so fewer of those are small.
    """
    if not may_go_whole(source):
        return False
    with _naming(source):
        lines = source.row_count
    if lines == 1 or fixes_row_count(takes):
        return True
    has_text = any(spec.datatype == "BYTES" for spec in takes.specs)
    is_short = lines <= 1 + (_SMALL_FILE_ROWS_OF_TEXT if has_text else _SMALL_FILE_ROWS)  # one may be a header
    return is_short and source.path.stat().st_size <= _SMALL_FILE_BYTES


def fixes_row_count(takes: Signature) -> bool:
    return any(spec.shape[:1] != (-1,) for spec in takes.specs)


def score(source: Source, sender: Sender, file: IO[bytes], target: Path | None) -> None:
    with _naming(source), writing(file, target, source.kept_types) as writer, _progress(source.row_count) as advance:
        for rows, outputs, _ in sender.answers(source.blocks()):
            writer.add(outputs, rows.kept)
            advance(len(rows))
    if sender.lowered_to:
        echo(f"A chunk of --chunk-rows was refused, so chunks went as small as {sender.lowered_to:,} rows", err=True)


@contextlib.contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except NotAcceptable:
        raise  # the answer is at fault, not the file
    except (RequestError, RowsFailed) as error:
        raise ValueError(f"{source.path}: {error}") from None


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    with click.progressbar(length=total, label="Rows", show_pos=True, show_percent=True, file=sys.stderr) as bar:
        yield bar.update
        bar.length = bar.pos  # the total was a count of lines
        bar.update(0)
