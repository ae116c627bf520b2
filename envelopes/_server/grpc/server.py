"""The gRPC server."""

from __future__ import annotations

import grpc

from envelopes._engine.errors import LaunchError
from envelopes._server.access.rules import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc import tfserving_methods, v2_methods
from envelopes._server.grpc.key_check import KeyCheck

_UNTIL_CLOSED_SECONDS = 86_400
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    # Until a message is asked for, its caller may send only this much of it.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 1 << 20,
    # A caller that has vanished, or never speaks, is found out and dropped.
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.max_connection_idle_ms": 300_000,
    # Callers may do the same to us.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


class GrpcServer:
    def __init__(self, address: str, max_bytes: int, access: Access) -> None:
        self._server = grpc.aio.server(options=[*_OPTIONS.items(), ("grpc.max_receive_message_length", max_bytes)])
        self._keys = access.keys
        if access.tls is None:
            self.port: int = self._server.add_insecure_port(address)
        else:
            try:
                self.port = self._server.add_secure_port(address, access.tls.grpc_credentials())
            except RuntimeError:
                raise LaunchError("gRPC cannot use the TLS files; its key must be RSA, P-256 or P-384") from None

    async def start(self, plane: DataPlane) -> None:
        services = [*v2_methods.handlers(plane), *tfserving_methods.handlers(plane)]
        self._server.add_generic_rpc_handlers([KeyCheck(plane, self._keys, services)] if self._keys else services)
        await self._server.start()

    async def drain(self) -> None:
        await self._server.stop(_UNTIL_CLOSED_SECONDS)

    async def close(self) -> None:
        await self._server.stop(None)
