"""Which headers cross the gateway, in each direction."""

from __future__ import annotations

from collections.abc import Iterable

from envelopes._dialects.auto import DIALECT_HEADER

Headers = list[tuple[str, str]]

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
)
# The second group steers the worker, so only the route may set it.
_NOT_SENT_ON = _HOP_BY_HOP | {"host", "expect", "http2-settings"} | {DIALECT_HEADER, "describe", "explain", "url_path"}
# The frontend's anti-caching headers mean nothing on the answer to a POST.
_NOT_SENT_BACK = _HOP_BY_HOP | {"pragma", "cache-control", "expires"}


def for_torchserve(headers: Iterable[tuple[str, str]], also_without: str = "") -> Headers:
    return [pair for pair in headers if (name := pair[0].lower()) not in _NOT_SENT_ON and name != also_without]


def for_caller(headers: Iterable[tuple[str, str]], request_id: str | None) -> Headers:
    """The frontend overwrites `x-request-id` with its own, so the caller's is put back."""
    return [
        (name, request_id if request_id and name == "x-request-id" else value)
        for name, value in headers
        if name not in _NOT_SENT_BACK
    ]
