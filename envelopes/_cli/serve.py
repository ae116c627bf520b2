"""`envelopes serve`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from envelopes._cli.extras import require_extra
from envelopes._cli.packing_options import FLAGS, packing_options
from envelopes._cli.production_options import production_options
from envelopes._cli.serve_model import with_model
from envelopes._server.run.options import Options

_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(0, 10**7, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _read_size(context: Any, parameter: Any, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmg]i?|)b?", text.strip().lower())
    size = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    is_one_body = parameter.name == "max_bytes"
    if size <= 0 or (is_one_body and size >= 2**31):
        bound = " under 2GiB" if is_one_body else ""
        raise click.ClickException(f"{parameter.opts[0]} takes a size{bound}, such as 500000 or 64MiB, not {text!r}")
    return size


def _read_urls(context: Any, parameter: Any, urls: tuple[str, str] | None) -> tuple[str, str] | None:
    for url in urls or ():
        try:
            parts = urlsplit(url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or parts.path.strip("/"):
            raise click.ClickException(f"--attach takes two addresses such as http://127.0.0.1:8080, not {url!r}")
    return urls


@click.command()
@click.argument("model", required=False)
@click.option(
    "--model-store",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Folder of .mar and .war archives, or one made for KServe's TorchServe runtime.",
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "native", "torchserve"]),
    default="auto",
    show_default=True,
    help="auto is native, unless an archive needs TorchServe's Java frontend.",
)
@click.option("--http-port", type=_PORT, default=8080, metavar="PORT", show_default=True, help="0 picks a free port.")
@click.option("--grpc-port", type=_PORT, metavar="PORT", help="[default: the HTTP port + 1]")
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="0.0.0.0 admits other machines."
)
@click.option("--management-port", type=_PORT, metavar="PORT", help="Open TorchServe's and Triton's management calls.")
@click.option("--management-host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="That port's host.")
@click.option("--max-bytes", callback=_read_size, metavar="SIZE", help="Largest request or reply.  [default: 256MiB]")
@click.option(
    "--max-pending-bytes",
    callback=_read_size,
    metavar="SIZE",
    help="All bodies held at once.  [default: 4 of the largest]",
)
@click.option("--ts-config", type=_FILE, help="A config.properties with further settings for TorchServe.")
@click.option("--drop-in", is_flag=True, help="Take --ts-config as torchserve --start would, addresses and all.")
@click.option(
    "--attach",
    nargs=2,
    callback=_read_urls,
    metavar="INFERENCE_URL MANAGEMENT_URL",
    help="Use a TorchServe that already runs, in place of --model-store.",
)
@click.option("--key-file", type=_FILE, help="That TorchServe's tokens.  [default: key_file.json, if it is there]")
@click.option(
    "--shutdown-delay",
    type=click.FloatRange(0, 3600),
    default=0,
    metavar="SECONDS",
    help="After a stop signal, fail readiness but serve on for this long, while a load balancer turns away.",
)
@click.option(
    "--keep-alive", type=_SECONDS, default=620, metavar="SECONDS", show_default=True, help="An idle connection's life."
)
@click.option(
    "--stall-timeout",
    type=_SECONDS,
    default=10,
    metavar="SECONDS",
    show_default=True,
    help="How long a caller may send nothing in the middle of a request.",
)
@click.option("--verbose", is_flag=True, help="Show all that workers and TorchServe print.")
@click.option("--watch", is_flag=True, help="Follow changes to the store, or to the files of MODEL.")
@production_options
@packing_options
def serve(model: str | None, **flags: Any) -> None:
    """Serve a model, or a store's models, over HTTP and gRPC, until Ctrl-C.

    MODEL is an archive, or whatever `envelopes pack` takes, with that command's options.
    """
    packing = {name: flags.pop(name) for name in FLAGS}
    source_of = click.get_current_context().get_parameter_source
    flags["given"] = frozenset(name for name in flags if source_of(name) != ParameterSource.DEFAULT)
    if flags["drop_in"] and (model or packing["handler"]):
        raise click.ClickException("--drop-in serves the models that load_models names; leave MODEL out")
    if flags["grpc_port"] is None:
        flags["grpc_port"] = flags["http_port"] and (flags["http_port"] + 1) % 65536
    _check_platform()
    with with_model(Options(**flags), model, packing) as options:
        _check(options)
        _run(options)


def _check(options: Options) -> None:
    model_store, attach = options.model_store, options.attach
    if attach and (names := options.given & {"drop_in", "watch", "management_port", "management_key_file"}):
        flag = "--" + min(names).replace("_", "-")
        raise click.ClickException(f"{flag} cannot go with --attach, where that TorchServe manages its own models")
    if "management_host" in options.given and options.management_port is None and not options.drop_in:
        raise click.ClickException("--management-host goes with --management-port; give that too, or leave it out")
    if (model_store is None) == (attach is None) and not options.drop_in:
        raise click.ClickException(
            "give either --model-store DIR, or --attach with a running TorchServe's addresses, or a MODEL"
        )
    if attach and options.engine == "native":
        raise click.ClickException(
            "--attach uses the TorchServe that it names, not the native engine; leave --engine out"
        )
    if attach and options.ts_config:
        raise click.ClickException("--ts-config cannot change a TorchServe that already runs; leave it out")
    if options.key_file and not attach:
        raise click.ClickException("--key-file goes with --attach; for your callers' keys, use --api-key-file")
    if model_store is not None and not model_store.is_dir():
        raise click.ClickException(
            f"the model store {str(model_store)!r} is not a folder; name the one that holds the .mar files, "
            "or make one with envelopes pack"
        )


def _check_platform() -> None:
    if os.name != "posix":
        raise click.ClickException("envelopes serve runs on Linux and macOS; on Windows, use WSL or torchserve --start")
    require_extra("serve", "envelopes serve", "httptools", "uvloop", "ngh2", "prometheus_client", "python_multipart")


def _run(options: Options) -> None:
    # gRPC reads these as it is imported. Its fork handlers would otherwise run, and complain, as we start an engine.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    from envelopes._engine.errors import LaunchError
    from envelopes._server.run import supervisor

    try:
        supervisor.serve(options)
    except LaunchError as error:
        raise click.ClickException(str(error)) from None
