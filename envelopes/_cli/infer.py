"""`envelopes infer`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from envelopes._cli.connecting import header_option, timeout_option
from envelopes._cli.printing import echo, one_line_for

if TYPE_CHECKING:
    from envelopes._client.input_files import InputFile
    from envelopes._core.tensor import Tensor
    from envelopes._schema.signature import Signature


@click.command()
@click.argument("model")
@click.argument("files", nargs=-1, metavar="[[NAME=]FILE]...")
@click.option("--text", "texts", multiple=True, help="A text to send instead of a file. Repeatable.")
@click.option("--url", default="http://127.0.0.1:8080", show_default=True, help="The server.")
@click.option("--version", help="The model's version.  [default: the server's choice]")
@click.option("--parameter", "-p", "assignments", multiple=True, metavar="KEY=VALUE", help="A request parameter.")
@click.option("--output", "-o", metavar="FILE", help="Save the answer as .json, .npz, .npy or .csv.")
@header_option
@timeout_option
def infer(
    model: str,
    files: tuple[str, ...],
    texts: tuple[str, ...],
    url: str,
    version: str | None,
    assignments: tuple[str, ...],
    output: str | None,
    headers: dict[str, str],
    timeout: float,
) -> None:
    """Send files to a model, and print its answer as JSON.

    A FILE is npy, npz, JSON, CSV, an image or text; - is standard input. Several files for one input are one batch.

    \b
      envelopes infer m x=x.npy mask=mask.npy -o answer.npz
      envelopes infer resnet-50 cat.jpg dog.jpg
      envelopes infer sentiment --text "A fine film."
    """
    from envelopes._client import input_files, output_files
    from envelopes._client.client import Client
    from envelopes._client.errors import ClientError

    with one_line_for(ClientError, ValueError):
        if "://" in model:
            raise ValueError("the first argument is the model's name; give the server's address with --url")
        given = _opened(files, texts)
        parameters = dict(map(_parameter, assignments))
        target = Path(output).expanduser() if output else None
        if target and (target.is_dir() or not target.parent.is_dir()):
            raise ValueError(f"--output {target} must name a file in a folder that exists")
        with Client(url, timeout=timeout, headers=headers) as client:
            takes = client._takes(model, version)
            if len(given) == 1 and input_files.is_own_json(given[0], takes) and not parameters:
                content = client._post_json(model, version, given[0].body)
            else:
                inputs = input_files.read_inputs(given, takes)
                answer = client._infer(model, version, _batched(inputs.tensors, takes), inputs.parameters | parameters)
                content = output_files.file_content(answer, target) if target else output_files.as_json(answer).encode()
        if target:
            target.write_bytes(content)
            echo(f"Saved {target}", err=True)
        else:
            echo(*content.decode(errors="replace").rstrip("\n").split("\n"))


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


def _batched(given: dict[str, list[Tensor]], takes: Signature) -> list[Tensor]:
    """The parts of each input joined on axis 0, in the model's datatypes: numpy saves FP64 unless told otherwise."""
    import numpy as np

    from envelopes._core.tensor import Tensor, with_array

    tensors = []
    for name, parts in given.items():
        try:
            parts = [Tensor(name, part, None, takes.datatype_of(name)) for part in parts]
        except ValueError as error:
            raise ValueError(f"input {name!r}: {error}; the model expects {takes.by_name[name]}") from None
        if len(parts) > 1:
            if len({(part.datatype, part.shape[1:]) for part in parts}) > 1 or not all(part.shape for part in parts):
                shapes = ", ".join(f"{part.datatype} {list(part.shape)}" for part in parts)
                raise ValueError(f"the files for input {name!r} do not make one batch ({shapes}); send them one by one")
            parts = [with_array(parts[0], np.concatenate([part.numpy() for part in parts]))]
        tensors.append(parts[0])
    return tensors
