"""`envelopes serve`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from envelopes._cli.extras import require_extra

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _read_size(context: Any, parameter: Any, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmg]i?|)b?", text.strip().lower())
    size = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < size < 2**31:
        raise click.ClickException(f"--max-bytes takes a size under 2GiB, such as 500000 or 64MiB, not {text!r}")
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
@click.option(
    "--model-store",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Folder of .mar and .war archives, or one made for KServe's TorchServe runtime.",
)
@click.option("--http-port", type=_PORT, default=8080, metavar="PORT", show_default=True, help="0 picks a free port.")
@click.option("--grpc-port", type=_PORT, metavar="PORT", help="[default: the HTTP port + 1]")
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="0.0.0.0 admits other machines."
)
@click.option("--max-bytes", callback=_read_size, metavar="SIZE", help="Largest request or reply.  [default: 256MiB]")
@click.option("--ts-config", type=_FILE, help="A config.properties with further settings for TorchServe.")
@click.option(
    "--attach",
    nargs=2,
    callback=_read_urls,
    metavar="INFERENCE_URL MANAGEMENT_URL",
    help="Use a TorchServe that already runs, in place of --model-store.",
)
@click.option("--key-file", type=_FILE, help="That TorchServe's tokens.  [default: key_file.json, if it is there]")
@click.option("--verbose", is_flag=True, help="Show TorchServe's whole log.")
def serve(
    model_store: Path | None,
    http_port: int,
    grpc_port: int | None,
    host: str,
    max_bytes: int | None,
    ts_config: Path | None,
    attach: tuple[str, str] | None,
    key_file: Path | None,
    verbose: bool,
) -> None:
    """Serve a store's models over HTTP and gRPC, until Ctrl-C."""
    if (model_store is None) == (attach is None):
        raise click.ClickException("give either --model-store DIR, or --attach with a running TorchServe's addresses")
    if attach and ts_config:
        raise click.ClickException("--ts-config cannot change a TorchServe that already runs; leave it out")
    if key_file and not attach:
        raise click.ClickException("--key-file goes with --attach; leave it out")
    if model_store is not None and not model_store.is_dir():
        raise click.ClickException(
            f"the model store {str(model_store)!r} is not a folder; name the one that holds the .mar files, "
            "or make one with envelopes pack"
        )
    if os.name != "posix":
        raise click.ClickException("envelopes serve runs on Linux and macOS; on Windows, use WSL or torchserve --start")
    require_extra("serve", "envelopes serve", "aiohttp", "httptools", "uvloop", "grpc", "prometheus_client")
    # gRPC reads these as it is imported. Its fork handlers would otherwise run, and complain, as we start TorchServe.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    from envelopes._gateway.torchserve import Addresses
    from envelopes._launcher import supervisor
    from envelopes._launcher.errors import LaunchError

    if grpc_port is None:
        grpc_port = http_port and (http_port + 1) % 65536
    options = supervisor.Options(host, http_port, grpc_port, max_bytes, verbose)
    try:
        if model_store is not None:
            supervisor.serve_store(model_store, ts_config, options)
        elif attach is not None:
            supervisor.serve_attached(Addresses(*attach, key_file or Path("key_file.json")), options)
    except LaunchError as error:
        raise click.ClickException(str(error)) from None
