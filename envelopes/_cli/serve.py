"""`envelopes serve`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from envelopes._cli.extras import require_extra
from envelopes._cli.packing_options import FLAGS, packing_options
from envelopes._cli.serve_model import with_model
from envelopes._server.run.options import Options

_Command = TypeVar("_Command", bound=Callable[..., Any])

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_USUAL_PORTS = {"http": "80", "https": "443"}
_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(0, 10**7, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# Those of `torchserve --start`, each with any short form, and the key of the configuration that it sets.
_TORCHSERVES_FLAGS = {
    "models": ("load_models",),
    "workflow_store": ("workflow_store",),
    "disable_token_auth": ("--dt", "disable_token_authorization"),
    "enable_model_api": ("enable_model_api",),
    "plugins_path": ("--ppath", "plugins_path"),
    "cpp_log_config": ("cpp_log_config",),
    "log_config": ("log_config",),
    "no_config_snapshots": ("--ncs", ""),
    "start": ("",),
    "foreground": ("",),
    "stop": ("",),
}
_SWITCHES = ("disable_token_auth", "enable_model_api", "no_config_snapshots", "start", "foreground", "stop")
_NOT_WITH_ATTACH = {
    "drop_in",
    "watch",
    "management_port",
    "management_key_file",
    "state_file",
    "autoscale",
    "on_demand",
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _read_file_name(context: Any, parameter: Any, text: str | None) -> Path | None:
    """An empty name is what a shell makes of a variable that is not set. It must not mean "no keys"."""
    if text == "":
        raise click.ClickException(f"{parameter.opts[0]} was given an empty name; name a file")
    return None if text is None else Path(text)


def _read_origins(context: Any, parameter: Any, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(text if text == "*" else _as_browsers_send(text) for text in texts)


def _as_browsers_send(origin: str) -> str:
    match = _ORIGIN.fullmatch(origin.strip().lower())
    if match is None:
        raise click.ClickException(
            f"--cors-origin takes * or one origin with no path, such as https://app.example.com, not {origin!r}"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" if port in (None, _USUAL_PORTS.get(scheme)) else f"{scheme}://{host}:{port}"


def _file_option(flag: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(flag, callback=_read_file_name, metavar="FILE", help=help)


def _torchserves_flags(command: _Command) -> _Command:
    for name, (*others, _) in _TORCHSERVES_FLAGS.items():
        flags = "--" + name.replace("_", "-"), *others
        command = click.option(*flags, name, is_flag=name in _SWITCHES, default=None, hidden=True)(command)
    return command


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """TorchServe's --models takes any number of words."""
        if "--models" in args:
            first = args.index("--models") + 1
            end = next((at for at in range(first, len(args)) if args[at].startswith("-")), len(args))
            args = [*args[:first], ",".join(args[first:end]), *args[end:]]
        return super().parse_args(ctx, args)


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


@click.command(cls=_Serve)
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
@click.option("--drop-in", is_flag=True, help="Take the configuration and flags of torchserve --start.")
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
@_file_option("--state-file", "Where choices made at run time are kept.  [default: .envelopes-state.json in the store]")
@click.option("--no-state", is_flag=True, help="Neither read nor write that file.")
@click.option("--autoscale", is_flag=True, help="Let workers follow the queue, between minWorkers and maxWorkers.")
@click.option("--on-demand", is_flag=True, help="Load each model on its first request.")
@click.option(
    "--idle-seconds",
    type=_SECONDS,
    default=300,
    metavar="SECONDS",
    show_default=True,
    help="When a spare worker, or a model loaded on demand, goes.",
)
@_file_option("--api-key-file", "Callers must send one of these keys, one a line, as a bearer token.")
@_file_option("--management-key-file", "The same, for the management port.")
@_file_option("--tls-cert", "A PEM certificate and its chain, for TLS on every port.")
@_file_option("--tls-key", "That certificate's PEM key.")
@_file_option("--tls-client-ca", "Callers must show a certificate from one of these CAs.")
@click.option(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    callback=_read_origins,
    metavar="ORIGIN",
    help="Let pages from this origin call from a browser. Repeatable; * is any.",
)
@click.option("--access-log", metavar="FILE", help="Write a JSON line for each request; - is standard output.")
@_torchserves_flags
@packing_options
def serve(model: str | None, **flags: Any) -> None:
    """Serve a model, or a store's models, over HTTP and gRPC, until Ctrl-C.

    MODEL is an archive, or whatever `envelopes pack` takes, with that command's options.
    """
    packing = {name: flags.pop(name) for name in FLAGS}
    options = _options(click.get_current_context(), flags)
    if options.drop_in and (model or packing["handler"]):
        raise click.ClickException("--drop-in serves the models that load_models names; leave MODEL out")
    _check_platform()
    with with_model(options, model, packing) as options:
        _check(options)
        _run(options)


def options_of(words: Sequence[str]) -> Options:
    """For a program that hosts the server of a store. Raises `click.ClickException`."""
    context = serve.make_context("serve", list(words))
    flags = {name: value for name, value in context.params.items() if name not in ("model", *FLAGS)}
    options = _options(context, flags)
    _check(options)
    return options


def _options(context: click.Context, flags: dict[str, Any]) -> Options:
    theirs = {name: value for name in _TORCHSERVES_FLAGS if (value := flags.pop(name))}
    if theirs and not flags["drop_in"]:
        raise click.ClickException(f"--{min(theirs).replace('_', '-')} is a flag of torchserve; it needs --drop-in")
    if "stop" in theirs:
        raise click.ClickException("this server runs in the foreground; stop it with Ctrl-C or SIGTERM")
    given = frozenset(name for name in flags if context.get_parameter_source(name) != ParameterSource.DEFAULT)
    keys = {_TORCHSERVES_FLAGS[name][-1]: "true" if value is True else value for name, value in theirs.items()}
    flags["no_state"] |= "no_config_snapshots" in theirs
    if flags["grpc_port"] is None:
        flags["grpc_port"] = flags["http_port"] and (flags["http_port"] + 1) % 65536
    return Options(**flags, given=given, properties=tuple((key, value) for key, value in keys.items() if key))


def _check(options: Options) -> None:
    model_store, attach = options.model_store, options.attach
    if attach and (names := options.given & _NOT_WITH_ATTACH):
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
    if options.state_file and options.no_state:
        raise click.ClickException("--state-file cannot go with --no-state or --ncs; leave one out")
    if "idle_seconds" in options.given and not (options.autoscale or options.on_demand):
        raise click.ClickException("--idle-seconds goes with --autoscale or --on-demand; give one, or leave it out")
    if options.engine == "torchserve" and (options.autoscale or options.on_demand):
        raise click.ClickException("--autoscale and --on-demand need the native engine; leave --engine out")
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
    from envelopes._engine.errors import LaunchError
    from envelopes._server.run import supervisor

    try:
        supervisor.serve(options)
    except LaunchError as error:
        raise click.ClickException(str(error)) from None
