"""What the batcher asks of each kind of handler, and the last steps that the kinds have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Callable, Protocol

from envelopes._protocols import detect
from envelopes._protocols.call import EXPLAIN
from envelopes._protocols.model import Model
from envelopes._protocols.notes import NOTES
from envelopes._protocols.streams import EVENT_STREAM, HEADERS
from envelopes._schema.enforcement import conforming_outputs
from envelopes._tensors.errors import LimitError, ResultError
from envelopes._tensors.messages import Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.call import Frontend, WorkerCall
from envelopes._worker.faults import fault_reply, handler_status_reply
from envelopes._worker.sharing import Sharing

HandleFunction = Callable[[Any, Any], Any]  # takes the rows and the context
FormatOutput = Callable[[Outputs[Tensor], Request], Reply]


class WrongCount(ResultError):
    """The results cannot be matched with the rows or calls of the run."""


class NotShareable(Exception):
    """A joined run was not made, or its generator not started, so its calls run alone even without retries."""


class Runner(Protocol):
    """The batch, as the calls of a handler see it."""

    frontend: Frontend

    async def invoke(
        self, function: Callable[[Any], Any], calls: Sequence[WorkerCall], owners: Sequence[WorkerCall] = ()
    ) -> Any:
        """One run of the handler: a function of the context, in which index i is `owners[i]`, or else `calls[i]`."""

    def may_retry(self, call: WorkerCall) -> bool: ...


class HandlerCalls(ABC):
    may_be_checked = True  # by running joined calls again alone
    may_be_cancelled = False

    def __init__(self, model: Model, sharing: Sharing, format_output: FormatOutput) -> None:
        self.sharing = sharing
        self._model = model
        self._format_output = format_output
        self._reply_limit = model.settings.max_response_bytes or 2**62

    @abstractmethod
    def prepare(self, call: WorkerCall) -> None:
        """Sets its payload, its count of rows and its key, from its request."""

    @abstractmethod
    async def run(self, calls: Sequence[WorkerCall], batch: Runner) -> Sequence[Any]:
        """Runs the handler, and gives each call's part of the result. A joined run leaves the payloads untouched."""

    @abstractmethod
    def _outputs(self, call: WorkerCall, part: Any) -> Outputs[Tensor]: ...

    def answer(self, call: WorkerCall, part: Any) -> Reply:
        return self.reply(call, self.result(call, part))

    def result(self, call: WorkerCall, part: Any) -> Outputs[Tensor] | Reply:
        """A reply where the handler has refused the call, or has streamed."""
        if type(part) is Reply:
            return part
        if call._status_code != 200 and call.status >= 400:
            return handler_status_reply(call.status, part, call._reason_phrase)
        return self._outputs(call, part)

    def reply(self, call: WorkerCall, result: Outputs[Tensor] | Reply) -> Reply:
        return call.outgoing(self.written(call, result))

    def written(self, call: WorkerCall, result: Outputs[Tensor] | Reply) -> Reply:
        """Without the status and headers that the handler has set."""
        if isinstance(result, Reply):
            return result
        request, gives = call.request, self._model.gives
        if gives.specs and call.verb != EXPLAIN:
            result = conforming_outputs(result, gives)
        if not NOTES.isdisjoint(result) and not detect.reads_notes(request):
            result = Outputs({name: one for name, one in result.items() if name not in NOTES}, result.parameters)
        stream = detect.stream(request, self._format_output)
        if stream is not None and stream.media_type == EVENT_STREAM and not call.has_streamed:
            reply = Reply(stream.piece(result) + stream.end(result), HEADERS[EVENT_STREAM])
        else:
            reply = self._format_output(result, request)
        if len(reply.body) > self._reply_limit:
            self.check_reply_size(len(reply.body))
        return reply

    def failure(self, call: WorkerCall, error: BaseException, is_shared: bool) -> Reply:
        return fault_reply(error, call, is_shared)

    def check_reply_size(self, size: int) -> None:
        """TorchServe's own answer to an oversized reply is to kill the worker, and with it the whole batch."""
        if size > self._reply_limit:
            setting = "max_response_bytes, and TorchServe's max_response_size"
            raise LimitError(f"a reply of {size:,} bytes", setting, self._reply_limit)
