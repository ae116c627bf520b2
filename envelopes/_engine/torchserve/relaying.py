"""One inference as an HTTP exchange with TorchServe. Its URLs and its frontend's words stop here."""

from __future__ import annotations

import json
import re
import secrets
from typing import Callable

from envelopes._engine.engine import Outcome, Stream, log_failure
from envelopes._engine.errors import UNAVAILABLE, Refusal, error_text, worker_died
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import ModelKey, TorchServeApi, segment
from envelopes._engine.torchserve.connections import Chunks, Response
from envelopes._protocols.call import EXPLAIN, Call
from envelopes._protocols.detect import DIALECT_HEADER, END_MARK_HEADER
from envelopes._tensors.messages import Reply

_LEAST_PATIENCE_SECONDS = 600  # TorchServe puts no limit on the time in its queue
_NOT_SENT_ON = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "upgrade", "content-length"}
    | {"host", "http2-settings"}
)
_NOT_FOUND = re.compile(rb'"type": "(Model(?:Version)?NotFoundException)"')
_NOT_SENT_BACK = ("pragma", "cache-control", "expires")  # which mean nothing on the answer to a POST


async def relay(api: TorchServeApi, servable: Servable, key: ModelKey, call: Call) -> Outcome:
    headers = [pair for pair in call.headers.items() if pair[0].lower() not in _NOT_SENT_ON]
    end_mark = secrets.token_hex(16)
    if not servable.is_workflow:  # every node would get these, with the last one's output as its body
        headers.append((END_MARK_HEADER, end_mark))
        if call.dialect:
            headers.append((DIALECT_HEADER, call.dialect))
    settings = servable.settings
    patience = max(_LEAST_PATIENCE_SECONDS, settings.startup_timeout + settings.response_timeout)
    response = await api.infer(_target(key, servable.is_workflow, call), headers, call.body, patience)
    call.id = response.headers.get("x-request-id", call.id)  # the one that the handler saw
    for name in _NOT_SENT_BACK:
        response.headers.pop(name, None)
    if response.chunks is not None:
        return MarkedStream(response, response.chunks, end_mark.encode())
    if response.status >= 400:
        _raise_if_frontends(response, call)
    return Reply(response.body, response.headers, response.status)


def _target(key: ModelKey, is_workflow: bool, call: Call) -> str:
    """Every part is encoded, since TorchServe decodes a path before it splits it."""
    name = segment(key.name)
    if is_workflow:
        return f"/wfpredict/{name}"
    if call.fields:  # only on this route does TorchServe turn them into fields of the row
        return f"/models/{name}/invoke?" + "&".join(
            f"{segment(key)}={segment(value.decode())}" for key, value in call.fields
        )
    rest = call.url_path.split("/") if call.url_path else []
    route = "explanations" if call.verb == EXPLAIN else "predictions"
    return "/".join([f"/{route}/{name}", *map(segment, [key.version, *rest])])


def _raise_if_frontends(response: Response, call: Call) -> None:
    """The frontend's own messages mislead, and are reworded."""
    if response.status == 413 and not response.body:
        raise Refusal(413, "the request is past TorchServe's max_request_size")
    if not response.body.startswith(b'{\n  "code"'):
        return
    text = error_text(response.status, response.body)
    if response.status == 503 and "has no worker to serve" in text:
        message = "the model's queue is full, it has no worker, or the request's sequence is closed; try again later"
        raise Refusal(503, message, UNAVAILABLE, text)
    if response.status == 404 and (kind := _NOT_FOUND.search(response.body)):
        raise Refusal(404, text, kind[1].decode(), text)
    if text == "Worker died.":
        message = "the model's worker died, or ran past its responseTimeout; TorchServe starts another"
        log_failure(call, message)
        raise worker_died(message, response.status)


class MarkedStream(Stream):
    """TorchServe sends a handler's result as one more chunk, so the envelope marks it, and puts its status in it."""

    def __init__(self, response: Response, chunks: Chunks, end_mark: bytes) -> None:
        super().__init__(response.status, response.headers)
        self._chunks = chunks
        self._end_mark = end_mark
        self.on_close: Callable[[MarkedStream], None] | None = None

    async def read(self) -> bytes | None:
        chunk = await self._chunks.read()
        if chunk is None or not chunk.startswith(self._end_mark):
            return chunk
        line, _, body = chunk[len(self._end_mark) :].partition(b"\n")
        head = json.loads(line)
        self.last = Reply(body, head["headers"], head["status"])
        return await self.read()

    def close(self) -> None:
        self._chunks.close()
        if self.on_close is not None:
            self.on_close(self)
