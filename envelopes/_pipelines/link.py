"""What carries a pipeline's call to its part, and the answer back."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, NamedTuple

from envelopes._client.answers import arrays_of, as_last_chunk, read_outputs
from envelopes._client.errors import ClientError
from envelopes._client.inputs import input_tensors, needs_schema, request_body
from envelopes._protocols.streams import V2_PIECES, read_pieces
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import PartRefusal, quote
from envelopes._tensors.messages import TRACE_HEADERS, Message, Reply, error_text
from envelopes._tensors.tensor import Outputs, Parameters
from envelopes._worker.call import WorkerCall

_END = object()


class Part(NamedTuple):
    name: str
    version: str

    def __str__(self) -> str:
        return quote(self.name) + (f" version {quote(self.version)}" if self.version else "")


class PartError(ClientError, PartRefusal):
    status: int

    def __init__(self, part: Part, status: int | None, message: str) -> None:
        # The caller has named a model that is there, so a 404 would mislead.
        super().__init__(status if status and status >= 400 and status != 404 else 503, f"the part {part}: {message}")

    def __str__(self) -> str:
        return self.message


class Order(NamedTuple):
    part: Part
    inputs: Any
    outputs: Sequence[str]
    parameters: Parameters
    request_id: str | None
    callers: Sequence[WorkerCall]  # those of the pipeline's run, on whose behalf it is made
    pipeline: str  # its name, if there are callers

    @property
    def headers(self) -> dict[str, str]:
        """A joined run carries none: the part's handler, and its log, would take all the rows for one caller's."""
        sent = self.callers[0].lowered if len(self.callers) == 1 else {}
        return {name: sent[name] for name in TRACE_HEADERS if name in sent}

    def request(self, takes: Callable[[Order], Signature], is_streamed: bool) -> tuple[bytes, Mapping[str, str]]:
        tensors = input_tensors(self.inputs, takes(self) if needs_schema(self.inputs) else Signature())
        body, headers = request_body(tensors, True, self.request_id, self.parameters, self.outputs)
        return body, {**self.headers, **headers, **({"accept": V2_PIECES} if is_streamed else {})}

    def answer(self, reply: Reply, is_chunk: bool = False) -> Outputs[Array]:
        if reply.status >= 400:
            raise PartError(self.part, reply.status, error_text(reply.status, reply.body))
        if is_chunk:
            raise PartError(self.part, 500, "it answers with a stream; call stream in place of infer")
        body = bytearray(reply.body) if type(reply.body) is bytes else reply.body  # so that the arrays are writable
        try:
            return arrays_of(read_outputs(Message(body, reply.headers), self.part.name))
        except ClientError as error:  # as from a handler whose envelope is off
            raise PartError(self.part, 500, error.message) from None

    def pieces(self, reply: Reply, is_chunk: bool, follows_chunks: bool) -> Iterator[Any]:
        """What `Client.stream` gives for a chunk, or for the reply that ends the stream."""
        if reply.status < 400 and reply.headers.get("content-type") == V2_PIECES:
            yield from (arrays_of(read_outputs(piece, self.part.name)) for piece in read_pieces(reply.body))
        elif is_chunk:
            yield bytes(reply.body)
        elif outputs := self.answer(reply):
            yield as_last_chunk(outputs) if follows_chunks else outputs


class Link(ABC):
    """Its async methods use a thread each, where a pool's might all be waiting."""

    @abstractmethod
    def infer(self, order: Order) -> Outputs[Array]: ...

    @abstractmethod
    def stream(self, order: Order) -> Generator[Any, None, None]: ...

    async def infer_async(self, order: Order) -> Outputs[Array]:
        thread = ThreadPoolExecutor(1)
        try:
            return await asyncio.wrap_future(thread.submit(self.infer, order))
        finally:
            thread.shutdown(wait=False)

    async def stream_async(self, order: Order) -> AsyncGenerator[Any, None]:
        thread, pieces = ThreadPoolExecutor(1), self.stream(order)
        try:
            while (piece := await asyncio.wrap_future(thread.submit(next, pieces, _END))) is not _END:
                yield piece
        finally:
            thread.submit(pieces.close)
            thread.shutdown(wait=False)
