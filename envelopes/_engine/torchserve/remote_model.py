"""One version of a model, or a workflow, in a TorchServe: its calls as HTTP exchanges, and its workers.

When TorchServe removes a worker, it fails the requests that the worker was running. When it removes a model, it never
answers those in the queue. So a model knows its requests, to wait for them or to take them back.
"""

from __future__ import annotations

import asyncio
import json
import math
import re
import secrets
import time
from collections.abc import Sequence

from envelopes._engine.engine import Outcome, Stream, log_failure
from envelopes._engine.errors import UNAVAILABLE, Refusal, worker_died
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import INFERENCE, LOAD_SECONDS, MANAGEMENT, Registration, TorchServeApi, segment
from envelopes._engine.torchserve.connections import Headers, Response
from envelopes._protocols.call import EXPLAIN, Call
from envelopes._protocols.detect import DIALECT_HEADER, END_MARK_HEADER, ROUTE_HEADER, SCHEMA_QUERY
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.messages import Reply, error_text

POLL_SECONDS = 0.02

_LEAST_PATIENCE_SECONDS = 600  # TorchServe puts no limit on the time in its queue
_DESCRIBE_SECONDS = 60  # a describe call waits in the model's queue
_NOT_SENT_ON = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "upgrade", "content-length"}
    | {"host", "http2-settings", ROUTE_HEADER}
)
_NOT_SENT_BACK = ("pragma", "cache-control", "expires")  # which mean nothing on the answer to a POST
_NOT_FOUND = re.compile(rb'"type": "(Model(?:Version)?NotFoundException)"')


