"""One HTTP port, with its own routes and its own rules of access."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Any

from envelopes._engine.errors import LaunchError
from envelopes._server.access import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.app import App
from envelopes._server.http.connection import Connection, Connections
from envelopes._server.http.routing import Route
from envelopes._tensors.errors import quote

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BACKLOG = 2048
_LAST_REQUESTS_SECONDS = 0.5
_LAST_ANSWERS_SECONDS = 0.5
_NEVER = 1e6  # seconds; a connection's own limits, which see progress, end it sooner


class Listener:
    """Its `routes` may be replaced until it starts."""

    def __init__(self, listening: socket.socket, routes: Sequence[Route], access: Access) -> None:
        self.routes = routes
        self.access = access
        self.host, port = listening.getsockname()[:2]
        self.url = f"{'https' if access.tls else 'http'}://{address_to_call(self.host, port)}"
        self.hosts = [self.host]  # and that of gRPC, if it follows this listener's rules
        self.connections: Connections | None = None
        self._listening: socket.socket | asyncio.AbstractServer = listening

    @property
    def exposed_host(self) -> str | None:
        """One that other machines may be able to reach."""
        return next((host for host in self.hosts if not ipaddress.ip_address(host).is_loopback), None)

    async def start(self, plane: DataPlane) -> None:
        assert isinstance(self._listening, socket.socket)
        tls = self.access.tls
        app = App(plane, self.routes, self.access, is_local=ipaddress.ip_address(self.host).is_loopback)
        port = self.connections = Connections(app.handle, plane.max_bytes, plane.budget, plane.keep_alive_seconds)
        self._listening = await asyncio.get_running_loop().create_server(
            lambda: Connection(port),
            sock=self._listening,
            backlog=_BACKLOG,
            **({"ssl": tls.context, **_tls_limits(plane.stall_seconds)} if tls else {}),
        )

    def give_notice(self) -> None:
        if self.connections is not None:
            self.connections.is_draining = True

    async def drain(self) -> None:
        """Takes no more connections, and returns when no request is in flight.

        An open connection may have a request on its way, so it gets a moment to bring it. Those that stay idle are
        closed at the end: a caller then connects anew, where it would get a 503 from an engine that is stopping.
        """
        self.give_notice()
        self._listening.close()
        if self.connections is None:
            return
        connections, loop = self.connections.open, asyncio.get_running_loop()
        patience = loop.time() + _LAST_REQUESTS_SECONDS
        await asyncio.sleep(0.05)  # for connections that have been accepted, but are not listed yet
        was_quiet = False  # a socket is empty for an instant between two writes, so it is looked at twice
        while connections:
            is_quiet = not any(one.is_busy for one in connections)
            if is_quiet and was_quiet and loop.time() >= patience:
                break
            was_quiet = is_quiet
            await asyncio.sleep(0.02)
        for connection in list(connections):
            connection.transport.close()

    async def close(self) -> None:
        draining = asyncio.ensure_future(self.drain())
        await asyncio.wait([draining], timeout=_LAST_ANSWERS_SECONDS)
        draining.cancel()
        if self.connections is not None:
            self.connections.close()


def _tls_limits(stall_seconds: float) -> dict[str, Any]:
    return {"ssl_handshake_timeout": stall_seconds, "ssl_shutdown_timeout": _NEVER}


def take_port(host: str, port: int, host_flag: str, port_flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (socket.gaierror, ValueError):
        message = f"{host_flag} {quote(host)} is not an address of this machine; try 127.0.0.1 or 0.0.0.0"
        raise LaunchError(message) from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        flags = port_flag if port_flag == host_flag else f"{port_flag} or {host_flag}"
        raise LaunchError(f"cannot listen on {address_of(host, port)} ({reason}); choose another {flags}") from None


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_to_call(host: str, port: int) -> str:
    return address_of(_ANY_ADDRESS.get(host, host), port)
