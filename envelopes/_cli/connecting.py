"""The options that `infer` and `inspect` share."""

from __future__ import annotations

import click


def _parsed_headers(context: click.Context, option: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    headers = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not (colon and name.strip() and line.isascii() and line.isprintable()):
            raise click.ClickException("write a header in ASCII, as in --header 'Authorization: Bearer KEY'")
        headers[name.strip()] = value.strip()
    return headers


header_option = click.option(
    "--header",
    "-H",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE'",
    callback=_parsed_headers,
    help="An HTTP header, such as a token. Repeatable.",
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the server.",
)
