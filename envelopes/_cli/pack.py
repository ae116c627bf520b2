"""`envelopes pack`."""

from __future__ import annotations

import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from envelopes._cli.inspect import archive_metadata, described
from envelopes._cli.packing_options import packing_options, read_order
from envelopes._cli.printing import echo, one_line_for


@click.command()
@click.argument("model", required=False)
@click.option("--model-store", default="model_store", show_default=True, metavar="DIR", help="Created if need be.")
@packing_options
@click.option("--force", "-f", is_flag=True, help="Replace the archive of this name and version.")
@click.option("--verbose", is_flag=True, help="Show what the model prints, and whole tracebacks.")
def pack(model: str | None, model_store: str, force: bool, verbose: bool, **options: Any) -> None:
    """Try a model, and write it to a model store as a .mar archive.

    MODEL is a torch.export program, TorchScript, ONNX, a checkpoint, a Hugging Face id or folder, a scikit-learn,
    XGBoost or LightGBM file, or a handler.

    \b
      envelopes pack model.pt2 --name m --model-store store
      envelopes pack traced.pt --sample-input x.npy
      envelopes pack last.ckpt --model-file net.py --sample-input x.npy
      envelopes pack microsoft/resnet-50 --optimize bf16
      envelopes pack handler.py --sample-input x=x.npy
      envelopes pack resnet.pt --handler image_classifier --sample-input cat.jpg
    """
    from envelopes._pack import packer
    from envelopes._pack.trial_process import TrialProcess

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the cleaning up runs
    with one_line_for(ValueError):
        order = read_order(model, options, Path(model_store).expanduser(), force, verbose)
        with TrialProcess(verbose) as trial:
            path, findings = packer.pack(order, trial, set(), echo)
        tried = "It ran its sample." if findings.ran_sample else "It loads; give --sample-input to have it run too."
        echo(*described(archive_metadata(path)), tried, *findings.notes)
        if order.requirements_file:
            echo("A server installs its requirements only with install_py_dep_per_model=true in its config.properties.")
        echo(f"Serve it with: envelopes serve --model-store {shlex.quote(str(order.store))}")
