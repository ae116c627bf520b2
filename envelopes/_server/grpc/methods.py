"""What every gRPC method shares: statuses, metadata and metrics."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Callable

import grpc
from google.protobuf.message import DecodeError

from envelopes._engine.errors import Refusal
from envelopes._server.data_plane import NOT_FOR_HANDLERS, DataPlane
from envelopes._server.grpc.intake import Intake
from envelopes._server.observe.record import GrpcCall, RequestRecord
from envelopes._tensors.errors import EnvelopeError, RequestError
from envelopes._tensors.messages import JSON_HEADERS, TRACE_HEADERS

Method = Callable[[DataPlane, Any, Any, RequestRecord], Awaitable[Any]]

_Code = grpc.StatusCode
_CODES = {
    401: _Code.UNAUTHENTICATED,
    403: _Code.PERMISSION_DENIED,
    404: _Code.NOT_FOUND,
    409: _Code.ABORTED,
    412: _Code.FAILED_PRECONDITION,
    501: _Code.UNIMPLEMENTED,
    **dict.fromkeys((408, 504), _Code.DEADLINE_EXCEEDED),
    **dict.fromkeys((413, 429, 507), _Code.RESOURCE_EXHAUSTED),
    **dict.fromkeys((502, 503), _Code.UNAVAILABLE),
}
_LONGEST_DETAILS = 2000  # percent-encoded, they must fit the 8 KiB of metadata that clients accept
# These describe an HTTP body, which is the gateway's own on the way to the worker.
_NOT_METADATA = re.compile(
    r"content-|accept|grpc-|inference-header-|ts_stream_next|.*-bin$|(connection|te|transfer-encoding)$"
)
_METADATA_KEY = re.compile(r"[a-z0-9_.-]+")


def unary(plane: DataPlane, method: Method, request_type: Any, metric: str = "") -> Any:
    name = request_type.DESCRIPTOR.name.removesuffix("Request")
    intake = Intake(plane.budget) if metric else None  # a probe must not wait behind uploads

    async def answer(context: Any) -> bytes:
        with recorded(plane, context, metric, 0, name) as record:
            data = await (intake.read(context) if intake else context.read()) or b""
            size = len(data) if intake else 0
            try:
                request, data = parsed(request_type, data), b""
                return bytes((await method(plane, request, context, record)).SerializeToString())
            finally:
                plane.budget.give_back(size)

    async def handle(requests: Any, context: Any) -> bytes:
        try:
            return await answer(context)
        except EnvelopeError as error:
            refusal = Refusal(error.status, str(error))  # with no traceback, which would keep the request
        await abort(context, refusal)
        raise refusal

    # On the wire this is a unary method. As a stream, its message is read only when we ask.
    return grpc.stream_unary_rpc_method_handler(handle)


async def abort(context: Any, error: EnvelopeError) -> None:
    code = _CODES.get(error.status, _Code.INVALID_ARGUMENT if error.status < 500 else _Code.INTERNAL)
    traces = [(key, value) for key, value in context.invocation_metadata() if key in TRACE_HEADERS]
    await context.abort(code, details(error), tuple(traces))


def new_record(name: str, context: Any) -> RequestRecord:
    return RequestRecord(dict(_carried(context.invocation_metadata())), GrpcCall(name, context))


@contextlib.contextmanager
def recorded(plane: DataPlane, context: Any, metric: str, size: int, name: str = "") -> Iterator[RequestRecord]:
    """Lets no error out but an `EnvelopeError`: gRPC would send any other's text to the caller.

    `size` is that of a stream's message. It has been read already, so it is refused at once if there is no room.
    """
    record, taken = new_record(name or metric, context), 0
    record.method = metric
    try:
        if metric:
            plane.budget.take_now(size)
            taken = size
        yield record
        record.status = 200
    except EnvelopeError as error:
        record.status = error.status
        raise
    except Exception as error:
        record.status = 500
        raise record.report_fault(error) from None
    finally:
        plane.budget.give_back(taken)
        plane.observe(record)


def parsed(request_type: Any, data: bytes) -> Any:
    try:
        return request_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise RequestError("the request is not the protobuf message that this method takes") from None


def details(error: EnvelopeError) -> str:
    return str(error).encode(errors="replace")[:_LONGEST_DETAILS].decode(errors="ignore")


def request_headers(record: RequestRecord) -> dict[str, str]:
    """A call's metadata, which the handler sees as headers."""
    return {key: value for key, value in record.headers.items() if key not in NOT_FOR_HANDLERS}


def send_back(context: Any, record: RequestRecord, response: Mapping[str, str]) -> None:
    """The response's headers, as trailing metadata."""
    own = [] if response is JSON_HEADERS else _carried(response.items())
    context.set_trailing_metadata(tuple({**dict(own), "x-request-id": record.request_id}.items()))


def _carried(pairs: Any) -> list[tuple[str, str]]:
    return [
        (key, value)
        for key, value in pairs
        if not _NOT_METADATA.match(key) and _METADATA_KEY.fullmatch(key) and value.isascii() and value.isprintable()
    ]
