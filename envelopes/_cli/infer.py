"""`envelopes infer`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from envelopes._cli.connecting import Connection, connection_options
from envelopes._cli.extras import require_extra
from envelopes._cli.printing import echo, one_line_for

if TYPE_CHECKING:
    from envelopes._client.input_files import InputFile

_CONCURRENCY = 4


@click.command()
@click.argument("model")
@click.argument("files", nargs=-1, metavar="[[NAME=]FILE]...")
@click.option("--text", "texts", multiple=True, help="A text to send instead of a file. Repeatable.")
@click.option("--url", default="http://127.0.0.1:8080", show_default=True, help="The server.")
@click.option("--version", help="The model's version.  [default: the server's choice]")
@click.option("--parameter", "-p", "assignments", multiple=True, metavar="KEY=VALUE", help="A request parameter.")
@click.option("--output", "-o", metavar="FILE", help="Save the answer as .json, .jsonl, .csv, .parquet, .npz or .npy.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="A column to carry into the answer. Repeatable.")
@click.option("--csv-header", type=click.Choice(["present", "absent"]), help="Settles what a CSV's first row is.")
@click.option("--chunk-rows", type=click.IntRange(1), help="Rows in a request.  [default: by the model's speed]")
@click.option("--concurrency", type=click.IntRange(1, 64), help=f"Requests in flight.  [default: {_CONCURRENCY}]")
@connection_options
def infer(
    model: str,
    files: tuple[str, ...],
    texts: tuple[str, ...],
    url: str,
    version: str | None,
    assignments: tuple[str, ...],
    output: str | None,
    keep: tuple[str, ...],
    csv_header: str | None,
    chunk_rows: int | None,
    concurrency: int | None,
    connection: Connection,
) -> None:
    """Send files to a model, and print its answer as JSON.

    A FILE is npy, npz, JSON, CSV, an image or text; - is standard input. Several files for one input are one batch.
    One CSV, JSON lines or Parquet file, or one folder of images, may be of any size.

    \b
      envelopes infer m x=x.npy mask=mask.npy -o answer.npz
      envelopes infer resnet-50 cat.jpg dog.jpg
      envelopes infer sentiment --text "A fine film."
      envelopes infer churn customers.csv --keep id -o scores.csv
    """
    from envelopes._cli.scoring import ModelCall
    from envelopes._client.chunks import Sender
    from envelopes._client.errors import ClientError
    from envelopes._client.input_files import name_and_path
    from envelopes._client.sources import CsvSource, source_kind
    from envelopes._tensors.errors import EnvelopeError

    with one_line_for(ClientError, EnvelopeError, ValueError):
        if "://" in model:
            raise ValueError("the first argument is the model's name; give the server's address with --url")
        name, path = name_and_path(files[0] if files else "")
        kind = source_kind(path) if len(files) == 1 and files[0] and not texts else None
        asks_for_chunks = bool(keep or chunk_rows or concurrency)
        if asks_for_chunks and kind is None and (len(files) != 1 or files[0] == "-" or path.exists()):
            raise ValueError(
                "--keep, --chunk-rows and --concurrency need one CSV, JSON lines or Parquet file, or one folder"
            )
        given = [] if kind else _opened(files, texts)
        if csv_header and kind is not CsvSource and all(one.media_type != "text/csv" for one in given):
            raise ValueError("--csv-header is for a .csv or .tsv file")
        parameters = dict(map(_parameter, assignments))
        target = Path(output).expanduser() if output else None
        if target and (target.is_dir() or not target.parent.is_dir()):
            raise ValueError(f"--output {target} must name a file in a folder that exists")
        if any(one and one.suffix.lower() == ".parquet" for one in (path, target)):
            require_extra("parquet", "Parquet", "pyarrow")
        with connection.client(url) as client:
            call = ModelCall(client, model, version, parameters, client._takes(model, version), target, csv_header)
            if kind is None:
                call.send_whole(given)
            else:
                sender = Sender(call.infer, chunk_rows, concurrency or _CONCURRENCY, connection.timeout)
                call.send_table(files[0], kind(path, name, call.takes, keep, csv_header), sender, asks_for_chunks)
        if target:
            echo(f"Saved {target}", err=True)


def _opened(files: tuple[str, ...], texts: tuple[str, ...]) -> list[InputFile]:
    from envelopes._client.input_files import InputFile, from_bytes, open_input

    if not files and not texts:
        raise ValueError("there is nothing to send; give a file after the model's name, or --text")
    return [
        *(
            from_bytes("standard input", None, sys.stdin.buffer.read()) if one == "-" else open_input(one)
            for one in files
        ),
        *(InputFile("--text", None, "text/plain", os.fsencode(text)) for text in texts),
    ]


def _parameter(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not key or not equals:
        raise ValueError(f"write --parameter {assignment!r} as KEY=VALUE")
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return key, text
    return key, value if isinstance(value, (bool, int, float, str)) else text
