"""A call inside a worker, and the frontend that brought it."""

from __future__ import annotations

import asyncio
import io
import json
import re
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ts.context import RequestProcessor

from envelopes._protocols.call import DESCRIBE, EXPLAIN, PROTOCOL_ROUTE, SCHEMA, TORCHSERVE_ROUTE, Call
from envelopes._protocols.layouts import Layout
from envelopes._protocols.streams import as_error_event
from envelopes._protocols.text.names import in_protocol
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import EMPTY, JSON, TRACE_HEADERS, Body, Reply, Request
from envelopes._tensors.torchserve_errors import torchserve_error

Field = tuple[str, str, Any]  # of a row: its name, its content type and its value
Response = tuple[Any, Any, dict[Any, Any]]  # what a handler has set: a status, its phrase, and headers

STREAM_HEADER = "ts_stream_next"  # TorchServe's package puts it on a response when a chunk is sent

_FRAMING_HEADERS = frozenset({"content-type", "content-length", "content-encoding", "transfer-encoding"})
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class WorkerCall(Call, RequestProcessor):  # type: ignore[misc]
    """It stands in a handler's context as TorchServe's `RequestProcessor` does.

    The row, and the headers that TorchServe would have added, are made only if a handler asks for them.
    """

    decodes = False  # TorchServe's decode_input_request

    # What the batcher makes of it. Calls of equal `key` may be joined; those without one never are.
    handler: Any  # a `HandlerCalls`
    layout: Layout | None = None
    reply_id = ""  # with a layout
    payload: Any = None
    row_count = 1
    key: Hashable | None = None
    is_on_trial = False  # the handler may get it again, so it must get a copy
    task: asyncio.Task[Any] | None = None  # while an async handler that may be cancelled runs it

    is_in_stream = False  # a chunk has left for it, or for a call that it is joined with
    stream_type = ""  # of the pieces that a tensor handler has sent it
    reply: Reply | None = None
    has_failed = False  # with a reply of ours, rather than by a status that the handler set
    keeps_phrase = False

    _status_code: Any = 200
    _reason_phrase: Any = None
    _echoed: Mapping[str, str] = EMPTY

    def __init__(self, id: str, headers: dict[str, str], content_type: str, content: Any) -> None:
        self.id = id
        self.headers = headers
        self.lowered = {name.lower(): value for name, value in headers.items()}
        self.content_type = content_type
        self.content = content  # None if it has no body
        self._response_header: dict[Any, Any] = {}

    @cached_property
    def request(self) -> Request:
        """The batcher sets this, unless a layout has read the call."""
        return Request() if self.layout is None else self.layout.request(self.reply_id)

    @cached_property
    def form(self) -> list[Field]:
        """The row's fields. Unlike the row, this keeps every value of a field that was sent more than once."""
        media_type = self.content_type.partition(";")[0].strip()
        return [] if self.content is None else [("body", media_type, bytearray(self.content))]

    @cached_property
    def row(self) -> dict[str, Any]:
        return {name: decoded(kind, value) if self.decodes else value for name, kind, value in self.form}

    @cached_property
    def _request_header(self) -> dict[str, Any]:
        return {name: {"content-type": kind} for name, kind, _ in self.form} | self.headers | self.route_headers

    @property
    def route_headers(self) -> dict[str, str]:
        """Those by which TorchServe tells a handler the verb and the route."""
        if self.verb in (DESCRIBE, SCHEMA):
            return {"describe": "True"}
        explain = {"explain": str(self.verb == EXPLAIN)}
        if self.route == TORCHSERVE_ROUTE:
            return {**explain, "url_path": self.url_path}
        return explain if self.route == PROTOCOL_ROUTE else {}

    def field_type(self, name: str) -> str:
        described = self._request_header.get(name)
        return str(described.get("content-type") or "") if isinstance(described, dict) else ""

    @property
    def name_in_log(self) -> str:
        callers = self.lowered.get("x-request-id", self.id)
        return self.id if callers == self.id else f"{self.id} (x-request-id {quote(callers)})"

    @property
    def has_streamed(self) -> bool:
        return bool(self.stream_type) or STREAM_HEADER in self._response_header

    @property
    def status(self) -> int:
        status = self._status_code
        return int(status) if isinstance(status, int) and 200 <= status <= 599 else 200 if status is None else 500

    @property
    def response(self) -> Response:
        return self._status_code, self._reason_phrase, dict(self._response_header)

    def set_response(self, response: Response | None = None) -> None:
        """None drops whatever the handler has set."""
        self._status_code, self._reason_phrase, headers = response or (200, None, self._echoed)
        self._response_header.clear()
        self._response_header.update(headers)

    def carry_trace_headers(self) -> None:
        """Lets the handler find them in lower case, and puts them on the response before a chunk can leave."""
        self._echoed = {name: self.lowered[name] for name in TRACE_HEADERS if name in self.lowered}
        if self._echoed:
            self._request_header.update(self._echoed)
            self._response_header.update(self._echoed)

    def outgoing(self, reply: Reply) -> Reply:
        """A dialect's reply, with the status and headers that the handler has set."""
        if reply.status >= 400:
            reply = in_protocol(reply, self.dialect)
            reply = as_error_event(reply) if self.stream_type.startswith("text/event-stream") else reply
        elif self._status_code == 200 and not self._response_header:
            return reply
        headers = {**self._clean_headers(_FRAMING_HEADERS), **reply.headers}
        return Reply(reply.body, headers, self.status if reply.status == 200 else reply.status)

    def handlers_own(self, body: bytes) -> Reply:
        self.keeps_phrase = True
        return Reply(body, self._clean_headers(frozenset()), self.status)

    def _clean_headers(self, dropped: frozenset[str]) -> dict[str, str]:
        """TorchServe's worker dies on a header that is no string, and miscounts a Content-Type that is not ASCII."""
        return {
            name: ascii_line(str(value)) if name == "content-type" else _CONTROL_CHARACTERS.sub(" ", str(value))
            for name, value in self._response_header.items()
            if isinstance(name, str) and _HEADER_NAME.fullmatch(name) and name.lower() not in dropped
        }


