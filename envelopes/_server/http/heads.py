"""The status line and the headers of a response."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus

from envelopes._tensors.messages import JSON_HEADERS

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_JSON_OK = _STATUS_LINES[200] + b"content-type: application/json\r\n"
# The server's own to write.
_NOT_PASSED_ON = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
    | {"x-request-id"}
)
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def start_of_head(status: int, headers: Mapping[str, str]) -> bytes:
    """Header names are in lower case. Whatever a handler has put in one, it stays one header."""
    if headers is JSON_HEADERS and status == 200:
        return _JSON_OK
    return (_STATUS_LINES.get(status) or b"HTTP/1.1 %d Unknown\r\n" % status) + b"".join(map(_line, headers.items()))


@lru_cache(maxsize=256)
def _line(header: tuple[str, str]) -> bytes:
    name, value = header
    if name in _NOT_PASSED_ON or not _NAME.fullmatch(name):
        return b""
    return f"{name}: {_CONTROL_CHARACTERS.sub(' ', value)}\r\n".encode("latin-1", "replace")
