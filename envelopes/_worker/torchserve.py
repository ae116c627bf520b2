"""The plugin's way into the batcher: makes calls of TorchServe's rows, and its results of their replies."""

from __future__ import annotations

import copy
import inspect
import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

from ts.context import RequestProcessor

from envelopes._protocols.call import (
    DESCRIBE,
    EXPLAIN,
    PROTOCOL_ROUTE,
    SAGEMAKER_ROUTE,
    SCHEMA,
    TORCHSERVE_ROUTE,
    WORKFLOW_ROUTE,
)
from envelopes._protocols.detect import DIALECT_HEADER, END_MARK_HEADER, ROUTE_HEADER, SCHEMA_QUERY
from envelopes._tensors.messages import Decoded, Reply
from envelopes._worker.batcher import Batcher, run_through
from envelopes._worker.call import STREAM_HEADER, Field, Frontend, WorkerCall, ascii_line
from envelopes._worker.context import Socket
from envelopes._worker.faults import OutOfTime
from envelopes._worker.java_limits import response_timeout

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_SLOWDOWN = 1.25
_USABLE_SHARE = 0.95  # TorchServe's clock starts before ours, and stops after it


class RowsCall(WorkerCall):
    """TorchServe tells the verb and the route by headers. `envelopes-dialect` is a caller's or our server's."""

    def __init__(self, id: str, row: Any, processor: Any, is_workflow_node: bool = False) -> None:
        sent = processor.get_request_properties()  # beside the headers, this holds a dict for each field
        lowered = {name.lower(): value for name, value in sent.items() if type(value) is str}
        self.id = id
        self.headers = self._request_header = sent
        self.lowered = lowered
        self.content_type = lowered.get("content-type", "")
        self.content = row["body"] if "body" in row else row.get("data")
        self._response_header = processor.get_response_headers()
        self._status_code, self._reason_phrase = processor._status_code, processor._reason_phrase
        self.row = row
        self.processor = processor
        if self.content is None and ("body" in row or "data" in row):
            self.content = Decoded(None)
        if type(processor) is not RequestProcessor and isinstance(processor, WorkerCall):  # see `Host`
            self.verb, self.dialect, self.route = processor.verb, processor.dialect, processor.route
            self.url_path, self.form = processor.url_path, processor.form
            return
        self.dialect = lowered.get(DIALECT_HEADER, "")
        explain = sent.get("explain")  # handlers read these in lower case only, so a caller's `Explain` must not count
        if (route := lowered.get(ROUTE_HEADER)) in (PROTOCOL_ROUTE, SAGEMAKER_ROUTE):
            self.route = route
        elif type(sent.get("url_path")) is str:
            self.route, self.url_path = TORCHSERVE_ROUTE, sent["url_path"]
        elif type(explain) is not str:
            self.route = WORKFLOW_ROUTE if is_workflow_node else SAGEMAKER_ROUTE
        if sent.get("describe") == "True" and (not row or self.dialect == SCHEMA_QUERY):
            self.verb = SCHEMA if self.dialect == SCHEMA_QUERY else DESCRIBE
        elif explain == "True":
            self.verb = EXPLAIN

    @cached_property
    def form(self) -> list[Field]:
        """Java sends every field, and `predict` of TorchServe's service, which is one of our callers, holds them."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "predict" and frame.f_globals["__name__"] in ("ts.service", "ts.async_service"):
                for row, sent in zip(frame.f_locals["input_batch"], frame.f_locals["batch"]):
                    if row is self.row:
                        return [(one["name"], one["contentType"], one["value"]) for one in sent["parameters"]]
            frame = frame.f_back
        return [(name, self.field_type(name), value) for name, value in self.row.items()]

    @property
    def takes_any_reply_for_success(self) -> bool:
        """As a workflow does, and TorchServe's own gRPC service, which sends no headers and no content types."""
        if isinstance(self.processor, WorkerCall):
            return False
        is_grpc = not self.lowered and bool(self.row) and not any(map(self.field_type, self.row))
        return is_grpc or self.route == WORKFLOW_ROUTE

    def hand_back(self) -> bytes:
        """Leaves the reply's status and headers where TorchServe looks for them, and gives its body."""
        body, headers, status = self.reply or Reply(b"", {}, 503)
        if status == 200 and not self._response_header and self._reason_phrase is None:
            self._response_header.update(headers)
            self.processor.report_status(200, None if self.keeps_phrase else "OK")
            return body
        has_streamed = self.is_in_stream and STREAM_HEADER in self._response_header
        self._response_header.clear()
        self._response_header.update(headers)
        phrase = self._reason_phrase if self.keeps_phrase else _PHRASES.get(status, "Error")
        self.processor.report_status(status, ascii_line(str(phrase)) if self.keeps_phrase and phrase else phrase)
        # Java passes on neither a stream's last status nor where its last body starts, so the body says both.
        if has_streamed and (mark := self.lowered.get(END_MARK_HEADER)):
            own_headers = {name: value for name, value in headers.items() if name != STREAM_HEADER}
            return f"{mark}{json.dumps({'status': status, 'headers': own_headers})}\n".encode() + body
        return body


