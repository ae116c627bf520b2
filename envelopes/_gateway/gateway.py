"""The gateway's two servers, as one thing to start, drain and close."""

from __future__ import annotations

import asyncio
import os
import socket

from envelopes._core.errors import quote
from envelopes._engines.errors import LaunchError
from envelopes._gateway.data_plane import DataPlane
from envelopes._gateway.http.server import HttpServer
from envelopes._gateway.rest.app import RestApp
from envelopes._gateway.rest.routes import ROUTES
from envelopes._gateway.rpc.server import GrpcServer

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Gateway:
    """Takes its ports when it is made, so that a clash shows before anything slow has started. Port 0 is any."""

    def __init__(self, host: str, http_port: int, grpc_port: int, max_bytes: int) -> None:
        self._socket = _listen(host, http_port, "--http-port")
        host, http_port = self._socket.getsockname()[:2]
        try:
            # gRPC does not tell why it cannot bind, and prints its own complaint.
            _listen(host, grpc_port, "--grpc-port").close()
        except LaunchError:
            self._socket.close()
            raise
        self._grpc = GrpcServer(_address(host, grpc_port), max_bytes)
        self._http: HttpServer | None = None
        self._plane: DataPlane | None = None
        self.url = f"http://{_address(_ANY_ADDRESS.get(host, host), http_port)}"
        self.grpc_address = _address(_ANY_ADDRESS.get(host, host), self._grpc.port)

    async def start(self, plane: DataPlane) -> None:
        self._plane, self._http = plane, HttpServer(RestApp(plane, ROUTES).handle, plane.max_bytes, plane.budget)
        await self._grpc.start(plane)
        await self._http.start(self._socket)

    async def drain(self) -> None:
        """Takes no new requests, and returns when those in flight are answered."""
        if self._plane is not None and self._http is not None:
            self._plane.is_draining = True
            await asyncio.gather(self._http.drain(), self._grpc.drain())

    async def __aenter__(self) -> Gateway:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._grpc.close()
        if self._http is None:
            self._socket.close()
        else:
            await self._http.close()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (socket.gaierror, ValueError):
        raise LaunchError(f"--host {quote(host)} is not an address of this machine; try 127.0.0.1 or 0.0.0.0") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise LaunchError(
            f"cannot listen on {_address(host, port)} ({reason}); choose another {flag} or --host"
        ) from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
