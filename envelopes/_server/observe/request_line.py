"""What a request asked for, and from where. It is worked out only if someone is told."""

from __future__ import annotations

from urllib.parse import unquote

from envelopes._server.observe.record import GrpcCall, RequestRecord, for_log
from envelopes._server.rest.routing import path_of

HTTP, GRPC = "http", "grpc"


def request_line(record: RequestRecord) -> tuple[str, str, str | None, str | None]:
    """The protocol, the method, HTTP's path with no query, and the address that the connection came from."""
    call = record.request
    if isinstance(call, GrpcCall):
        host = unquote(call.context.peer()).partition(":")[2].rpartition(":")[0]  # of ipv6:%5B::1%5D:50051
        return GRPC, for_log(call.method), None, host.strip("[]") or None
    peer = call.connection.transport.get_extra_info("peername")
    return HTTP, call.method, for_log(path_of(call.target)), peer[0] if peer else None
