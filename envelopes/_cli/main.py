"""The command group."""

from __future__ import annotations

import click

import envelopes
from envelopes._cli.infer import infer
from envelopes._cli.inspect import inspect
from envelopes._cli.pack import pack
from envelopes._cli.serve import serve


@click.group(commands=[pack, serve, inspect, infer], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(envelopes.__version__, prog_name="torchserve-envelopes")
def main() -> None:
    """Pack, serve and call PyTorch models over KServe v2, TF-Serving and SageMaker's protocols."""
