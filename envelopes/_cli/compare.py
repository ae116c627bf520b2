"""`envelopes compare`."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from envelopes._cli.connecting import Connection, connection_options, headers_option
from envelopes._cli.printing import echo, one_line_for

if TYPE_CHECKING:
    from envelopes._client.transport import Transport


@click.command()
@click.argument("url_a")
@click.argument("url_b")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tolerance", type=click.FloatRange(0), default=1e-5, show_default=True, help="For floats; absolute.")
@headers_option("--header-a", help="An HTTP header for URL_A alone. Repeatable.")
@headers_option("--header-b", help="An HTTP header for URL_B alone. Repeatable.")
@connection_options
def compare(
    url_a: str,
    url_b: str,
    files: tuple[Path, ...],
    tolerance: float,
    header_a: dict[str, str],
    header_b: dict[str, str],
    connection: Connection,
) -> None:
    """Post each file to two addresses, and show where the answers differ.

    The addresses are whole routes, on any server. The exit status is 0 if the answers agree, 1 if any differ, and 2 if
    they could not be compared.

    \b
      envelopes compare old:8080/v2/models/m/infer new:8080/v2/models/m/infer requests/*.json
    """
    from envelopes._client.comparison import Server, Verdict, compare_file
    from envelopes._client.errors import ClientError

    verdicts: Counter[Verdict] = Counter()
    with one_line_for(ClientError, ValueError, exit_code=2):
        if not math.isfinite(tolerance):
            raise ValueError("--tolerance must be a finite number")
        a, b = (Server(*one) for one in _transports([(url_a, header_a), (url_b, header_b)], connection))
        for file in files:
            verdict, details = compare_file(file, a, b, tolerance)
            verdicts[verdict] += 1
            echo(f"{file}: {verdict.value}", *(f"  {line}" for line in details))
        if len(files) > 1:
            echo(", ".join(f"{count:,} {verdict.value}" for verdict, count in verdicts.items()))
        if not (verdicts[Verdict.SAME] or verdicts[Verdict.DIFFERENT]):
            raise ValueError("no file got an answer that could be compared")
    sys.exit(1 if verdicts[Verdict.DIFFERENT] else 2 if verdicts[Verdict.FAILED] else 0)


def _transports(
    sides: list[tuple[str, dict[str, str]]], connection: Connection
) -> Iterator[tuple[Transport, dict[str, str]]]:
    """In a migration only one side may have TLS, and then the TLS options are for that one."""
    from envelopes._client.transport import Tls, Transport, checked_tls, parse_address

    tls = checked_tls(connection.verify, connection.cert)
    addresses = [parse_address(url, tls.default_scheme, may_have_query=True) for url, _ in sides]
    is_mixed = len({address.scheme for address in addresses}) > 1
    for address, (url, own_headers) in zip(addresses, sides):
        if not address.path.strip("/"):
            raise ValueError("give each address with its route, as in localhost:8080/v2/models/MODEL/infer")
        headers = connection.headers | own_headers
        key = None if "authorization" in own_headers else connection.key_for(url)
        own_tls = Tls() if is_mixed and address.scheme == "http" else tls
        yield Transport(address, connection.timeout, headers, key, own_tls), headers
