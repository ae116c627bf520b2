"""`envelopes pack`."""

from __future__ import annotations

import shlex
import signal
import sys
from pathlib import Path

import click

from envelopes._cli.extras import require_extra
from envelopes._cli.inspect import archive_metadata, described
from envelopes._cli.printing import echo, one_line_for

_COUNT = click.IntRange(1, 2**31 - 1)


@click.command()
@click.argument("model", required=False)
@click.option("--name", help="The model's name on the server.  [default: that of MODEL]")
@click.option("--version", default="1.0", show_default=True, help="The model's version.")
@click.option("--model-store", default="model_store", show_default=True, metavar="DIR", help="Created if need be.")
@click.option(
    "--sample-input",
    "samples",
    multiple=True,
    metavar="[NAME=]FILE",
    help="npy, npz, JSON, CSV, an image or text. Repeat it for more inputs, or to show that an axis varies.",
)
@click.option("--batch-size", type=_COUNT, metavar="N", help="How many requests may share a call.  [default: 1]")
@click.option("--workers", type=_COUNT, metavar="N", help="Worker processes.  [default: the server's choice]")
@click.option("--handler", metavar="FILE.py[:NAME]", help="Your handler for MODEL, or a built-in one's name.")
@click.option("--model-file", metavar="FILE.py", help="The model's class, where MODEL is a state_dict for a handler.")
@click.option("--extra-files", multiple=True, metavar="PATH", help="Files to add, or a folder's content. Repeatable.")
@click.option("--config-file", metavar="FILE.yaml", help="A model-config.yaml, which the flags override.")
@click.option("--force", "-f", is_flag=True, help="Replace the archive of this name and version.")
def pack(
    model: str | None,
    name: str | None,
    version: str,
    model_store: str,
    samples: tuple[str, ...],
    batch_size: int | None,
    workers: int | None,
    handler: str | None,
    model_file: str | None,
    extra_files: tuple[str, ...],
    config_file: str | None,
    force: bool,
) -> None:
    """Try a model, and write it to a model store as a .mar archive.

    MODEL is a torch.export program, a TorchScript file, a Hugging Face id or folder, or a handler.

    \b
      envelopes pack model.pt2 --name m --model-store store
      envelopes pack traced.pt --sample-input x.npy
      envelopes pack microsoft/resnet-50 --batch-size 8
      envelopes pack handler.py --sample-input x=x.npy
      envelopes pack resnet.pt --handler image_classifier --sample-input cat.jpg
    """
    from envelopes._packing import packer, sources

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the cleaning up runs
    with one_line_for(ValueError):
        if model is not None and sources.is_handler(model):
            if handler:
                raise ValueError(f"{model} and --handler are both handlers; a model's class goes in --model-file")
            model, handler = None, model
        if model is None and handler is None:
            raise ValueError("name what to pack, as in: envelopes pack model.pt2")
        source = None if model is None else sources.find_model(model)
        if source and source.kind is sources.Kind.HUGGINGFACE:
            require_extra("huggingface", f"{model}, as a Hugging Face model,", "transformers", "huggingface_hub", "PIL")
        order = packer.Order(
            model=source,
            handler=None if handler is None else sources.find_handler(handler),
            name=name,
            version=version,
            store=Path(model_store).expanduser(),
            samples=samples,
            batch_size=batch_size,
            workers=workers,
            config_file=Path(config_file).expanduser() if config_file else None,
            model_file=Path(model_file).expanduser() if model_file else None,
            extra_files=extra_files,
            force=force,
        )
        path, findings = packer.pack(order)
        tried = "It ran its sample." if findings.ran_sample else "It loads; give --sample-input to have it run too."
        echo(*described(archive_metadata(path)), tried, *findings.notes)
        echo(f"Serve it with: envelopes serve --model-store {shlex.quote(str(order.store))}")
