"""An HTTP request as routes see it, whichever server has brought it."""

from __future__ import annotations

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from envelopes._engine.errors import Refusal
from envelopes._protocols.call import Parts
from envelopes._server.budget import Hold
from envelopes._server.observe.record import RequestLine
from envelopes._tensors.messages import Body, Reply

PIECE_BYTES = 1 << 20  # the most that is handed over for sending at once
WITHOUT_BODY = (204, 304)

_JOINED_BELOW = 1 << 12
# The server's own to write.
_NOT_PASSED_ON = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
    | {"date", "x-request-id"}
)
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_PATH = re.compile(r"(?:https?://[^/?#]*)?([^?#]*)", re.IGNORECASE)


class HttpRequest(ABC):
    """Header names are in lower case in `headers`, and spelt as they were sent in `sent_headers`.

    The methods that write raise `ConnectionError` if the caller has gone.
    """

    method: str
    target: str
    headers: dict[str, str]
    sent_headers: dict[str, str]
    parts: list[Body]  # of the body so far
    size = 0
    is_whole = False
    fault: Refusal | None = None  # it is not valid HTTP
    hold: Hold | None = None  # only a large body or reply needs one
    work: asyncio.Future[Any] | None = None  # the server cancels it if the caller leaves

    @property
    @abstractmethod
    def client(self) -> str | None:
        """The address that the connection came from."""

    @abstractmethod
    def expect_body(self, model: str) -> Hold:
        """Lets it come, at the cost of that model's share, before a task has got round to awaiting it."""

    @abstractmethod
    async def body(self, model: str = "") -> Parts:
        """Read whole before an engine hears of it, so that a slow caller holds nothing there."""

    @abstractmethod
    def respond(self, reply: Reply, request_id: str) -> None:
        """For a small reply, which the socket's buffer takes at once."""

    @abstractmethod
    def begin(self, status: int, headers: Mapping[str, str], request_id: str, size: int | None) -> None:
        """Starts a large reply or, with no `size`, a stream."""

    @abstractmethod
    async def write(self, data: Body | memoryview) -> None:
        """Returns when little is left to send."""

    @abstractmethod
    def end(self, is_whole: bool) -> None:
        """Called once for each request. A response that is not whole must break off so that every client can tell."""

    def add_to_body(self, part: bytes) -> None:
        parts = self.parts
        if parts and len(parts[-1]) < _JOINED_BELOW and len(part) < _JOINED_BELOW:
            parts[-1] += part  # a list of tiny chunks would take many times their size
        else:
            parts.append(part)
        self.size += len(part)

    def request_line(self) -> RequestLine:
        return "http", self.method, path_of(self.target), self.client


def path_of(target: str) -> str:
    match = _PATH.match(target)
    assert match is not None
    return match[1]


def query_of(request: HttpRequest) -> list[tuple[str, str]]:
    return parse_qsl(request.target.partition("?")[2], keep_blank_values=True)


def header_of(header: tuple[str, str]) -> tuple[bytes, bytes] | None:
    """A response's header, whose name is in lower case. Whatever a handler has put in it, it stays one header."""
    name, value = header
    if name in _NOT_PASSED_ON or not _NAME.fullmatch(name):
        return None
    return name.encode(), _CONTROL_CHARACTERS.sub(" ", value).strip(" \t").encode("latin-1", "replace")


def too_slow(size: int) -> Refusal:
    return Refusal(408, f"the body came too slowly, and was given up after {size:,} bytes")
