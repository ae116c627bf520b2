"""Runs a tensor handler's generator. Its pieces leave one by one, or are joined for a caller who takes no stream."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from contextlib import closing
from typing import Any, NamedTuple

from envelopes._protocols import detect
from envelopes._protocols.model import Model
from envelopes._protocols.notes import NOTES
from envelopes._protocols.streams import EVENT_STREAM, HEADERS, StreamWriter
from envelopes._schema.enforcement import conforming_outputs
from envelopes._tensors.datatypes import bytes_array
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.messages import Reply
from envelopes._tensors.tensor import Outputs, Shape, Tensor, holds_json, trusted_tensor
from envelopes._worker.calls import Caller, Job
from envelopes._worker.outlet import CallerLeft
from envelopes._worker.replies import check_reply_size, reply_too_large
from envelopes._worker.tensor_results import as_tensors, by_name


class StreamEnd(NamedTuple):
    reply: Reply


class Receiver(ABC):
    def __init__(self, job: Job, model: Model, caller: Caller) -> None:
        self._job, self._model, self._caller = job, model, caller
        self._notes: dict[str, Tensor] = {}  # the last value of each

    def take(self, result: Any) -> None:
        self._check_on_caller()
        gives = self._model.gives
        outputs = as_tensors(by_name(result, gives), gives)
        for name in NOTES.intersection(outputs):
            note = outputs.pop(name)
            self._notes[name] = Tensor(name, note.numpy().copy())
        if outputs:
            self._take_outputs(outputs if self._job.exchange.is_explain else conforming_outputs(outputs, gives))

    async def wait_for_reader(self) -> None:
        await self._caller.wait_for_reader(self._job.exchange)

    def end(self) -> Any:
        self._check_on_caller()
        return self._result()

    @abstractmethod
    def _take_outputs(self, outputs: Outputs[Tensor]) -> None: ...

    @abstractmethod
    def _result(self) -> StreamEnd | Outputs[Tensor]: ...

    def _check_on_caller(self) -> None:
        exchange = self._job.exchange
        if self._caller.has_left(exchange):
            raise CallerLeft
        if exchange.status >= 400:
            refusal = RequestError(exchange.status_phrase or "the handler refused")
            refusal.status = exchange.status
            raise refusal


def receiver_for(job: Job, stream: StreamWriter | None, model: Model, caller: Caller, context: Any) -> Receiver:
    return _Joiner(job, model, caller) if stream is None else _Sender(job, model, caller, stream, context)


def drain(pieces: Generator[Any, None, Any] | AsyncGenerator[Any, None], receiver: Receiver) -> Any:
    """The receiver's result, or a coroutine that gives it."""
    if isinstance(pieces, AsyncGenerator):
        return _drain_in_turns(pieces, receiver)
    if asyncio._get_running_loop() is not None:
        return _drain_in_turns(_as_async(pieces), receiver)
    with closing(_with_returned(pieces)) as results:
        for result in results:
            receiver.take(result)
    return receiver.end()


async def _drain_in_turns(pieces: AsyncGenerator[Any, None], receiver: Receiver) -> Any:
    """Neither a slow reader nor a generator that never waits may hold up the calls beside this one."""
    try:
        await receiver.wait_for_reader()
        async for piece in pieces:
            receiver.take(piece)
            await asyncio.sleep(0)
            await receiver.wait_for_reader()
    finally:
        await pieces.aclose()
    return receiver.end()


async def _as_async(pieces: Generator[Any, None, Any]) -> AsyncGenerator[Any, None]:
    with closing(_with_returned(pieces)) as results:
        for result in results:
            yield result


def _with_returned(pieces: Generator[Any, None, Any]) -> Generator[Any, None, None]:
    """A method that yields on one branch may `return outputs` on another."""
    returned = yield from pieces
    if returned is not None:
        yield returned


class _Sender(Receiver):
    def __init__(self, job: Job, model: Model, caller: Caller, stream: StreamWriter, context: Any) -> None:
        super().__init__(job, model, caller)
        self._stream, self._context = stream, context

    def _take_outputs(self, outputs: Outputs[Tensor]) -> None:
        from ts.handler_utils.utils import send_intermediate_predict_response

        exchange, media_type = self._job.exchange, self._stream.media_type
        if chunk := self._stream.piece(outputs):
            check_reply_size(chunk, self._model)
            exchange.answer(Reply(b"", HEADERS[media_type]))
            exchange.has_sent_event = media_type == EVENT_STREAM
            send_intermediate_predict_response([chunk], {0: exchange.id}, "Piece", 200, self._context)

    def _result(self) -> StreamEnd | Outputs[Tensor]:
        if self._stream.media_type != EVENT_STREAM and not self._job.exchange.has_streamed:
            return Outputs({})  # a gRPC caller needs one message at least
        body = self._stream.end(self._notes)
        check_reply_size(body, self._model)
        return StreamEnd(Reply(body, HEADERS[self._stream.media_type]))


class _Joiner(Receiver):
    """Adds each element of a piece to the same element of those before it."""

    def __init__(self, job: Job, model: Model, caller: Caller) -> None:
        super().__init__(job, model, caller)
        self._wanted = detect.wanted_outputs(job.request)
        self._texts: dict[str, tuple[Shape, list[bytearray]]] = {}
        self._parameters: dict[str, Any] = {}
        self._given: dict[str, None] = {}  # the names of all outputs, wanted or not
        self._length = 0

    def _take_outputs(self, outputs: Outputs[Tensor]) -> None:
        self._parameters.update(outputs.parameters)
        self._given.update(dict.fromkeys(outputs))
        for name, tensor in outputs.items():
            if self._wanted and name not in self._wanted:
                continue
            if tensor.datatype != "BYTES" or holds_json(tensor):
                raise self._refusal(name)
            _, texts = self._texts.setdefault(name, (tensor.shape, [bytearray() for _ in range(tensor.size)]))
            if len(texts) != tensor.size:
                raise self._refusal(name)
            for text, element in zip(texts, tensor.numpy().flat):
                text += element
                self._length += len(element)
        limit = self._model.settings.max_response_bytes
        if limit is not None and self._length > limit:
            raise reply_too_large(self._length, limit)

    def _result(self) -> Outputs[Tensor]:
        outputs: Outputs[Tensor] = Outputs(self._notes, self._parameters)
        if not self._given:
            self._take_empty_texts()
        for name in self._wanted:
            if name not in self._texts:
                raise RequestError(f"output {quote(name)} is unknown; the model gave {quote(list(self._given))}")
        for name, (shape, texts) in self._texts.items():
            try:
                outputs[name] = trusted_tensor(
                    name, bytes_array([one.decode().encode() for one in texts], shape), "BYTES"
                )
            except UnicodeDecodeError:
                raise self._refusal(name) from None
        return outputs

    def _take_empty_texts(self) -> None:
        """No pieces join into an empty text, where the schema or the route says that the output is one."""
        names = [spec.name for spec in self._model.gives.specs if spec.datatype == "BYTES"]
        if not names and detect.reads_notes(self._job.request):
            names = self._wanted
        if not names:
            raise ResultError("the handler yielded no outputs")
        self._take_outputs(Outputs({name: Tensor(name, [b""] * self._job.size) for name in names}))

    def _refusal(self, name: str) -> RequestError:
        return RequestError(
            f"the model streams its output {quote(name)}, and only the pieces of a text can be joined into one reply; "
            f"call /v2/models/{self._model.name}/infer with the header Accept: {EVENT_STREAM}, or ModelStreamInfer"
        )
