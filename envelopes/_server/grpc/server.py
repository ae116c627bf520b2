"""The gRPC port: its connections, their time limits, and draining."""

from __future__ import annotations

import asyncio
import socket
from functools import partial

from envelopes._server.access import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc.http2 import Connection
from envelopes._server.grpc.rpc import Rpc
from envelopes._server.grpc.services import METHODS

_BACKLOG = 2048
_TICK_SECONDS = 1
_LAST_CALLS_SECONDS = 0.5
_LAST_ANSWERS_SECONDS = 0.2
_POLL_SECONDS = 0.02


class GrpcServer:
    def __init__(self, listening: socket.socket, access: Access) -> None:
        self._socket = listening
        self._access = access
        self._connections: set[Connection] = set()
        self._listener: asyncio.AbstractServer | None = None
        self._ticking: asyncio.Task[None] | None = None

    async def start(self, plane: DataPlane) -> None:
        tls = self._access.tls
        self._ticking = asyncio.create_task(self._tick(plane))
        self._listener = await asyncio.get_running_loop().create_server(
            partial(Connection, self._connections, partial(Rpc, plane, METHODS, self._access.keys)),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=tls.http2_context if tls else None,
            ssl_handshake_timeout=plane.stall_seconds if tls else None,
        )

    async def drain(self) -> None:
        """Takes no more connections, and returns when no request is in flight.

        A caller may have a call on its way, so it gets a moment to bring it. After that a stream ends, as soon as it
        has had the answers to what it has sent.
        """
        loop = asyncio.get_running_loop()
        (self._listener or self._socket).close()
        await asyncio.sleep(_POLL_SECONDS)  # for connections that have been accepted, but are not listed yet
        for connection in self._connections:
            connection.give_notice()
        patience = loop.time() + _LAST_CALLS_SECONDS
        while any(not connection.transport.is_closing() for connection in self._connections):
            for connection in list(self._connections) if loop.time() > patience else ():
                connection.stop()
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        if self._ticking is not None:
            self._ticking.cancel()
        draining = asyncio.ensure_future(self.drain())
        await asyncio.wait([draining], timeout=_LAST_ANSWERS_SECONDS)
        draining.cancel()
        for connection in list(self._connections):
            connection.transport.abort()

    async def _tick(self, plane: DataPlane) -> None:
        """One sweep costs less than a timer for each call."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for connection in list(self._connections):
                connection.tick(plane.stall_seconds, plane.keep_alive_seconds)
