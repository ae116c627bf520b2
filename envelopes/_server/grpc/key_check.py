"""Keys over gRPC. It stands before every method, so that a new one is closed until it is listed here."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc

from envelopes._server.access.keys import KEY_HEADER, KeyFile, unauthorized
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc.methods import abort, new_record
from envelopes._server.grpc.v2_protos import SERVICE

_PROBES = frozenset({f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady"})


class KeyCheck:
    """A `grpc.GenericRpcHandler` in place of the others. It is asked before a call's first message is read."""

    def __init__(self, plane: DataPlane, keys: KeyFile, services: Sequence[Any]) -> None:
        self._plane = plane
        self._keys = keys
        self._services = services

    def service(self, call: Any) -> Any:
        handler = next(filter(None, (service.service(call) for service in self._services)), None)
        authorization = dict(call.invocation_metadata).get(KEY_HEADER, "")

        async def refuse(requests: AsyncIterator[bytes], context: Any) -> None:
            await self._refuse(call.method.rpartition("/")[2], handler is not None, authorization, context)

        if call.method not in _PROBES and not self._keys.admits(authorization):
            return grpc.stream_stream_rpc_method_handler(refuse)
        if handler is None:
            return None

        async def unary(requests: AsyncIterator[bytes], context: Any) -> Any:
            return await handler.stream_unary(requests, _KeylessContext(context))

        async def while_admitted(requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
            async for request in requests:
                if not self._keys.admits(authorization):  # a stream can outlive its key
                    await refuse(requests, context)
                yield request

        async def stream(requests: AsyncIterator[bytes], context: Any) -> None:
            await handler.stream_stream(while_admitted(requests, context), _KeylessContext(context))

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(unary)

    async def _refuse(self, method: str, is_known: bool, authorization: str, context: Any) -> None:
        refusal = unauthorized(authorization)
        record = new_record(method, _KeylessContext(context))
        record.method, record.status = method if is_known else "", refusal.status
        self._plane.observe(record)
        await abort(context, refusal)


class _KeylessContext:
    """A call's context without its key, so that nothing after this can pass it on or log it."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def invocation_metadata(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self._context.invocation_metadata() if name != KEY_HEADER]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
