"""One HTTP port, with its own routes and its own rules of access."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Sequence

from envelopes._engine.errors import LaunchError
from envelopes._server.access.rules import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.server import HttpServer
from envelopes._server.rest.app import RestApp
from envelopes._server.rest.routing import Route
from envelopes._tensors.errors import quote

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener:
    """Its `routes` may be replaced until it starts."""

    def __init__(self, listening: socket.socket, routes: Sequence[Route], access: Access) -> None:
        self.routes = routes
        self.access = access
        self.host, port = listening.getsockname()[:2]
        self.url = f"{'https' if access.tls else 'http'}://{address_to_call(self.host, port)}"
        self.hosts = [self.host]  # and that of gRPC, if it follows this listener's rules
        self._socket = listening
        self._server: HttpServer | None = None

    @property
    def exposed_host(self) -> str | None:
        """One that other machines may be able to reach."""
        return next((host for host in self.hosts if not ipaddress.ip_address(host).is_loopback), None)

    async def start(self, plane: DataPlane) -> None:
        tls = self.access.tls
        self._server = HttpServer(RestApp(plane, self.routes, self.access).handle, plane.max_bytes, plane.budget)
        await self._server.start(self._socket, tls.context if tls else None)

    def give_notice(self) -> None:
        if self._server is not None:
            self._server.is_draining = True

    async def drain(self) -> None:
        if self._server is not None:
            await self._server.drain()

    async def close(self) -> None:
        if self._server is None:
            self._socket.close()
        else:
            await self._server.close()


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
