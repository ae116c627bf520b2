"""HTTP responses: documents, refusals, and TorchServe's answers."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from aiohttp import web

from envelopes._core.json_writer import write_json
from envelopes._core.messages import JSON, TRACE_HEADERS, error_reply
from envelopes._gateway.connections import Answer
from envelopes._gateway.errors import Refusal, error_text
from envelopes._gateway.headers import for_caller
from envelopes._gateway.rest.transfers import one_chunk, send_in_pieces

_MOST_BYTES_AT_ONCE = 1 << 20


def document(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=write_json(value), status=status, content_type=JSON)


def refusal(request: web.BaseRequest, error: Refusal, is_torchserves_route: bool) -> web.Response:
    fields: dict[str, Any] = {"error": str(error)}
    if is_torchserves_route:
        fields.update(code=error.status, type=error.kind or HTTPStatus(error.status).phrase, message=str(error))
    response = document(fields, error.status)
    response.headers.update(_trace_headers(request))
    return response


async def relay(request: web.BaseRequest, answer: Answer, reshape_errors: bool) -> web.StreamResponse:
    headers, body = answer.headers, answer.body
    if answer.status >= 400 and answer.chunks is None:
        headers = {**_trace_headers(request), **headers}
        if reshape_errors and not body.startswith(b'{"error":'):
            body = error_reply(answer.status, error_text(answer.status, body)).body
            headers["content-type"] = JSON
    sent_back = for_caller(headers.items(), request.headers.get("x-request-id"))
    if answer.chunks is None and len(body) <= _MOST_BYTES_AT_ONCE:
        return web.Response(body=body, status=answer.status, headers=sent_back)
    response = web.StreamResponse(status=answer.status, headers=sent_back)
    if answer.chunks is None:
        response.content_length = len(body)
    await send_in_pieces(request, response, answer.chunks or one_chunk(body))
    return response


def _trace_headers(request: web.BaseRequest) -> dict[str, str]:
    return {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
