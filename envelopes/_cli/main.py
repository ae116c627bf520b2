"""The command group."""

from __future__ import annotations

import click

import envelopes
from envelopes._cli.compare import compare
from envelopes._cli.infer import infer
from envelopes._cli.inspect import inspect
from envelopes._cli.pack import pack
from envelopes._cli.serve import serve


class _OneLineMistakes(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            # Given no context, click leaves out the usage lines.
            hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
            message = error.format_message()
            raise click.UsageError(message + ("" if message.endswith((".", "?", "?)")) else ".") + hint) from None


@click.group(
    cls=_OneLineMistakes,
    commands=[pack, serve, inspect, infer, compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(envelopes.__version__, prog_name="torchserve-envelopes")
def main() -> None:
    """Pack, serve and call PyTorch models over KServe v2, TF-Serving and SageMaker's protocols."""
