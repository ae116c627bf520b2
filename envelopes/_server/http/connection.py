"""One HTTP/1 connection. httptools parses; its requests are answered one at a time, in the order in which they came."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import math
import socket
import struct
import termios
from collections import deque
from collections.abc import Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Callable

import httptools
import numpy as np

from envelopes._engine.errors import Refusal, too_large
from envelopes._protocols.call import Parts
from envelopes._server.budget import LEAST_BYTES_A_SECOND, READERS_PATIENCE, SMALL_BYTES, Budget, Hold
from envelopes._server.http.request import PIECE_BYTES, WITHOUT_BODY, HttpRequest, header_of, too_slow
from envelopes._tensors.messages import JSON_HEADERS, Body, Reply

_MOST_HEAD_BYTES = 1 << 16

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_JSON_OK = _STATUS_LINES[200] + b"content-type: application/json\r\n"


class Connections:
    """Those of one port, and their limits. `handle` must see that each request is ended, though not before it returns.

    One sweep costs less than a timer for each request. And time is counted in sweeps, so when the whole server has been
    paused, that is nobody's stall.
    """

    def __init__(
        self, handle: Callable[[HttpRequest], None], max_bytes: int, budget: Budget, keep_alive_seconds: float
    ) -> None:
        self.handle = handle
        self.max_bytes = max_bytes
        self.budget = budget
        self.stall_seconds = budget.stall_seconds
        self.keep_alive_seconds = keep_alive_seconds
        self.open: set[Connection] = set()
        self.is_draining = False
        self.now = 0.0
        self.scratch = memoryview(bytearray(_MOST_HEAD_BYTES))  # each read is parsed before the next
        self._sweep()

    def close(self) -> None:
        self._sweeping.cancel()
        for connection in list(self.open):
            connection.transport.abort()

    def _sweep(self) -> None:
        step = min(self.stall_seconds / 10, 1)
        self._sweeping: asyncio.TimerHandle = asyncio.get_running_loop().call_later(step, self._sweep)
        self.now = now = self.now + step
        self.date_line = f"date: {formatdate(usegmt=True)}\r\n".encode()
        for connection in [one for one in self.open if one.deadline < now or one.writable is not None]:
            connection.check()


class Connection(asyncio.BufferedProtocol):
    """The `on_` methods are httptools' callbacks. The parser would only copy a large body, so it gets none."""

    def __init__(self, port: Connections) -> None:
        self.port = port
        self.transport: Any = None
        # A new connection gets less time than an idle one, which has shown that it is a client.
        self.deadline = port.now + port.stall_seconds
        self.writable: asyncio.Future[None] | None = None  # while too much waits to be sent
        self._parser: Any = httptools.HttpRequestParser(self)  # None once what comes is thrown away
        self._target = b""
        self._headers: dict[str, str] = {}
        self._sent_headers: dict[str, str] = {}
        self._head_bytes = 0  # or those of a chunked body's framing
        self._is_head_split = False  # over several reads; else it is within its limit
        self._incoming: _Request | None = None  # whose body is being read
        self._answering: _Request | None = None
        self._queue: deque[_Request] = deque()
        self._is_paused = False
        self._last_unsent = (0, 0)
        self._read_at = 0.0

    @property
    def is_busy(self) -> bool:
        """A TLS transport does not count what it has encrypted. That waits only while the socket is not empty."""
        buffered, in_socket = unsent_bytes(self.transport)
        is_tls = self.transport.get_extra_info("ssl_object") is not None
        return bool(self._answering or self._queue or buffered or (is_tls and in_socket))

    def check(self) -> None:
        """Drops a caller who has stalled, but never one who is still reading."""
        now, unsent = self.port.now, unsent_bytes(self.transport)
        if unsent != self._last_unsent:
            self._last_unsent, self._read_at = unsent, now
        if self.writable is not None or any(unsent):
            if now - self._read_at > READERS_PATIENCE * self.port.stall_seconds:
                self.transport.abort()
        elif (request := self._incoming) is not None and request.news is not None:
            self._refuse(too_slow(request.size))
        else:
            self.transport.abort()

    def regulate_reading(self) -> None:
        """Reads on only while that can be of use, so that a caller can make us hold little."""
        incoming = self._incoming
        is_too_much = bool(self._queue) or (incoming is not None and incoming.size > incoming.allowance)
        if is_too_much != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_too_much
            (self.transport.pause_reading if is_too_much else self.transport.resume_reading)()

    def reset_on_close(self, resets: bool) -> None:
        with contextlib.suppress(OSError, AttributeError):  # it is closed already
            linger = struct.pack("ii", resets, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def end(self, request: _Request) -> None:
        self._answering = None
        if not request.keeps_alive:
            self._close(request)
        elif self._queue:
            self._answer_next()
        else:
            self.deadline = self.port.now + self.port.keep_alive_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self.port.open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.port.open.discard(self)
        self._parser = self._incoming = None  # they refer back to us
        self._queue.clear()
        if self._answering is not None and self._answering.work is not None:
            self._answering.work.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        receiving = self._incoming
        return (receiving is not None and receiving.space()) or self.port.scratch

    def buffer_updated(self, nbytes: int) -> None:
        receiving = self._incoming
        data: bytes | memoryview = b""
        if receiving is None or not receiving.fill(nbytes):
            data = self.port.scratch[:nbytes]
        elif receiving.size == receiving.announced:
            self.on_message_complete()
            self._parser, self._head_bytes = httptools.HttpRequestParser(self), 0
        while data and self._parser is not None:
            self._head_bytes, self._is_head_split = self._head_bytes + len(data), bool(self._target)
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
        if self._head_bytes and self._parser is not None:
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse(_head_too_large())
            elif self._answering is None:
                self.deadline = min(self.deadline, self.port.now + self.port.stall_seconds)
        if receiving is not None and (receiving.announced or receiving.news is not None):
            receiving.note_progress()
        self._answer_next()

    def pause_writing(self) -> None:
        self.writable, self._read_at = asyncio.Future(), self.port.now

    def resume_writing(self) -> None:
        writable, self.writable = self.writable, None
        if writable is not None and not writable.done():
            writable.set_result(None)
        self._answer_next()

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
        if self._is_head_split and len(self._head()) > _MOST_HEAD_BYTES:
            raise _head_too_large()
        if "transfer-encoding" in headers and headers["transfer-encoding"].lower() != "chunked":
            raise Refusal(501, "the only Transfer-Encoding that is taken is chunked")
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        request = self._incoming = _Request(self, method, target, headers, self._sent_headers)
        request.keeps_alive = parser.should_keep_alive()
        if not request.keeps_alive or "connection" in headers:
            request.is_http_1_0 = parser.get_http_version() == "1.0"
        self._target, self._headers, self._sent_headers, self._head_bytes = b"", {}, {}, 0
        self._queue.append(request)

    def on_body(self, part: bytes) -> None:
        request, self._head_bytes = self._incoming, 0
        assert request is not None
        request.add_to_body(part)

    def on_message_complete(self) -> None:
        request, self._incoming, self._head_bytes = self._incoming, None, 0
        if request is not None:
            request.is_whole = True

    def _answer_next(self) -> None:
        if self._queue and self._answering is None and self.writable is None:
            request = self._answering = self._queue.popleft()
            self.deadline = math.inf
            self.port.handle(request)
        if self._queue or self._is_paused or self._incoming is not None:
            self.regulate_reading()

    def _close(self, last: _Request) -> None:
        """Closing with unread bytes would reset the connection, and the caller would lose the response."""
        may_send_more = not last.is_whole or bool(self._queue)
        self._parser = self._incoming = None
        self._queue.clear()
        self.deadline = self.port.now + self.port.stall_seconds
        self.regulate_reading()
        if last.needs_reset:  # which the next sweep does, once the caller has all that was written
            self.deadline = -math.inf
        elif not may_send_more:
            self.transport.close()
        elif self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def _refuse(self, fault: Refusal) -> None:
        """Nothing after a fault can be trusted to be a request."""
        request, self._parser, self._incoming = self._incoming, None, None
        if request is None:
            request = _Request(self, "", "", {}, {})
            self._queue.append(request)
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
        parser = self._parser
        start = b"%b %b HTTP/%b\r\n" % (parser.get_method(), self._target, parser.get_http_version().encode())
        lines = "".join(f"{name}: {text}\r\n" for name, text in self._sent_headers.items())
        return start + lines.encode("latin-1") + b"\r\n"


class _Request(HttpRequest):
    keeps_alive = False
    is_http_1_0 = False
    needs_reset = False  # its response ends with the connection, and has not ended well
    announced = 0  # the body's length, once a route has asked for the body
    allowance = SMALL_BYTES  # past this size, reading pauses
    news: asyncio.Future[None] | None = None  # while the route waits for the caller
    _piece: memoryview | None = None  # the last of the parts, with the space after it
    _heard_size = 0
    _is_chunked = False
    _has_body = True

    def __init__(
        self, connection: Connection, method: str, target: str, headers: dict[str, str], sent_headers: dict[str, str]
    ) -> None:
        self._connection = connection
        self.method = method
        self.target = target
        self.headers = headers
        self.sent_headers = sent_headers
        self.parts = []

    @property
    def client(self) -> str | None:
        peer = self._connection.transport.get_extra_info("peername")
        return peer[0] if peer else None

    def expect_body(self, model: str) -> Hold:
        self.hold = self.hold or Hold(self._connection.port.budget, model)
        self.announced = int(self.headers.get("content-length") or 0)
        return self.hold

    def space(self) -> memoryview | None:
        """For the next bytes of a body that has proved to be large. Its pages take no memory until they are written."""
        if self._piece is None or len(self.parts[-1]) == len(self._piece):
            if not SMALL_BYTES // 2 < self.size < self.announced:
                return None
            self._piece = np.empty(min(self.announced - self.size, PIECE_BYTES), np.uint8).data
            self.parts.append(b"")
        return self._piece[len(self.parts[-1]) :]

    def fill(self, count: int) -> bool:
        """Whether that many bytes were read into its `space`."""
        if self._piece is not None:
            self.parts[-1] = self._piece[: len(self.parts[-1]) + count]  # type: ignore[call-overload]
            self.size += count
        return self._piece is not None

    async def body(self, model: str = "") -> Parts:
        connection, port, hold = self._connection, self._connection.port, self.expect_body(model)
        is_asking = self.headers.get("expect", "").lower() == "100-continue" and not self.is_http_1_0
        while self.fault is None:
            if max(self.announced, self.size) > port.max_bytes:
                raise too_large(port.max_bytes)
            if not self._has_room():
                await hold.wait(self.size, self._most_bytes())
                self.allowance = hold.size
            elif self.is_whole:
                self._piece = None
                return self.parts
            else:
                if is_asking:
                    self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
                is_asking, self.news = False, asyncio.Future()
                connection.deadline = port.now + port.stall_seconds
                connection.regulate_reading()
                await self.news
        raise self.fault

    def note_progress(self) -> None:
        """Wakes `body` only when it has something to do."""
        port = self._connection.port
        least = LEAST_BYTES_A_SECOND * port.stall_seconds if port.budget.waiters and self.size > SMALL_BYTES else 0
        if self.is_whole or self.size > port.max_bytes or not self._has_room():
            self.wake()
        elif self.news is not None and self.size > self._heard_size + least:
            self._heard_size, self._connection.deadline = self.size, port.now + port.stall_seconds

    def wake(self) -> None:
        news, self.news = self.news, None
        if news is not None and not news.done():
            self._connection.deadline = math.inf
            news.set_result(None)

    def respond(self, reply: Reply, request_id: str) -> None:
        body, headers, status = reply
        head = self._head(status, headers, request_id, b"content-length: %d\r\n" % len(body))
        self._send(head + body if self._has_body else head)

    def begin(self, status: int, headers: Mapping[str, str], request_id: str, size: int | None) -> None:
        framing = b""
        if size is not None:
            framing = b"content-length: %d\r\n" % size
        elif self.is_http_1_0:
            # With no chunks, a close says "that was all". So until it is, any close must be a reset, even our death.
            self.keeps_alive, self.needs_reset = False, True
            self._connection.reset_on_close(True)
        else:
            self._is_chunked, framing = True, b"transfer-encoding: chunked\r\n"
        self._send(self._head(status, headers, request_id, framing))

    async def write(self, data: Body | memoryview) -> None:
        if not (data and self._has_body):  # an empty chunk would end the stream
            return
        connection, view = self._connection, memoryview(data)
        for start in range(0, len(view), PIECE_BYTES):
            pieces: list[Any] = [view[start : start + PIECE_BYTES]]
            if self._is_chunked and start == 0:
                pieces.insert(0, b"%x\r\n" % len(view))
            if self._is_chunked and start + PIECE_BYTES >= len(view):
                pieces.append(b"\r\n")
            if connection.transport.is_closing():
                raise ConnectionResetError
            connection.transport.writelines(pieces)
            while connection.writable is not None:
                await connection.writable

    def end(self, is_whole: bool) -> None:
        self.parts, self.work, self.news, self._piece = [], None, None, None
        if self.hold is not None:
            self.hold.release()
        if not is_whole:
            self.keeps_alive = False
        elif self.needs_reset:
            self.needs_reset = False
            self._connection.reset_on_close(False)
        elif self._is_chunked and self._has_body:
            with contextlib.suppress(ConnectionError):
                self._send(b"0\r\n\r\n")
        self._connection.end(self)

    def _most_bytes(self) -> int:
        return self.size if self.is_whole else self.announced or self._connection.port.max_bytes

    def _has_room(self) -> bool:
        assert self.hold is not None
        if self.size > self.allowance and self.hold.take(self.size, self._most_bytes()):
            self.allowance = self.size
        return self.size <= self.allowance

    def _send(self, data: bytes) -> None:
        transport = self._connection.transport
        if transport.is_closing():
            raise ConnectionResetError
        transport.write(data)

    def _head(self, status: int, headers: Mapping[str, str], request_id: str, framing: bytes) -> bytes:
        port = self._connection.port
        if headers is JSON_HEADERS and status == 200:
            start = _JSON_OK
        else:
            start = _STATUS_LINES.get(status) or b"HTTP/1.1 %d Unknown\r\n" % status
            start += b"".join(map(_line, headers.items()))
            if status in WITHOUT_BODY:
                self._has_body, framing = False, b""
        if self.method == "HEAD":
            self._has_body = False
        if not (self.keeps_alive and self.is_whole) or port.is_draining:
            self.keeps_alive = False
            framing += b"connection: close\r\n"
        elif self.is_http_1_0:
            framing += b"connection: keep-alive\r\n"
        return b"%b%bx-request-id: %b\r\n%b\r\n" % (start, port.date_line, request_id.encode("latin-1"), framing)


def unsent_bytes(transport: Any) -> tuple[int, int]:
    """Those in our buffer, and in the socket's. Only the latter move while a reader is slow."""
    in_socket = bytearray(4)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or this is not Linux
        fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, in_socket)
    return transport.get_write_buffer_size(), struct.unpack("i", in_socket)[0]


@lru_cache(maxsize=256)
def _line(header: tuple[str, str]) -> bytes:
    line = header_of(header)
    return b"%b: %b\r\n" % line if line else b""


def _head_too_large() -> Refusal:
    return Refusal(431, f"the request's address and headers are past the limit of {_MOST_HEAD_BYTES:,} bytes")
