"""One HTTP request: reading its body and writing its response, within limits on size and on slowness."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from envelopes._engine.errors import Refusal, too_large
from envelopes._protocols.call import Parts
from envelopes._server.budget import SMALL_BYTES
from envelopes._server.http.heads import start_of_head
from envelopes._tensors.messages import Body, Reply

if TYPE_CHECKING:
    from envelopes._server.http.connection import HttpConnection

STALL_SECONDS = 10

_LEAST_BYTES_A_SECOND = 1 << 12
_STEP_BYTES = 1 << 20
_RESERVED_SECONDS = 2
_WITHOUT_BODY = (204, 304)


class HttpRequest:
    """Header names are in lower case in `headers`, and spelt as they were sent in `sent_headers`."""

    size = 0  # of the body so far
    is_whole = False
    is_http_1_0 = False
    fault: Refusal | None = None  # it is not valid HTTP
    allowance = SMALL_BYTES  # past this size, reading pauses until the budget has room
    news: asyncio.Future[None] | None = None
    _taken = 0  # from the budget
    _is_chunked = False

    def __init__(
        self,
        connection: HttpConnection,
        method: str,
        target: str,
        headers: dict[str, str],
        sent_headers: dict[str, str],
        keeps_alive: bool,
    ) -> None:
        self.connection = connection
        self.method = method
        self.target = target
        self.headers = headers
        self.sent_headers = sent_headers
        self.keeps_alive = keeps_alive
        self.parts: list[Body] = []

    async def body(self) -> Parts:
        """Read whole before an engine hears of it, so that a slow caller holds nothing there."""
        server, size = self.connection.server, self.size
        if self.is_whole and size <= server.max_bytes and server.budget.try_take(size - self._taken):
            self._taken = size
        else:
            await self._receive()
        return self.parts

    def respond(self, reply: Reply, request_id: str) -> None:
        """For a small reply, which the socket's buffer takes at once."""
        body, headers, status = reply
        if status in _WITHOUT_BODY:
            self.connection.write(self._head(status, headers, request_id, b""))
        else:
            head = self._head(status, headers, request_id, b"content-length: %d\r\n" % len(body))
            self.connection.write(head if self.method == "HEAD" else head + body)

    async def respond_in_pieces(self, reply: Reply, request_id: str) -> None:
        if self.method == "HEAD" or reply.status in _WITHOUT_BODY:
            return self.respond(reply, request_id)
        self.release()
        self._taken = len(reply.body)
        self.connection.server.budget.charge(self._taken)
        head = self._head(reply.status, reply.headers, request_id, b"content-length: %d\r\n" % len(reply.body))
        await self.connection.write_patiently(head, reply.body, b"")

    def begin_stream(self, status: int, headers: Mapping[str, str], request_id: str) -> None:
        self._is_chunked = not self.is_http_1_0
        self.keeps_alive &= self._is_chunked
        self.connection.write(
            self._head(status, headers, request_id, b"transfer-encoding: chunked\r\n" * self._is_chunked)
        )

    async def write_chunk(self, chunk: bytes) -> None:
        if chunk:  # an empty one would end the stream
            before, after = (b"%x\r\n" % len(chunk), b"\r\n") if self._is_chunked else (b"", b"")
            await self.connection.write_patiently(before, chunk, after)

    def end_stream(self, is_whole: bool) -> None:
        """A stream that broke off gets no last chunk, so that no client can take half an answer for all of it."""
        self.keeps_alive &= is_whole
        if is_whole and self._is_chunked:
            self.connection.write(b"0\r\n\r\n")

    def release(self) -> None:
        self.parts = []
        if self._taken:
            self.connection.server.budget.give_back(self._taken)
            self._taken = 0

    def wake(self) -> None:
        if self.news is not None and not self.news.done():
            self.news.set_result(None)

    def _head(self, status: int, headers: Mapping[str, str], request_id: str, framing: bytes) -> bytes:
        if not (self.keeps_alive and self.is_whole) or self.connection.server.is_draining:
            self.keeps_alive = False
            framing += b"connection: close\r\n"
        elif self.is_http_1_0:
            framing += b"connection: keep-alive\r\n"
        return b"%bx-request-id: %b\r\n%b\r\n" % (start_of_head(status, headers), request_id.encode("latin-1"), framing)

    async def _receive(self) -> None:
        """Room for the whole body is reserved first, so that uploads which fit only one at a time take turns.

        The reservation soon lapses, and from then on the body is charged as it comes. Otherwise a caller could hold
        the whole budget by announcing large bodies, and sending them slowly.
        """
        server = self.connection.server
        wanted = max(int(self.headers.get("content-length") or 0), self.size)
        is_asking = self.headers.get("expect", "").lower() == "100-continue" and not self.is_http_1_0
        started = heard = time.monotonic()
        heard_size = 0
        while True:
            if self.fault is not None:
                raise self.fault
            if max(wanted, self.size) > server.max_bytes:
                raise too_large(server.max_bytes)
            now = time.monotonic()
            if self.size > heard_size:
                heard, heard_size = now, self.size
            if max(wanted, self.size) > self._taken:
                wanted = wanted or (self.size if self.is_whole else min(self.size + _STEP_BYTES, server.max_bytes))
                await server.budget.take(wanted - self._taken)
                self._taken, wanted, heard = wanted, 0, time.monotonic()
                started += heard - now  # the wait was not the caller's slowness
                continue
            if self.is_whole:
                return
            if now - heard > STALL_SECONDS or now - started > STALL_SECONDS + self.size / _LEAST_BYTES_A_SECOND:
                raise Refusal(408, f"the body came too slowly, and was given up after {self.size:,} bytes")
            if now - started > _RESERVED_SECONDS and (spare := self._taken - self.size - SMALL_BYTES) > _STEP_BYTES:
                self._taken -= spare
                server.budget.give_back(spare)
            if is_asking:
                self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                is_asking = False
            self.allowance = self._taken
            await self._wait_for_more()

    async def _wait_for_more(self) -> None:
        loop = self.connection.loop
        self.news = loop.create_future()
        timer = loop.call_later(1, self.wake)
        self.connection.regulate_reading()
        try:
            await self.news
        finally:
            timer.cancel()
