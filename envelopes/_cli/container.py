"""The image's entry point. It runs `envelopes serve`, and turns SageMaker's argument `serve` into that command's."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from envelopes._archive import archives_in, is_archive, kserve_layout
from envelopes._cli.main import main
from envelopes._tensors.errors import quote

_MODEL_FOLDER = Path("/opt/ml/model")
_ROWS_IN_ANY_PAYLOAD = 100 << 20  # SageMaker sends 100 MB at most
# What AWS's own images take for their workers, batches and time limits, and for loading models on demand.
_FOR_OTHER_IMAGES = re.compile(r"SAGEMAKER_(MODEL_SERVER_.*|TS_.*|DEFAULT_INVOCATIONS_ACCEPT|MULTI_MODEL|PROGRAM)")


def serve_arguments(given: Sequence[str], environment: Mapping[str, str], folder: Path = _MODEL_FOLDER) -> list[str]:
    """SageMaker lets a user set variables but no arguments, so SERVE_FLAGS may hold more. The last of a flag wins."""
    try:
        flags = shlex.split(environment.get("SERVE_FLAGS", ""))
    except ValueError as error:
        raise click.ClickException(f"SERVE_FLAGS cannot be split into arguments: {str(error).lower()}") from None
    if not given or given[0] != "serve":
        return [*given, *flags]
    return [_models_in(folder), "--host=0.0.0.0", *_ports(environment), *given[1:], *flags]


def batch_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """A batch transform cuts its input by size alone, and 6 MB of short rows are past the usual `max_rows`."""
    if environment.get("SAGEMAKER_BATCH") != "true" or environment.get("ENVELOPES_MAX_ROWS"):
        return {}
    return {"ENVELOPES_MAX_ROWS": str(_ROWS_IN_ANY_PAYLOAD)}


def unused_variables(environment: Mapping[str, str]) -> list[str]:
    return sorted(
        name for name, text in environment.items() if _FOR_OTHER_IMAGES.fullmatch(name) and text not in ("", "false")
    )


def _models_in(folder: Path) -> str:
    """With no model, it is better to fail now than to let SageMaker wait for minutes on /ping."""
    try:
        if is_archive(folder):
            return str(folder)
        if archives_in(kserve_layout(folder)[0]):
            return f"--model-store={folder}"
        found = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise click.ClickException(f"cannot read {folder}, where SageMaker puts the model: {error.strerror}") from None
    raise click.ClickException(
        f"{folder} holds no archive, only {quote(found)}; make one with envelopes pack, "
        "and put it at the top of model.tar.gz: tar -czf model.tar.gz -C model_store ."
    )


def _ports(environment: Mapping[str, str]) -> list[str]:
    """The containers of a pipeline share a network, so the port after ours may be a neighbour's."""
    http_port = environment.get("SAGEMAKER_BIND_TO_PORT") or "8080"
    if not (re.fullmatch("[0-9]{1,5}", http_port) and 0 < int(http_port) < 65536):
        raise click.ClickException(f"SAGEMAKER_BIND_TO_PORT must be a port from 1 to 65535, not {quote(http_port)}")
    safe_range = environment.get("SAGEMAKER_SAFE_PORT_RANGE") or "0-0"
    ends = re.fullmatch("([0-9]{1,5})-([0-9]{1,5})", safe_range)
    if not ends:
        raise click.ClickException(f"SAGEMAKER_SAFE_PORT_RANGE must be such as 9000-9999, not {quote(safe_range)}")
    grpc_port = next((port for port in range(int(ends[1]), int(ends[2]) + 1) if port != int(http_port)), 0)
    return [f"--http-port={http_port}", f"--grpc-port={grpc_port}"]


if __name__ == "__main__":
    try:
        arguments = serve_arguments(sys.argv[1:], os.environ)
    except click.ClickException as mistake:
        mistake.show()
        sys.exit(mistake.exit_code)
    if unused := unused_variables(os.environ):
        click.echo(f"These variables have no effect on this image: {', '.join(unused)}.", err=True)
    os.environ.update(batch_settings(os.environ))
    main(["serve", *arguments], prog_name="envelopes")
