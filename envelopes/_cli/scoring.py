"""`envelopes infer` on one table or folder, which goes to the model in chunks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Callable

import click

from envelopes._cli.printing import echo
from envelopes._client.saving.targets import writing
from envelopes._client.scoring.sending import RowsFailed, Sender
from envelopes._client.scoring.sources import Source, TextSource
from envelopes._schema.signature import Signature
from envelopes._tensors.errors import NotAcceptable, RequestError

_SMALL_FILE_BYTES = 8 << 20
_SMALL_FILE_ROWS = 100_000
_SMALL_FILE_ROWS_OF_TEXT = 1_000
_MAX_WHOLE_FILE_BYTES = 256 << 20


def remark_on(source: Source) -> None:
    with _naming(source):
        if remark := source.remark:
            echo(remark, err=True)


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
