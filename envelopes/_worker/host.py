"""Runs a loaded handler's batches with no Java: for the native engine, `LocalModel`, `pack` and the warm-up."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ts.context import RequestProcessor

from envelopes._protocols import v2
from envelopes._protocols.model import Model
from envelopes._protocols.streams import V2_PIECES
from envelopes._tensors.errors import ConfigError, RequestError, ResultError
from envelopes._tensors.messages import Message, Reply, error_reply
from envelopes._worker.batcher import CALLER_LEFT, Batcher, Work, run_through
from envelopes._worker.call import STREAM_HEADER, Frontend, WorkerCall
from envelopes._worker.context import Socket, index, own_copy
from envelopes._worker.faults import logger, plain_fault_reply
from envelopes._worker.handler_calls import HandleFunction
from envelopes._worker.row_calls import checked_results, serialised
from envelopes._worker.torchserve import RowsCall


class Host:
    """Calls go straight to `batcher`. There is none where the handler has no envelope, or has code of its own
    around that, such as an override of `handle`. Then `entry_point` gets rows, as TorchServe's worker would give them.
    """

    def __init__(self, entry_point: HandleFunction, context: Any, batcher: Batcher | None) -> None:
        self.entry_point = entry_point
        self.context = context
        self.batcher = batcher
        self.is_async = bool((context.model_yaml_config or {}).get("asyncCommunication"))
        self.reports_time = False  # as TorchServe's metric PredictionTime

    async def serve(self, calls: Sequence[WorkerCall], frontend: Frontend) -> None:
        """In an async worker, several batches may be served at once."""
        context, started = own_copy(self.context) if self.is_async else self.context, time.perf_counter()
        if self.batcher is None:
            await self._serve_rows([call for call in calls if _has_a_row(call, frontend)], context, frontend)
        else:
            await self.batcher.serve(calls, context, frontend)
        if self.reports_time:
            index(context, calls, None)
            context.metrics.add_time("PredictionTime", round((time.perf_counter() - started) * 1000, 2))

    def run(self, calls: Sequence[WorkerCall], frontend: Frontend) -> None:
        """One batch, to its end."""
        work: Work = self.serve(calls, frontend)
        if self.is_async:
            asyncio.run(work)
        else:
            run_through(work)

    def ask(self, messages: Sequence[Message]) -> list[Reply]:
        """One batch, for a caller in this process. A reply's body starts with any chunks that were streamed."""
        calls, frontend = list(map(call_of, messages)), InProcess()
        self.run(calls, frontend)
        return [
            one.reply._replace(body=b"".join([*frontend.chunks[one], one.reply.body])) for one in calls if one.reply
        ]

    async def _serve_rows(self, calls: Sequence[WorkerCall], context: Any, frontend: Frontend) -> None:
        if not calls:
            return
        index(context, calls, Socket(frontend, calls))
        frontend.begin(calls)
        try:
            results = self.entry_point([call.row for call in calls], context)
            results = await results if self.is_async else results
        except Exception as error:
            frontend.end(calls, error)
            frontend.on_escape(error)
            _fail(calls, frontend, error)
            return
        frontend.end(calls, None)
        try:
            results = checked_results(results, len(calls))
        except ResultError as error:
            _fail(calls, frontend, error)
            return
        for position, (call, result) in enumerate(zip(calls, results)):
            try:
                # With continuous batching, this header tells the frontend whether to send the call again.
                is_last = context.stopping_criteria[position](result) if context.stopping_criteria else None
                if is_last is not None:
                    call.add_response_property(STREAM_HEADER, "false" if is_last else "true")
                elif call.get_response_headers().get(STREAM_HEADER) == "true":  # from a chunk that it sent itself
                    call.add_response_property(STREAM_HEADER, "false")
                if call.reply is None:
                    frontend.send_reply(call, call.handlers_own(serialised(result)))
            except Exception as error:
                _fail([call], frontend, error)


class InProcess(Frontend):
    def __init__(self) -> None:
        self.chunks: dict[WorkerCall, list[bytes]] = defaultdict(list)

    def send_chunk(self, call: WorkerCall, chunk: Reply) -> None:
        self.chunks[call].append(chunk.body)

    def on_escape(self, error: Exception) -> None:
        raise error


def call_of(message: Message) -> WorkerCall:
    """As it would come from TorchServe's route /predictions."""
    body = {"body": {"content-type": message.media_type}}
    processor = RequestProcessor({**body, "explain": "False", "url_path": "", **message.headers})
    return RowsCall(message.id or str(uuid.uuid4()), {"body": bytearray(message.body)}, processor)


def warm_up(host: Host, model: Model) -> None:
    """Runs a schema's example once at load, so that the first caller does not pay for lazy start-up."""
    example, context = model.schema.example, host.context
    # A sequence would count the example as a step, and an async worker's loop does not run yet.
    if not example or host.is_async or (context.model_yaml_config or {}).get("sequenceBatching"):
        return
    # Text goes as JSON, so that a row handler sees the `str` that callers will give it.
    is_text = model.takes.sample_kind != "bytes" and any(spec.datatype == "BYTES" for spec in model.takes.specs)
    body, headers = v2.write_request(example.values(), binary=not is_text, parameters={"binary_data_output": True})
    call = WorkerCall("warm-up", {**headers, "accept": V2_PIECES}, headers["content-type"], bytearray(body))
    call.dialect = "oip"
    kept, frontend = dict(vars(context)), Frontend()
    frontend.is_warm_up = True
    try:
        host.run([call], frontend)
    finally:
        vars(context).update(kept)
    if call.reply is not None and call.reply.status >= 400 and call.reply.body != CALLER_LEFT.body:  # a pipeline
        if "pt2" in (context.model_yaml_config or {}):  # torch compiles at the first call
            raise ConfigError(f"the model failed on its example, perhaps in torch.compile: {call.reply.body!r}")
        logger.warning("The schema's example failed in warm-up: %r", call.reply.body)


def _has_a_row(call: WorkerCall, frontend: Frontend) -> bool:
    try:
        return call.row is not None
    except RequestError as error:  # a damaged form
        frontend.send_reply(call, error_reply(error.status, str(error)))
        return False


def _fail(calls: Sequence[WorkerCall], frontend: Frontend, error: Exception) -> None:
    reply = plain_fault_reply(error, ", ".join(call.id for call in calls), is_shared=False)
    for call in calls:
        if call.reply is None:
            frontend.send_reply(call, reply)
