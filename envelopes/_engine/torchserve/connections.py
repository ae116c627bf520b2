"""Kept-alive HTTP connections to one of TorchServe's ports.

httptools does the parsing. A general client in its place would cost as much as the rest of the gateway together.
"""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any, Callable, NamedTuple
from urllib.parse import urlsplit

import httptools

from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._protocols.call import Parts

Headers = list[tuple[str, str]]

_CONNECT_SECONDS = 10
_MOST_IDLE = 512
_MOST_CHUNKS_HELD = 64


class Unreachable(Refusal):
    def __init__(self) -> None:
        super().__init__(503, "TorchServe is not answering", UNAVAILABLE)


class Chunks:
    """The body of a streamed response. It holds its connection until it is closed."""

    def __init__(self, connection: _Connection, patience: float, release: Callable[[_Connection], None]) -> None:
        self._connection: _Connection | None = connection
        self._patience = patience
        self._release = release

    async def read(self) -> bytes | None:
        chunk = await self._connection.next_chunk(self._patience) if self._connection else None
        if chunk is None:
            self.close()
        return chunk

    def close(self) -> None:
        if self._connection is not None:
            self._release(self._connection)
            self._connection = None


class Response(NamedTuple):
    """Header names are in lower case. A streamed response has `chunks` in place of a body."""

    status: int
    headers: dict[str, str]
    body: bytes
    chunks: Chunks | None = None


class Connections:
    """Each carries one request at a time, and is used again only after a whole, successful answer."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._is_secure = parts.scheme == "https"
        self._address = parts.hostname or "", parts.port or (443 if self._is_secure else 80)
        self._host = parts.netloc
        self._idle: list[_Connection] = []

    async def request(self, method: str, target: str, headers: Headers, body: Parts, patience: float) -> Response:
        """`patience` is how many seconds TorchServe may stay silent. Nothing is ever sent twice."""
        lines = [f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\nContent-Length: {sum(map(len, body))}"]
        lines += map(": ".join, headers)
        head = "\r\n".join(lines).encode("latin-1", "replace") + b"\r\n\r\n"
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            await connection.send(head, body, patience)
        except BaseException:
            connection.close()  # or its answer would reach the next caller
            raise
        if connection.is_streamed:
            return Response(connection.status, connection.headers, b"", Chunks(connection, patience, self._release))
        response = Response(connection.status, connection.headers, connection.take_body())
        self._release(connection)
        return response

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> _Connection:
        connecting = asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._idle), *self._address, ssl=self._is_secure or None
        )
        try:
            return (await asyncio.wait_for(connecting, _CONNECT_SECONDS))[1]
        except (OSError, asyncio.TimeoutError) as error:
            raise Unreachable from error

    def _release(self, connection: _Connection) -> None:
        if connection.is_reusable() and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()


class _Connection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, idle: list[_Connection]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.is_streamed = False
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._parser: Any = httptools.HttpResponseParser(self)
        self._transport: Any = None
        self._parts: list[bytes] = []
        self._chunks: deque[bytes] = deque()
        self._is_whole = self._stays_open = False
        self._failure: Refusal | None = None
        self._news: asyncio.Future[None] | None = None

    async def send(self, head: bytes, body: Parts, patience: float) -> None:
        """Returns with the whole answer, or with the headers of a streamed one."""
        self.headers, self.is_streamed, self._is_whole = {}, False, False
        if self._transport.is_closing():
            raise Unreachable
        self._transport.writelines((head, *body))
        while not (self._is_whole or self.is_streamed):
            await self._wait(patience)

    def take_body(self) -> bytes:
        body = b"".join(self._parts)
        self._parts.clear()
        return body

    async def next_chunk(self, patience: float) -> bytes | None:
        while not self._chunks:
            if not self._transport.is_closing():
                self._transport.resume_reading()
            if self._is_whole:
                return None
            await self._wait(patience)
        return self._chunks.popleft()

    def is_reusable(self) -> bool:
        return self._is_whole and self._stays_open and not self._chunks and not self._transport.is_closing()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(Refusal(502, "TorchServe's answer is not valid HTTP"))

    def eof_received(self) -> None:
        self._fail(Unreachable())

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(Unreachable())
        self._parser = None  # it refers back to us

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("an answer that nobody asked for")  # which `feed_data` raises as its own error

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._stays_open = self.status < 400 and self._parser.should_keep_alive()  # TorchServe hangs up after errors
        if "transfer-encoding" in self.headers:
            self.is_streamed = True
            self._wake()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_chunk_complete(self) -> None:
        if self._parts:
            self._chunks.append(self.take_body())
            if len(self._chunks) >= _MOST_CHUNKS_HELD:
                self._transport.pause_reading()
            self._wake()

    def on_message_complete(self) -> None:
        self._is_whole = True
        self._wake()

    async def _wait(self, patience: float) -> None:
        if self._failure is not None:
            raise self._failure
        self._news = self._loop.create_future()
        timer = self._loop.call_later(patience, self._give_up, patience)
        try:
            await self._news
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _give_up(self, patience: float) -> None:
        self._fail(Refusal(504, f"TorchServe sent nothing for {patience:g} seconds"))

    def _fail(self, failure: Refusal) -> None:
        self._failure = self._failure or failure
        if self in self._idle:
            self._idle.remove(self)
        self.close()
        self._wake()
