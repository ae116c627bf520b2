"""Runs a tensor handler's generator. Its pieces leave one by one, or are joined for a caller who takes no stream."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from contextlib import closing
from typing import Any

from envelopes._protocols import detect
from envelopes._protocols.call import EXPLAIN
from envelopes._protocols.model import Model
from envelopes._protocols.notes import NOTES
from envelopes._protocols.streams import EVENT_STREAM, HEADERS, StreamWriter
from envelopes._schema.enforcement import conforming_outputs
from envelopes._tensors.datatypes import bytes_array
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.messages import Reply
from envelopes._tensors.tensor import Outputs, Shape, Tensor, holds_json, trusted_tensor
from envelopes._worker.call import CallerLeft, Frontend, WorkerCall
from envelopes._worker.tensor_results import as_tensors, by_name


class Receiver(ABC):
    def __init__(self, call: WorkerCall, model: Model, frontend: Frontend) -> None:
        self._call, self._model, self._frontend = call, model, frontend
        self._notes: dict[str, Tensor] = {}  # the last value of each

    def take(self, result: Any) -> None:
        self._check_on_caller()
        gives = self._model.gives
        outputs = as_tensors(by_name(result, gives), gives)
        for name in NOTES.intersection(outputs):
            note = outputs.pop(name)
            self._notes[name] = Tensor(name, note.numpy().copy())
        if outputs:
            self._take_outputs(outputs if self._call.verb == EXPLAIN else conforming_outputs(outputs, gives))

    async def wait_for_reader(self) -> None:
        await self._frontend.wait_for_reader(self._call)

    def end(self) -> Any:
        self._check_on_caller()
        return self._result()

    @abstractmethod
    def _take_outputs(self, outputs: Outputs[Tensor]) -> None: ...

    @abstractmethod
    def _result(self) -> Reply | Outputs[Tensor]: ...

    def _check_on_caller(self) -> None:
        call = self._call
        if self._frontend.has_left(call):
            raise CallerLeft
        if call.status >= 400:
            refusal = RequestError(call.get_response_status_phrase() or "the handler refused")
            refusal.status = call.status
            raise refusal


def receiver_for(call: WorkerCall, stream: StreamWriter | None, model: Model, frontend: Frontend) -> Receiver:
    return _Joiner(call, model, frontend) if stream is None else _Sender(call, model, frontend, stream)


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
    def __init__(self, call: WorkerCall, model: Model, frontend: Frontend, stream: StreamWriter) -> None:
        super().__init__(call, model, frontend)
        self._stream = stream

    def _take_outputs(self, outputs: Outputs[Tensor]) -> None:
        call = self._call
        if chunk := self._stream.piece(outputs):
            reply = call.outgoing(self._reply(chunk))
            call.is_in_stream, call.stream_type = True, self._stream.media_type
            self._frontend.send_chunk(call, reply)

    def _result(self) -> Reply | Outputs[Tensor]:
        if self._stream.media_type != EVENT_STREAM and not self._call.has_streamed:
            return Outputs({})  # a gRPC caller needs one message at least
        return self._reply(self._stream.end(self._notes))

    def _reply(self, body: bytes) -> Reply:
        self._call.handler.check_reply_size(len(body))
        media_type = self._stream.media_type
        return Reply(body, HEADERS.get(media_type) or {"content-type": media_type})


class _Joiner(Receiver):
    """Adds each element of a piece to the same element of those before it."""

    def __init__(self, call: WorkerCall, model: Model, frontend: Frontend) -> None:
        super().__init__(call, model, frontend)
        self._wanted = detect.wanted_outputs(call.request)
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
        self._call.handler.check_reply_size(self._length)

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
        if not names and detect.reads_notes(self._call.request):
            names = self._wanted
        if not names:
            raise ResultError("the handler yielded no outputs")
        self._take_outputs(Outputs({name: Tensor(name, [b""] * self._call.row_count) for name in names}))

    def _refusal(self, name: str) -> RequestError:
        return RequestError(
            f"the model streams its output {quote(name)}, and only the pieces of a text can be joined into one reply; "
            f"call /v2/models/{self._model.name}/infer with the header Accept: {EVENT_STREAM}, or ModelStreamInfer"
        )
