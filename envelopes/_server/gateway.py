"""The gateway's HTTP listeners and its gRPC server, as one thing to start, drain and close."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from envelopes._engine.errors import LaunchError
from envelopes._server.access import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc.server import GrpcServer
from envelopes._server.http.routing import Route
from envelopes._server.http.server import Listener, address_to_call, take_port
from envelopes._server.routes.endpoints import ROUTES


class Gateway:
    """Takes its ports at once, so that a clash shows before anything slow has started. Port 0 is any.

    `access` is that of the inference ports, HTTP and gRPC. The latter is on `host` too, unless `grpc_host` is given.
    """

    def __init__(self, host: str, http_port: int, grpc_port: int, access: Access, grpc_host: str = "") -> None:
        listening = take_port(host, http_port, "--host", "--http-port")
        self.inference = Listener(listening, ROUTES, access)
        try:
            grpc_socket = take_port(grpc_host or self.inference.host, grpc_port, "--host", "--grpc-port")
        except LaunchError:
            listening.close()
            raise
        self._grpc = GrpcServer(grpc_socket, access)
        grpc_host, grpc_port = grpc_socket.getsockname()[:2]
        self.inference.hosts.append(grpc_host)
        self._listeners = [self.inference]
        self._plane: DataPlane | None = None
        self.url = self.inference.url
        self.grpc_address = address_to_call(grpc_host, grpc_port)

    def listen(
        self, host: str, port: int, routes: Sequence[Route], access: Access, host_flag: str, port_flag: str
    ) -> Listener:
        """Takes a further HTTP port, before `start`. The flags are what an error tells the user to change."""
        assert self._plane is None
        self._listeners.append(Listener(take_port(host, port, host_flag, port_flag), routes, access))
        return self._listeners[-1]

    async def start(self, plane: DataPlane) -> None:
        self._plane = plane
        await self._grpc.start(plane)
        for listener in self._listeners:
            await listener.start(plane)

    def give_notice(self) -> None:
        """Serves on, but fails readiness and closes each HTTP connection after its next answer."""
        if self._plane is not None:
            self._plane.is_draining = True
            for listener in self._listeners:
                listener.give_notice()

    async def drain(self) -> None:
        """Takes no new requests, and returns when those in flight are answered."""
        if self._plane is not None:
            self.give_notice()
            await asyncio.gather(self._grpc.drain(), *(listener.drain() for listener in self._listeners))

    async def __aenter__(self) -> Gateway:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._grpc.close()
        await asyncio.gather(*(listener.close() for listener in self._listeners))