class TorchServe(Frontend):
    """The Java frontend, for one batch. It hears of no reply until all are ready.

    It allows one `responseTimeout` for the whole batch, since it expects one run. We make more, for calls that cannot
    share one and after a joined one fails. Were they to overrun, it would kill the worker and fail every call, the
    finished ones too. So a further run starts only if one somewhat slower than the slowest so far would still fit.
    """

    def __init__(self, context: Any, timeout: float | None) -> None:
        self._context = context
        self._socket: Any = getattr(context, "cl_socket", None)
        self._seconds = timeout and timeout * _USABLE_SHARE
        self._started = time.monotonic()
        self._run_started: float | None = None
        self._slowest = 0.0

    def begin(self, calls: Sequence[WorkerCall]) -> None:
        now = time.monotonic()
        if self._seconds and self._run_started is not None:
            self._slowest = max(self._slowest, now - self._run_started)
            if now + _SLOWDOWN * self._slowest > self._started + self._seconds:
                raise OutOfTime
        self._run_started = now

    def has_left(self, call: RowsCall) -> bool:
        return type(self._socket) is Socket and self._socket.frontend.has_left(call.processor)

    def send_chunk(self, call: RowsCall, chunk: Reply) -> None:
        from ts.protocol.otf_message_handler import create_predict_response

        context = copy.copy(self._context)
        context.request_processor = [call]
        call.set_response((chunk.status, _PHRASES.get(chunk.status), dict(chunk.headers)))
        if frame := create_predict_response([chunk.body], {0: call.id}, "Piece", 200, context, True):
            self.send_frame(frame, [call])  # under torchrun, only the first rank has one

    def send_frame(self, frame: bytes, calls: Sequence[WorkerCall]) -> None:
        now = time.monotonic()  # TorchServe waits anew after each chunk
        self._slowest = max(self._slowest, now - (self._run_started or now))
        self._started = self._run_started = now
        self._socket.sendall(frame)


class EntryPoint:
    """What TorchServe calls with a batch: it gives a body for each row, or in an async worker a coroutine that does."""

    def __init__(self, batcher: Batcher, context: Any) -> None:
        manifest = context.manifest or {}
        self._batcher = batcher
        self._timeout = None if batcher.contexts else response_timeout(context.model_yaml_config or {}, manifest)
        self._is_workflow_node = _is_workflow_node(context.model_name, manifest)

    def __call__(self, rows: Sequence[Any], context: Any) -> Any:
        ids, processors = context.request_ids, context.request_processor
        calls = [
            RowsCall(ids.get(index, "") if ids else "", row, processors[index], self._is_workflow_node)
            for index, row in enumerate(rows)
        ]
        frontend, socket = TorchServe(context, self._timeout), getattr(context, "cl_socket", None)
        work = self._batcher.serve(calls, context, frontend)
        if self._batcher.contexts is not None:
            return _bodies_after(work, calls)
        try:
            run_through(work)
        finally:
            context.request_ids, context.request_processor, context.cl_socket = ids, processors, socket
            if context.metrics is not None:
                context.metrics.request_ids = ids
        return _bodies(calls)


async def _bodies_after(work: Any, calls: Sequence[RowsCall]) -> list[bytes]:
    await work
    return _bodies(calls)


def _bodies(calls: Sequence[RowsCall]) -> list[bytes]:
    if calls and calls[0].route != PROTOCOL_ROUTE and all(call.takes_any_reply_for_success for call in calls):
        if failures := [call.reply for call in calls if call.has_failed and call.reply]:
            from ts.utils.util import PredictionException  # only a whole batch can fail for them

            if len(calls) > 1:
                raise PredictionException("Prediction failed", 503)
            error = failures[0].json()
            raise PredictionException(error.get("error") or error["message"], failures[0].status)
    return [call.hand_back() for call in calls]


def _is_workflow_node(name: str, manifest: Mapping[str, Any]) -> bool:
    """TorchServe names a node `workflow__node`: not its archive's name, unless it made the archive too."""
    is_users_name = "archiverVersion" in manifest and manifest["model"].get("modelName") == name
    return "__" in name and not is_users_name
