"""Serves TorchServe's batches for one loaded model: parses, batches and answers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._protocols.model import Model
from envelopes._schema.enforcement import conforming_inputs
from envelopes._tensors.errors import RequestError
from envelopes._tensors.limits import check_empty_shapes
from envelopes._worker import frontend_limits, shortcut
from envelopes._worker.batcher import Batcher, RunToEnd, grouped
from envelopes._worker.calls import HandleFunction, Job
from envelopes._worker.describing import description, schema_reply
from envelopes._worker.exchange import Exchange, exchanges_of
from envelopes._worker.faults import FAULTS, fault_reply
from envelopes._worker.plain_calls import PlainCalls
from envelopes._worker.reader import Reader
from envelopes._worker.row_calls import RowCalls
from envelopes._worker.sequences import SequenceHeaders
from envelopes._worker.tensor_calls import TensorCalls


class Service:
    """`handle` is a row handler's entry point, or what describes a tensor handler."""

    def __init__(
        self,
        model: Model,
        reader: Reader,
        calls: RowCalls | TensorCalls,
        handle: HandleFunction,
        context: Any,
        is_built_in: bool,
    ) -> None:
        """`is_built_in` says that no subclass of `Envelope` reads or writes messages in its own way."""
        config = context.model_yaml_config or {}
        self._model = model
        self._reader = reader
        self._calls = calls
        self._handle = handle
        self._plain_calls = PlainCalls(handle, model, calls.sharing)
        self._sequences = SequenceHeaders(context) if config.get("sequenceBatching") else None
        is_timed = not config.get("asyncCommunication")
        self._timeout = frontend_limits.response_timeout(config, context.manifest or {}) if is_timed else None
        self._job = (
            shortcut.Shortcut(self._long_job).job if is_built_in and shortcut.is_possible(model) else self._long_job
        )

    async def serve(self, rows: Sequence[Any], context: Any, run_to_end: RunToEnd | None) -> list[bytes]:
        model = self._model
        exchanges = exchanges_of(rows, context)
        batcher = Batcher(context, model.settings.retry_alone, run_to_end, self._timeout)
        jobs = []
        for exchange in exchanges:
            try:
                job = self._job(exchange)
                if job is not None:
                    jobs.append(job)
                elif exchange.headers.get(DIALECT_HEADER) == SCHEMA_QUERY:
                    exchange.answer(schema_reply(model))
                else:
                    exchange.answer(await description(exchange, self._handle, model, batcher))
            except FAULTS as error:
                fault = RequestError("the JSON is nested too deeply") if isinstance(error, RecursionError) else error
                exchange.carry_trace_headers()
                exchange.answer(fault_reply(fault, exchange))
                batcher.failed.append(exchange)
                batcher.release(exchange)
        for call in grouped(jobs, model.settings.max_call_rows):
            await batcher.call(call)
        if batcher.has_ever_streamed:
            for exchange in exchanges:
                exchange.mark_end()
        if batcher.failed:
            self._raise_if_unheard(batcher.failed[0], exchanges)
        return [exchange.body for exchange in exchanges]

    def _long_job(self, exchange: Exchange) -> Job | None:
        """None for a question about the model."""
        model, headers = self._model, exchange.headers
        if exchange.is_describe and (not exchange.row or headers.get(DIALECT_HEADER) == SCHEMA_QUERY):
            return None
        request = self._reader.request(exchange)
        if request is None:
            if not model.takes_rows:
                raise RequestError("the request is in no format that this model reads")
            return self._plain_calls.job(exchange)
        exchange.carry_trace_headers()
        if "describe" in headers:
            exchange.ignore_describe()
        if self._sequences is not None:
            self._sequences.apply(request.parameters, exchange)
        if len(request.inputs) > 1:  # the codecs have checked each alone
            check_empty_shapes({name: tensor.shape for name, tensor in request.inputs.items()}, model.settings)
        if model.takes.specs and request.rows is None:
            request = request._replace(inputs=conforming_inputs(request.inputs, model.takes))
        return self._calls.job(exchange, request)

    def _raise_if_unheard(self, failed: Exchange, exchanges: Sequence[Exchange]) -> None:
        """Workflows and TorchServe's own gRPC service take any reply for a success, unless the whole batch fails."""
        if all(exchange.is_workflow_step(self._model) or exchange.is_from_grpc() for exchange in exchanges):
            from ts.utils.util import PredictionException

            if len(exchanges) > 1:
                raise PredictionException("Prediction failed", 503)
            error = json.loads(failed.body)
            raise PredictionException(error.get("error") or error["message"], failed.status)
