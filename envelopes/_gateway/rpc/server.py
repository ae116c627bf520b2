"""The gRPC server."""

from __future__ import annotations

import grpc

from envelopes._gateway.service import Service

_IDLE_MILLISECONDS = 300_000
_UNTIL_CLOSED_SECONDS = 86_400


class GrpcServer:
    def __init__(self, address: str, max_bytes: int) -> None:
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        self.port: int = self._server.add_insecure_port(address)

    async def start(self, service: Service) -> None:
        await self._server.start()

    async def drain(self) -> None:
        await self._server.stop(_UNTIL_CLOSED_SECONDS)

    async def close(self) -> None:
        await self._server.stop(None)
