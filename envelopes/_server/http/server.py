"""One listening socket: its connections, their time limits, and draining."""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
from collections.abc import Awaitable
from typing import Callable

from envelopes._server.budget import Budget
from envelopes._server.http.connection import HttpConnection
from envelopes._server.http.request import STALL_SECONDS, HttpRequest

_UNREAD_SECONDS = 30
_BACKLOG = 2048
_SWEEP_SECONDS = 1
_LAST_REQUESTS_SECONDS = 0.5
_LAST_ANSWERS_SECONDS = 0.5


class HttpServer:
    """`handle` must respond to each request. It is cancelled if the caller leaves."""

    def __init__(self, handle: Callable[[HttpRequest], Awaitable[None]], max_bytes: int, budget: Budget) -> None:
        self.handle = handle
        self.max_bytes = max_bytes
        self.budget = budget
        self.loop = asyncio.get_running_loop()
        self.connections: set[HttpConnection] = set()
        self.is_draining = False
        self._listener: asyncio.AbstractServer | None = None
        self._sweeping = self.loop.call_later(_SWEEP_SECONDS, self._drop_the_overdue)

    async def start(self, listening: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it, and end when their replies go unread
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
        self._listener = await self.loop.create_server(
            lambda: HttpConnection(self),
            sock=listening,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=STALL_SECONDS if tls else None,
        )

    async def drain(self) -> None:
        """Takes no more connections, and returns when no request is in flight.

        An open connection may have a request on its way, so it gets a moment to bring it. Those that stay idle are
        closed at the end: a caller then connects anew, where it would get a 503 from an engine that is stopping.
        """
        self.is_draining = True
        if self._listener is not None:
            self._listener.close()
        patience = self.loop.time() + _LAST_REQUESTS_SECONDS
        await asyncio.sleep(0.05)  # for connections that have been accepted, but are not listed yet
        was_quiet = False
        while self.connections:
            is_quiet = not any(one.is_busy or _is_sending_tls(one) for one in self.connections)
            if is_quiet and was_quiet and self.loop.time() >= patience:
                break
            was_quiet = is_quiet
            await asyncio.sleep(0.02)
        for connection in list(self.connections):
            connection.transport.close()

    async def close(self) -> None:
        self._sweeping.cancel()
        draining = asyncio.ensure_future(self.drain())
        await asyncio.wait([draining], timeout=_LAST_ANSWERS_SECONDS)
        draining.cancel()
        for connection in list(self.connections):
            connection.transport.abort()

    def _drop_the_overdue(self) -> None:
        """One sweep costs less than a timer for each request."""
        now = self.loop.time()
        for connection in [one for one in self.connections if one.deadline < now]:
            connection.transport.abort()
        self._sweeping = self.loop.call_later(_SWEEP_SECONDS, self._drop_the_overdue)


def _is_sending_tls(connection: HttpConnection) -> bool:
    """A TLS transport does not count the bytes that it has encrypted and that still wait for the socket.

    They wait only while the socket is full. It has room for an instant as it empties, so `drain` looks twice.
    """
    transport = connection.transport
    beneath = transport.get_extra_info("ssl_object") and transport.get_extra_info("socket")
    if not beneath or beneath.fileno() < 0:
        return False
    room = select.poll()
    room.register(beneath.fileno(), select.POLLOUT)
    return not room.poll(0)
