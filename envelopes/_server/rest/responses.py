"""What HTTP callers are sent: documents, errors in their route's form, and streams."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Any, Callable

from envelopes._engine.engine import Stream
from envelopes._engine.errors import Refusal, error_text
from envelopes._protocols.streams import EVENT_STREAM, as_error_event
from envelopes._server.http.request import HttpRequest
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import JSON, JSON_HEADERS, Reply, error_reply
from envelopes._tensors.torchserve_errors import torchserve_error


def document(value: Any, status: int = 200) -> Reply:
    return Reply(write_json(value), JSON_HEADERS, status)


def plain_error(refusal: Refusal) -> Reply:
    return error_reply(refusal.status, str(refusal))


def torchserves_error(refusal: Refusal) -> Reply:
    status, text = refusal.status, str(refusal)
    if refusal.torchserve_message:
        return torchserve_error(status, refusal.torchserve_message, refusal.kind)
    fields = {"error": text, "code": status, "type": refusal.kind or HTTPStatus(status).phrase, "message": text}
    return Reply(json.dumps(fields).encode(), JSON_HEADERS, status)


def as_plain_error(reply: Reply) -> Reply:
    """A handler with no envelope fails in TorchServe's form, or in one of its own."""
    if reply.body.startswith(b'{"error":'):
        return reply
    body = error_reply(reply.status, error_text(reply.status, reply.body)).body
    return Reply(body, {**reply.headers, "content-type": JSON}, reply.status)


async def send_stream(
    request: HttpRequest, stream: Stream, request_id: str, error_form: Callable[[Refusal], Reply]
) -> int:
    """Returns the status that it ended with. The first went with the headers, so a later error must show otherwise.

    Among server-sent events, it is one more event. After raw chunks, it is one more chunk, and the stream then breaks
    off, which every HTTP client reports.
    """
    try:
        request.begin_stream(stream.status, stream.headers, request_id)
        while (chunk := await stream.read()) is not None:
            await request.write_chunk(chunk)
        last = stream.last
    except Refusal as refusal:
        last = error_form(refusal)
    finally:
        stream.close()
    is_events = stream.headers.get("content-type", "").startswith(EVENT_STREAM)
    if is_events and last.status >= 400 and last.headers.get("content-type") == JSON:  # and so not yet an event
        last = as_error_event(error_form(Refusal(last.status, error_text(last.status, last.body))))
    await request.write_chunk(last.body)
    request.end_stream(is_whole=is_events or last.status < 400 or stream.status >= 400)
    return max(stream.status, last.status)
