"""One HTTP connection. httptools parses; its requests are answered one at a time, in the order in which they came."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import TYPE_CHECKING, Any

import httptools

from envelopes._engine.errors import Refusal
from envelopes._server.http.request import STALL_SECONDS, HttpRequest

if TYPE_CHECKING:
    from envelopes._server.http.server import HttpServer

IDLE_SECONDS = 75  # above the 60 after which most load balancers drop an idle connection themselves
MOST_HEAD_BYTES = 1 << 16

_PIECE_BYTES = 1 << 20
_JOINED_BELOW = 1 << 12


class HttpConnection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, server: HttpServer) -> None:
        self.server = server
        self.loop = server.loop
        self.transport: Any = None
        # A new connection gets less time than an idle one, which has shown that it is a client.
        self.deadline = self.loop.time() + STALL_SECONDS
        self._parser: Any = httptools.HttpRequestParser(self)  # None once what comes is thrown away
        self._target = b""
        self._headers: dict[str, str] = {}
        self._sent_headers: dict[str, str] = {}
        self._head_bytes = 0  # or those of a chunked body's framing
        self._most_in_any_head = 0  # of those that end in the bytes being parsed
        self._incoming: HttpRequest | None = None  # the request whose body is being read
        self._requests: deque[HttpRequest] = deque()
        self._task: asyncio.Task[None] | None = None
        self._is_paused = False
        self._writable: asyncio.Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self.transport.get_write_buffer_size())

    def write(self, data: bytes | memoryview) -> None:
        if self.transport.is_closing():
            raise ConnectionResetError
        self.transport.write(data)

    async def write_patiently(self, before: bytes, data: bytes, after: bytes) -> None:
        """Returns when little is left to send. Raises `ConnectionError` if the caller stops reading."""
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            if self.transport.is_closing():
                raise ConnectionResetError
            pieces = (
                before * (start == 0),
                view[start : start + _PIECE_BYTES],
                after * (start + _PIECE_BYTES >= len(view)),
            )
            self.transport.writelines([piece for piece in pieces if piece])
            await self._until_writable()

    def regulate_reading(self) -> None:
        """Reads on only while that can be of use, so that a caller can make us hold little."""
        incoming = self._incoming
        is_too_much = len(self._requests) > 1 or (incoming is not None and incoming.size > incoming.allowance)
        if is_too_much != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_too_much
            (self.transport.pause_reading if is_too_much else self.transport.resume_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self.server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self._parser = self._incoming = None  # they refer back to us
        self._requests.clear()
        if self._task is not None:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        while self._parser is not None:
            self._head_bytes = self._most_in_any_head = self._head_bytes + len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, Refusal):
                    raise
                self._refuse(error.__context__)
            except httptools.HttpParserError as error:
                self._refuse(Refusal(400, f"the request is not valid HTTP: {error}"))
        if self._head_bytes > MOST_HEAD_BYTES and self._parser is not None:
            self._refuse(_head_too_large())
        elif self._head_bytes and not self._requests:
            self.deadline = min(self.deadline, self.loop.time() + STALL_SECONDS)
        if self._incoming is not None or len(self._requests) > 1:
            self.regulate_reading()

    def pause_writing(self) -> None:
        self._writable = self.loop.create_future()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set_result(None)
            self._writable = None

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # or it is a trailer
            spelt = name.decode("latin-1")
            self._headers[spelt.lower()] = self._sent_headers[spelt] = value.decode("latin-1").rstrip(" \t")

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if parser.should_upgrade():
            if parser.get_method() == b"CONNECT":
                raise Refusal(405, "this server is no proxy")
            return
        if self._most_in_any_head > MOST_HEAD_BYTES and len(self._head()) > MOST_HEAD_BYTES:
            raise _head_too_large()
        if "transfer-encoding" in headers and headers["transfer-encoding"].lower() != "chunked":
            raise Refusal(501, "the only Transfer-Encoding that is taken is chunked")
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        request = HttpRequest(self, method, target, headers, self._sent_headers, parser.should_keep_alive())
        if not request.keeps_alive or "connection" in headers:
            request.is_http_1_0 = parser.get_http_version() == "1.0"
        self._target, self._headers, self._sent_headers, self._head_bytes = b"", {}, {}, 0
        self._incoming = request
        self._enqueue(request)

    def on_body(self, part: bytes) -> None:
        request, self._head_bytes = self._incoming, 0
        assert request is not None
        parts = request.parts
        if parts and len(parts[-1]) < _JOINED_BELOW and len(part) < _JOINED_BELOW:
            parts[-1] += part  # a list of tiny chunks would take many times their size
        else:
            parts.append(part)
        request.size += len(part)
        if request.size > request.allowance:
            request.wake()

    def on_message_complete(self) -> None:
        request, self._incoming, self._head_bytes = self._incoming, None, 0
        if request is not None:
            request.is_whole = True
            if request.news is not None:
                request.wake()

    def _enqueue(self, request: HttpRequest) -> None:
        self._requests.append(request)
        if self._task is None:
            self.deadline = math.inf
            self._task = self.loop.create_task(self._answer_all())

    async def _answer_all(self) -> None:
        requests = self._requests
        while requests:
            request = requests[0]
            try:
                await self.server.handle(request)
                if self._writable is not None:
                    await self._until_writable()
            except BaseException as error:
                self.transport.abort()
                if isinstance(error, ConnectionError):
                    return
                raise
            finally:
                request.release()
            if not request.keeps_alive:
                return self._close(may_send_more=not request.is_whole or len(requests) > 1)
            requests.popleft()
            if self._is_paused:
                self.regulate_reading()
        self._task, self.deadline = None, self.loop.time() + IDLE_SECONDS

    def _close(self, may_send_more: bool) -> None:
        """Closing with unread bytes would reset the connection, and the caller would lose the response."""
        self._parser = self._incoming = self._task = None
        self._requests.clear()
        self.deadline = self.loop.time() + STALL_SECONDS
        self.regulate_reading()
        if not may_send_more:
            self.transport.close()
        elif self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    async def _until_writable(self) -> None:
        while self._writable is not None:
            unsent = self.transport.get_write_buffer_size()
            await asyncio.wait([self._writable], timeout=STALL_SECONDS)
            if self._writable is not None and self.transport.get_write_buffer_size() >= unsent:
                raise ConnectionResetError("the caller stopped reading")

    def _refuse(self, fault: Refusal) -> None:
        """Nothing after a fault can be trusted to be a request."""
        request, self._parser, self._incoming = self._incoming, None, None
        if request is None:
            request = HttpRequest(self, "", "", {}, {}, False)
            self._enqueue(request)
        request.fault = fault
        request.wake()

    def _without_upgrade(self) -> bytes:
        """httptools stops at an offer to change protocols, which Java's client makes. So it is read again without."""
        self._sent_headers = {name: text for name, text in self._sent_headers.items() if name.lower() != "upgrade"}
        head = self._head()
        self._target, self._headers, self._sent_headers = b"", {}, {}
        self._parser = httptools.HttpRequestParser(self)
        return head

    def _head(self) -> bytes:
        start = b"%b %b HTTP/%b\r\n" % (
            self._parser.get_method(),
            self._target,
            self._parser.get_http_version().encode(),
        )
        lines = "".join(f"{name}: {text}\r\n" for name, text in self._sent_headers.items())
        return start + lines.encode("latin-1") + b"\r\n"


def _head_too_large() -> Refusal:
    return Refusal(431, f"the request's address and headers are past the limit of {MOST_HEAD_BYTES:,} bytes")
