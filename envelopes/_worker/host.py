"""Loads a handler and runs its batches as TorchServe's worker does: for the native engine, `LocalModel` and `pack`."""

from __future__ import annotations

import asyncio
import copy
import time
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

import ts
from ts.context import RequestProcessor

from envelopes._tensors.errors import ResultError
from envelopes._tensors.messages import Body, Message, Reply
from envelopes._tensors.torchserve_errors import torchserve_error
from envelopes._worker.calls import HandleFunction
from envelopes._worker.faults import plain_fault_reply
from envelopes._worker.outlet import CallerLeft, HostSocket, Outlet
from envelopes._worker.plain_calls import checked_results, decoded, serialised

Field = tuple[str, str, Body]  # a row's key, its content type and its value

DEFAULT_METRICS_CONFIG = Path(ts.__file__).parent / "configs" / "metrics.yaml"

_PREDICTIONS_ROUTE = {"explain": "False", "url_path": ""}  # what TorchServe adds to the headers there


class HostedRequest(RequestProcessor):  # type: ignore[misc]
    """One request: its row, the part of the context that is about it, and in the end its reply.

    `fields` keeps what the row cannot: every value of a form field that was sent more than once.
    """

    slot = -1  # the outlet's own
    reply: Reply | None = None

    def __init__(self, id: str, headers: Mapping[str, str], fields: Sequence[Field], decodes: bool = False) -> None:
        self.id = id
        self.fields = fields
        self.chunks: list[bytes] = []
        self.row: dict[str, Any] = {}
        described: dict[str, Any] = {}
        for name, content_type, value in fields:
            self.row[name] = decoded(content_type, value) if decodes else value
            described[name] = {"content-type": content_type}
        described.update(headers)
        RequestProcessor.__init__(self, described)

    def answer(self, body: bytes, outlet: Outlet) -> None:
        """With the status and headers that are on the context."""
        status = self.get_response_status_code()
        self.settle(Reply(body, self.get_response_headers(), 200 if status is None else status), outlet)

    def settle(self, reply: Reply, outlet: Outlet) -> None:
        if self.reply is None:
            self.reply = reply
            outlet.send_reply(self, reply)


class Host:
    """`is_direct` says that `entry_point` is our envelope's, with no code of the user's around it.

    Only then may an answer leave before its batch is done, since such code could still change it.
    """

    def __init__(self, entry_point: HandleFunction, context: Any, is_direct: bool = False) -> None:
        self.entry_point = entry_point
        self.context = context
        self.is_async = bool((context.model_yaml_config or {}).get("asyncCommunication"))
        self.is_direct = is_direct
        self.reports_time = False  # as TorchServe's metric PredictionTime

    def run(self, requests: Sequence[HostedRequest], outlet: Outlet) -> Coroutine[Any, Any, None] | None:
        """Settles every request. An async model's batch is a coroutine, and several may run at once."""
        if self.is_async:
            return self._run_async(requests, outlet)
        started = self._begin(self.context, requests, outlet)
        try:
            results = self.entry_point([request.row for request in requests], self.context)
        except Exception as error:
            self._fail(requests, outlet, error)
        else:
            self._finish(self.context, requests, outlet, results, started)
        return None

    async def _run_async(self, requests: Sequence[HostedRequest], outlet: Outlet) -> None:
        context = copy.copy(self.context)
        context.metrics = copy.copy(context.metrics)
        started = self._begin(context, requests, outlet)
        try:
            results = await self.entry_point([request.row for request in requests], context)
        except Exception as error:
            self._fail(requests, outlet, error)
        else:
            self._finish(context, requests, outlet, results, started)

    def ask(self, messages: Sequence[Message]) -> list[Reply]:
        """One batch, for a caller in this process. A reply's body starts with any chunks that were streamed."""
        requests = [
            HostedRequest(
                one.id or str(uuid.uuid4()),
                {**_PREDICTIONS_ROUTE, **one.headers},
                [("body", one.media_type, bytearray(one.body))],
            )
            for one in messages
        ]
        if batch := self.run(requests, _Raising()):
            asyncio.run(batch)
        return [
            request.reply._replace(body=b"".join([*request.chunks, request.reply.body]))
            for request in requests
            if request.reply is not None
        ]

    def _begin(self, context: Any, requests: Sequence[HostedRequest], outlet: Outlet) -> float:
        context.request_ids = {index: request.id for index, request in enumerate(requests)}
        context.request_processor = list(requests)
        context.cl_socket = HostSocket(outlet, requests, self.is_direct)
        if context.metrics is not None:
            context.metrics.request_ids = context.request_ids
        if not self.is_direct:
            outlet.begin_call(requests)
        return time.perf_counter()

    def _finish(
        self, context: Any, requests: Sequence[HostedRequest], outlet: Outlet, results: Any, started: float
    ) -> None:
        if not self.is_direct:
            outlet.end_call(requests, None)
        if self.reports_time:
            context.metrics.add_time("PredictionTime", round((time.perf_counter() - started) * 1000, 2))
        try:
            results = checked_results(results, len(requests))
        except ResultError as error:
            _settle_all(requests, outlet, error)
            return
        for request, result in zip(requests, results):
            if request.reply is None:
                try:
                    request.answer(serialised(result), outlet)
                except ResultError as error:
                    _settle_all([request], outlet, error)

    def _fail(self, requests: Sequence[HostedRequest], outlet: Outlet, error: Exception) -> None:
        if not self.is_direct:
            outlet.end_call(requests, error)
        outlet.on_escape(error)
        _settle_all(requests, outlet, error)


class _Raising(Outlet):
    def on_escape(self, error: Exception) -> None:
        raise error


def _settle_all(requests: Sequence[HostedRequest], outlet: Outlet, error: Exception) -> None:
    if isinstance(error, CallerLeft):
        reply = torchserve_error(503, "Prediction failed")
    else:
        reply = plain_fault_reply(error, ", ".join(request.id for request in requests), is_shared=False)
    for request in requests:
        request.settle(reply, outlet)
