"""The flags of `envelopes serve` for keys, TLS, browsers and the access log."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_USUAL_PORTS = {"http": "80", "https": "443"}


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


def production_options(command: _Command) -> _Command:
    options: list[Callable[[_Command], _Command]] = [
        _file_option("--api-key-file", "Callers must send one of these keys, one a line, as a bearer token."),
        _file_option("--management-key-file", "The same, for the management port."),
        _file_option("--tls-cert", "A PEM certificate and its chain, for TLS on every port."),
        _file_option("--tls-key", "That certificate's PEM key."),
        _file_option("--tls-client-ca", "Callers must show a certificate from one of these CAs."),
        click.option(
            "--cors-origin",
            "cors_origins",
            multiple=True,
            callback=_read_origins,
            metavar="ORIGIN",
            help="Let pages from this origin call from a browser. Repeatable; * is any.",
        ),
        click.option("--access-log", metavar="FILE", help="Write a JSON line for each request; - is standard output."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
