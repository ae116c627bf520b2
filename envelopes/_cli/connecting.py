"""The options of every command that calls a server."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import click

if TYPE_CHECKING:
    from envelopes._client.client import Client

_KEY_VARIABLE = "ENVELOPES_API_KEY"


class Connection(NamedTuple):
    headers: dict[str, str]
    timeout: float
    api_key: str | None
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None

    @property
    def verify(self) -> bool | str:
        return True if self.tls_ca is None else self.tls_ca

    @property
    def cert(self) -> str | tuple[str, str] | None:
        if self.tls_key is None:
            return self.tls_cert
        if self.tls_cert is None:
            raise ValueError("--tls-key needs --tls-cert")
        return self.tls_cert, self.tls_key

    def key_for(self, url: str) -> str | None:
        """The variable gives way to any credentials on the command line."""
        has_other = "authorization" in self.headers or "@" in url
        return self.api_key if self.api_key is not None or has_other else os.environ.get(_KEY_VARIABLE) or None

    def client(self, url: str) -> Client:
        from envelopes._client.client import Client

        key = self.key_for(url)
        return Client(url, timeout=self.timeout, headers=self.headers, api_key=key, verify=self.verify, cert=self.cert)


def _parsed_headers(context: click.Context, option: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    headers = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not (colon and name.strip() and line.isascii() and line.isprintable()):
            raise click.ClickException("write a header in ASCII, as in --header 'Authorization: Bearer KEY'")
        headers[name.strip().lower()] = value.strip()
    return headers


def headers_option(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, metavar="'NAME: VALUE'", callback=_parsed_headers, help=help)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them on together as `connection`."""

    @headers_option("--header", "-H", "headers", help="An HTTP header. Repeatable.")
    @click.option(
        "--timeout",
        type=click.FloatRange(0, 86_400, min_open=True),
        default=60,
        show_default=True,
        metavar="SECONDS",
        help="How long to wait for the server.",
    )
    @click.option("--api-key", metavar="KEY", help=f"Sent as a bearer token.  [default: ${_KEY_VARIABLE}]")
    @click.option("--tls-ca", metavar="FILE", help="The CA that signed the server's certificate.")
    @click.option("--tls-cert", metavar="FILE", help="Your certificate, for mutual TLS.")
    @click.option("--tls-key", metavar="FILE", help="Its private key, if that is in a file of its own.")
    @functools.wraps(command)
    def with_connection(**arguments: Any) -> None:
        connection = Connection(*map(arguments.pop, Connection._fields))
        command(connection=connection, **arguments)

    result: Callable[..., None] = with_connection
    return result
