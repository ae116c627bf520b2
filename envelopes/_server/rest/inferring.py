"""Makes an engine's request of an HTTP request."""

from __future__ import annotations

from envelopes._protocols.call import Call
from envelopes._server.data_plane import NOT_FOR_HANDLERS, DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.observe.record import RequestRecord

_CURLS_DEFAULT_TYPE = "application/x-www-form-urlencoded"
_WITHOUT_TYPE = NOT_FOR_HANDLERS | {"content-type"}


async def read_call(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str, dialect: str = ""
) -> Call:
    """A request that names a model which cannot take it is refused before its body is read."""
    if name and not request.is_whole:
        await plane.admit(record, name, version)
    body = await request.body()
    headers, content_type, dropped = request.sent_headers, request.headers.get("content-type", ""), NOT_FOR_HANDLERS
    # The body would be taken apart as a form. With no type, the worker reads it as JSON or as v2's binary.
    if dialect and content_type[:33].lower() == _CURLS_DEFAULT_TYPE:
        content_type, dropped = "", _WITHOUT_TYPE
    if not dropped.isdisjoint(request.headers):
        headers = {header: text for header, text in headers.items() if header.lower() not in dropped}
        if "transfer-encoding" in request.headers:
            headers["content-length"] = str(request.size)
    call = Call(record.id, headers, content_type, body, request.size)
    call.dialect = dialect
    return call
