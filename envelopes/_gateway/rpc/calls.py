"""What every gRPC method shares: statuses, metadata and metrics."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Callable

import grpc
from google.protobuf.message import DecodeError

from envelopes._core.errors import EnvelopeError, RequestError
from envelopes._core.messages import TRACE_HEADERS
from envelopes._gateway.errors import Refusal
from envelopes._gateway.headers import Headers, for_caller, for_torchserve
from envelopes._gateway.metrics import Call
from envelopes._gateway.service import Service

logger = logging.getLogger("envelopes")

Method = Callable[[Service, Any, Any, Call], Awaitable[Any]]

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
# These describe an HTTP body, which is the gateway's own on the way to TorchServe.
_NOT_METADATA = re.compile(r"content-|accept|grpc-|inference-header-|ts_stream_next|.*-bin$")
_METADATA_KEY = re.compile(r"[a-z0-9_.-]+")


def unary(service: Service, method: Method, request_type: Any, metric: str = "") -> Any:
    async def handle(data: bytes, context: Any) -> bytes:
        try:
            with recorded(service, metric) as call:
                answer: bytes = (await method(service, parsed(request_type, data), context, call)).SerializeToString()
                return answer
        except EnvelopeError as error:
            code = _CODES.get(error.status, _Code.INVALID_ARGUMENT if error.status < 500 else _Code.INTERNAL)
            traces = [(key, value) for key, value in context.invocation_metadata() if key in TRACE_HEADERS]
            await context.abort(code, details(error), tuple(traces))
            raise

    return grpc.unary_unary_rpc_method_handler(handle)


@contextlib.contextmanager
def recorded(service: Service, metric: str) -> Iterator[Call]:
    """Lets no error out but an `EnvelopeError`: gRPC would send any other's text to the caller."""
    call = Call(metric)
    try:
        yield call
        call.status = 200
    except EnvelopeError as error:
        call.status = error.status
        raise
    except Exception:
        logger.exception("The gateway failed on a request")
        call.status = 500
        raise Refusal(500, "the gateway failed; its log has the details") from None
    finally:
        service.metrics.record(call)


def parsed(request_type: Any, data: bytes) -> Any:
    try:
        return request_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise RequestError("the request is not the protobuf message that this method takes") from None


def details(error: EnvelopeError) -> str:
    return str(error).encode(errors="replace")[:_LONGEST_DETAILS].decode(errors="ignore")


def request_headers(context: Any) -> Headers:
    """A call's metadata, which the handler sees as headers."""
    return for_torchserve(_carried(context.invocation_metadata()))


def send_back(context: Any, request: Headers, response: Mapping[str, str]) -> None:
    """The response's headers, as trailing metadata."""
    context.set_trailing_metadata(tuple(_carried(for_caller(response.items(), dict(request).get("x-request-id")))))


def _carried(pairs: Any) -> Headers:
    return [
        (key, value)
        for key, value in pairs
        if not _NOT_METADATA.match(key) and _METADATA_KEY.fullmatch(key) and value.isascii() and value.isprintable()
    ]