class RemoteModel:
    """`name` and `version` are those by which TorchServe knows it."""

    def __init__(self, api: TorchServeApi, servable: Servable, name: str, version: str) -> None:
        self.api, self.servable, self.name, self.version = api, servable, name, version
        self.path = (
            f"/workflows/{segment(name)}" if servable.is_workflow else f"/models/{segment(name)}/{segment(version)}"
        )
        self.answers_describe = True
        self.retry_seconds = math.inf
        self.is_being_revived = False
        self._failed_by = math.inf
        self._unanswered: dict[asyncio.Future[Outcome], float] = {}  # with when each came
        self._streams: set[Stream] = set()

    @property
    def longest_wait(self) -> float:
        return time.monotonic() - next(iter(self._unanswered.values()), math.inf)

    async def infer(self, call: Call, names_version: bool) -> Outcome:
        exchange = asyncio.ensure_future(self._exchange(call, self._target(call, names_version)))
        self._unanswered[exchange] = time.monotonic()
        try:
            return await exchange
        except asyncio.CancelledError:
            if exchange not in self._unanswered:
                raise self.servable.unavailable() from None
            if exchange.done() and not exchange.cancelled() and not exchange.exception():
                if isinstance(stream := exchange.result(), Stream):  # it began just as its caller left
                    stream.close()
            raise
        finally:
            self._unanswered.pop(exchange, None)
            del exchange  # its exception would otherwise keep this frame, and the frame the body

    def recall(self) -> None:
        """Refuses the requests that still wait for an answer."""
        self._unanswered = {exchange: came for exchange, came in self._unanswered.items() if not exchange.cancel()}

    async def drain(self, seconds: float = math.inf) -> bool:
        """Says whether, within that time, no request was left that the model can answer."""
        deadline = time.monotonic() + seconds
        while (self._unanswered or self._streams) and not self.servable.load_error:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def describe(self, headers: Headers) -> Response:
        return await self.api.request(MANAGEMENT, "GET", f"{self.path}?customized=true", headers, (), _DESCRIBE_SECONDS)

    async def schema(self) -> Schema:
        """Asked for by a describe call, which TorchServe never batches: a bare handler may well fail on it."""
        answer = await self.describe([(DIALECT_HEADER, SCHEMA_QUERY)])
        if answer.headers.get(DIALECT_HEADER) != SCHEMA_QUERY:
            if answer.status == 404 or b"has no worker to serve" in answer.body or b"Worker died" in answer.body:
                raise Refusal(answer.status, error_text(answer.status, answer.body))
            return Schema()  # no envelope there
        # The frontend drops every null from a description, so they are put back from an empty schema.
        described, empty = json.loads(answer.body)[0]["customizedMetadata"], json.loads(Schema().to_json())
        sides = {key: {**side, **described.get(key, {})} for key, side in empty.items() if isinstance(side, dict)}
        try:
            return Schema.from_json(json.dumps({**described, **sides}))
        except ConfigError as error:
            raise Refusal(502, str(error)) from None

    async def scale(self, least: int, most: int) -> None:
        """Returns when spare workers are gone. TorchServe would wait for new ones on a thread that serves callers."""
        await self.api.manage("PUT", f"{self.path}?min_worker={least}&max_worker={most}", LOAD_SECONDS)

    def has_new_workers(self, found: Sequence[Registration]) -> bool:
        """Whether none of its workers is left. One that was restarted keeps its id and start time."""
        before = {worker[:2] for worker in self.servable.workers}
        return bool(before) and before.isdisjoint(worker[:2] for one in found for worker in one.workers)

    def update(self, found: Sequence[Registration]) -> None:
        """`found` is its own registration, or those of a workflow's nodes."""
        servable, before = self.servable, {worker.id: worker for worker in self.servable.workers}
        if self.has_new_workers(found):
            self._failed_by, self.is_being_revived = math.inf, False
        servable.workers = [worker for one in found for worker in one.workers]
        is_served = bool(found) and all(any(worker.is_ready for worker in one.workers) for one in found)
        servable.set_ready(is_served and not servable.is_switched_off)
        for worker in servable.workers:
            last = before.get(worker.id)
            has_failed = last and (last.is_ready or last.pid not in (None, worker.pid))
            self.note_failure(0 if has_failed else servable.settings.startup_timeout)
        if is_served or not servable.workers:
            self._failed_by = math.inf

    def note_failure(self, after: float = 0) -> None:
        self._failed_by = min(self._failed_by, time.monotonic() + after)

    def is_given_up(self) -> bool:
        """TorchServe tries a worker again for `maxRetryTimeoutInSec`, and then never.

        A description does not tell such a worker from one that is loading, and a slow load must not be cut short. So
        the time runs from the first sign of a failure: a worker that was ready and is not, or one with a new process.
        With no such sign, the worker first gets its `startupTimeout`.
        """
        return time.monotonic() > self._failed_by + self.retry_seconds and not self.servable.is_workflow

    async def _exchange(self, call: Call, target: str) -> Outcome:
        headers = [pair for pair in call.headers.items() if pair[0].lower() not in _NOT_SENT_ON]
        end_mark = secrets.token_hex(16)
        if not self.servable.is_workflow:  # every node would get these, with the last one's output as its body
            own = (END_MARK_HEADER, end_mark), (DIALECT_HEADER, call.dialect), (ROUTE_HEADER, call.route)
            headers += [pair for pair in own if pair[1]]
        settings = self.servable.settings
        patience = max(_LEAST_PATIENCE_SECONDS, settings.startup_timeout + settings.response_timeout)
        response = await self.api.request(INFERENCE, "POST", target, headers, call.body, patience)
        call.id = response.headers.get("x-request-id", call.id)  # the one that the handler saw
        for name in _NOT_SENT_BACK:
            response.headers.pop(name, None)
        if response.chunks is not None:
            return _MarkedStream(response, end_mark.encode(), self._streams)
        if response.status >= 400:
            _raise_if_frontends(response, call)
        return Reply(response.body, response.headers, response.status)

    def _target(self, call: Call, names_version: bool) -> str:
        """Every part is encoded, since TorchServe decodes a path before it splits it."""
        name = segment(self.name)
        if self.servable.is_workflow:
            return f"/wfpredict/{name}"
        if call.fields:  # only on this route does TorchServe turn them into fields of the row
            query = "&".join(f"{segment(key)}={segment(value.decode())}" for key, value in call.fields)
            return f"/models/{name}/invoke?{query}"
        rest = call.url_path.split("/") if call.url_path else []
        route = "explanations" if call.verb == EXPLAIN else "predictions"
        return "/".join([f"/{route}/{name}", *map(segment, [self.version, *rest] if names_version else [])])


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


class _MarkedStream(Stream):
    """TorchServe sends a handler's result as one more chunk, so the envelope marks it, and puts its status in it."""

    def __init__(self, response: Response, end_mark: bytes, open_streams: set[Stream]) -> None:
        super().__init__(response.status, response.headers)
        assert response.chunks is not None
        self._chunks, self._end_mark, self._open_streams = response.chunks, end_mark, open_streams
        open_streams.add(self)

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
        self._open_streams.discard(self)