class CallerLeft(ConnectionError):
    """Stops a tensor handler's generator. It is never raised into a row handler, which TorchServe would not stop."""


class Frontend:
    """Whoever gave a worker its batch: the native engine, TorchServe, or as it stands here, a caller in this process.

    It is told of each run of the handler, and gets each chunk and reply as soon as that is ready.
    """

    is_warm_up = False

    def begin(self, calls: Sequence[Any]) -> None:
        """May raise `OutOfTime`."""

    def end(self, calls: Sequence[Any], error: BaseException | None) -> None: ...

    def has_left(self, call: Any) -> bool:
        return False

    def let_others_pass(self, calls: Sequence[Any]) -> None:
        """Serves batches that have come during this long run."""

    def send_chunk(self, call: Any, chunk: Reply) -> None: ...

    async def wait_for_reader(self, call: Any) -> None:
        """A stream on an event loop waits here before each chunk, so `send_chunk` must not block for it."""

    def send_reply(self, call: Any, reply: Reply) -> None:
        call.reply = call.reply or reply

    def send_frame(self, frame: bytes, calls: Sequence[Any]) -> None:
        """What a row handler streams is in TorchServe's worker protocol. Chunks that nobody waits for are dropped."""
        waiting = {call.id: call for call in calls if call.reply is None and not self.has_left(call)}
        for call_id, reply, is_chunk in _read_frame(frame):
            if call_id in waiting:
                (self.send_chunk if is_chunk else self.send_reply)(waiting[call_id], reply)

    def on_escape(self, error: Exception) -> None:
        """A handler with no envelope has raised, and so its whole batch is about to fail."""


def decoded(content_type: str, value: Body) -> Any:
    """What TorchServe makes of a value under `decode_input_request=true`. One that it cannot decode stays bytes."""
    try:
        if content_type == JSON:
            return json.loads(value.decode())
        return value.decode() if content_type.startswith("text") else value
    except (ValueError, RecursionError):
        return value


def ascii_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text).encode("ascii", "replace").decode()


def _read_frame(frame: bytes) -> Iterator[tuple[str, Reply, bool]]:
    """A frame whose own status is an error ends its calls."""
    stream = io.BytesIO(frame)

    def number() -> int:
        return int(struct.unpack("!i", stream.read(4))[0])

    def text() -> str:
        return stream.read(number()).decode()

    batch_status, message = number(), text()
    while (length := number()) >= 0:
        call_id, _, status, _ = stream.read(length).decode(), text(), number(), text()
        headers = {text(): text() for _ in range(number())}
        chunk = Reply(stream.read(number()), headers, status)
        yield call_id, chunk if batch_status == 200 else torchserve_error(batch_status, message), batch_status == 200
