"""The last step for a request in a dialect, whichever kind of handler served it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from envelopes._protocols import detect
from envelopes._protocols.model import Model
from envelopes._protocols.notes import NOTES
from envelopes._protocols.streams import EVENT_STREAM, HEADERS, StreamWriter
from envelopes._schema.enforcement import conforming_outputs
from envelopes._tensors.errors import LimitError
from envelopes._tensors.messages import Reply, Request, error_reply
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.calls import Job
from envelopes._worker.deadline import OutOfTime
from envelopes._worker.faults import fault_reply, handler_status_reply

FormatOutput = Callable[[Outputs[Tensor], Request], Reply]


class DialectCalls(ABC):
    def __init__(self, model: Model, format_output: FormatOutput) -> None:
        self._model = model
        self._format_output = format_output

    @abstractmethod
    def outputs(self, job: Job, part: Any) -> Outputs[Tensor]: ...

    def finish(self, job: Job, part: Any) -> None:
        exchange, model = job.exchange, self._model
        status = exchange.status
        if status >= 400:
            exchange.answer(handler_status_reply(status, part, exchange.status_phrase))
            return
        outputs = self.outputs(job, part)
        if model.gives.specs and not exchange.is_explain:
            outputs = conforming_outputs(outputs, model.gives)
        if not NOTES.isdisjoint(outputs) and not detect.reads_notes(job.request):
            outputs = Outputs({name: one for name, one in outputs.items() if name not in NOTES}, outputs.parameters)
        stream = self.stream_of(job)
        if stream is not None and stream.media_type == EVENT_STREAM and not exchange.has_streamed:
            reply = Reply(stream.piece(outputs) + stream.end(outputs), HEADERS[EVENT_STREAM])
        else:
            reply = self._format_output(outputs, job.request)
        check_reply_size(reply.body, model)
        exchange.answer(reply)

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply:
        if isinstance(error, OutOfTime):
            return error_reply(error.status, str(error))
        return fault_reply(error, job.exchange, getattr(job.request.reply_options, "id", ""), is_shared)

    def stream_of(self, job: Job) -> StreamWriter | None:
        return detect.stream(job.request, self._format_output)


def check_reply_size(body: bytes, model: Model) -> None:
    """TorchServe's own answer to an oversized reply is to kill the worker, and with it the whole batch."""
    limit = model.settings.max_response_bytes
    if limit is not None and len(body) > limit:
        raise reply_too_large(len(body), limit)


def reply_too_large(length: int, limit: int) -> LimitError:
    return LimitError(f"a reply of {length:,} bytes", "max_response_bytes, and TorchServe's max_response_size", limit)
