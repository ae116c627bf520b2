"""The options that say what to pack, which `pack` and `serve` share."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import click

from envelopes._cli.extras import require_extra

if TYPE_CHECKING:
    from envelopes._pack.order import Order

_Command = TypeVar("_Command", bound=Callable[..., Any])
_COUNT = click.IntRange(1, 2**31 - 1)
_OPTIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--name",): {"help": "The model's name on the server.  [default: that of MODEL]"},
    ("--version",): {"help": "The model's version.  [default: 1.0]"},
    ("--sample-input",): {
        "multiple": True,
        "metavar": "[NAME=]FILE",
        "help": "npy, npz, JSON, CSV, an image or text. Repeat it for more inputs, or to show that an axis varies.",
    },
    ("--csv-header",): {"type": click.Choice(["present", "absent"]), "help": "Settles what a CSV's first row is."},
    ("--optimize",): {
        "type": click.Choice(["off", "exact", "bf16", "int8"]),
        "help": "exact uses ONNX Runtime where it is faster and agrees; bf16 and int8 round.  [default: exact]",
    },
    ("--batch-size",): {
        "type": _COUNT,
        "metavar": "N",
        "help": "How many requests may share a call; they wait 5 ms for each other.  [default: what pays]",
    },
    ("--workers",): {"type": _COUNT, "metavar": "N", "help": "Worker processes.  [default: the server's choice]"},
    ("--handler",): {"metavar": "FILE.py[:NAME]", "help": "Your handler for MODEL, or a built-in one's name."},
    ("--model-file",): {"metavar": "FILE.py[:NAME]", "help": "The model's class, where MODEL is a checkpoint."},
    ("--extra-files",): {
        "multiple": True,
        "metavar": "PATH",
        "help": "Files to add, or a folder's content. Repeatable.",
    },
    ("--config-file",): {"metavar": "FILE.yaml", "help": "A model-config.yaml, which the flags override."},
    ("--requirements-file", "-r"): {"metavar": "FILE", "help": "Packages for the server to install for this model."},
}
FLAGS = {flags[0].lstrip("-").replace("-", "_"): flags[0] for flags in _OPTIONS}  # by the name of its argument


def packing_options(command: _Command) -> _Command:
    for flags, settings in reversed(_OPTIONS.items()):
        command = click.option(*flags, **settings)(command)
    return command


def read_order(model: str | None, options: Mapping[str, Any], store: Path, force: bool, verbose: bool) -> Order:
    """Raises ValueError for a mistake."""
    from envelopes._pack.order import (
        Kind,
        Order,
        checked_label,
        default_name,
        find_code,
        find_handler,
        find_model,
        is_handler,
    )

    handler, model_file, name, version = (options[key] for key in ("handler", "model_file", "name", "version"))
    if model is not None and is_handler(model):
        if handler:
            raise ValueError(f"{model} and --handler are both handlers; a model's class goes in --model-file")
        model, handler = None, model
    source = None if model is None else find_model(model)
    code = None if handler is None else find_handler(handler)
    if source and source.path and code and source.kind is Kind.ONNX and source.path.suffix.lower() != ".onnx":
        source = source._replace(kind=Kind.OTHER)  # other protobufs start alike, and the handler knows best
    if not (named := source or code):
        raise ValueError("name what to pack, as in: envelopes pack model.pt2")
    if source and source.kind is Kind.HUGGINGFACE:
        require_extra("huggingface", f"{model}, as a Hugging Face model,", "transformers", "huggingface_hub", "PIL")
    if source and source.kind is Kind.ONNX and not code:
        require_extra("onnx", f"{model}, as an ONNX file,", "onnxruntime", "onnx")
    if source and source.kind is Kind.TABLE and not code:
        require_extra("tables", f"{model}, as a model of tables,", "sklearn", "pandas")
    return Order(
        model=source,
        handler=code,
        model_class=find_code(model_file, "--model-file takes a Python file") if model_file else None,
        name=checked_label("--name", default_name(named.name) if name is None else name),
        version=checked_label("--version", "1.0" if version is None else version),
        store=store,
        samples=options["sample_input"],
        csv_header=options["csv_header"],
        optimize=options["optimize"],
        batch_size=options["batch_size"],
        workers=options["workers"],
        config_file=_path(options["config_file"]),
        requirements_file=_path(options["requirements_file"]),
        extra_files=options["extra_files"],
        force=force,
        verbose=verbose,
    )


def _path(argument: str | None) -> Path | None:
    return Path(argument).expanduser() if argument else None
