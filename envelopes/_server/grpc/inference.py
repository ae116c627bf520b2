"""The methods that run a model: `ModelInfer`, `ModelStreamInfer` and `Predict`.

A worker that reads protobuf gets the request as it came, and its reply goes out as it is. For any other, the same
codecs translate here, to and from v2's binary form.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import orjson

from envelopes._archive import whole_number
from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols import tfserving_grpc, v2, v2_grpc
from envelopes._protocols.call import Call
from envelopes._protocols.model import Model
from envelopes._protocols.protobuf import messages
from envelopes._protocols.streams import V2_PIECES
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, write_frame
from envelopes._protocols.v2_grpc import MEDIA_TYPE, Routing
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._schema.schema import Schema
from envelopes._server.budget import SMALL_BYTES
from envelopes._server.data_plane import NOT_FOR_HANDLERS, SIGNATURE_NAME, DataPlane, tfserving_version
from envelopes._server.grpc.rpc import Received, Rpc, details
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import EnvelopeError, RequestError, quote
from envelopes._tensors.json_writer import write_json_with_nan
from envelopes._tensors.messages import OCTET_STREAM, Message, Reply, error_text
from envelopes._tensors.tensor import Outputs, Tensor

_Result = TypeVar("_Result")

_LENGTH_BYTES = 4
_THREADED_FROM = 1 << 20  # bytes; translating more would keep the loop from its probes
_MOST_BYTES_AHEAD = 4 << 20  # of the pieces that wait for an earlier request of their stream


class Inference:
    """One request, from its routing to its responses."""

    __slots__ = ("_is_translated", "dialect", "record", "routing", "rpc")

    def __init__(self, rpc: Rpc, record: RequestRecord, dialect: str, routing: Routing) -> None:
        self.rpc = rpc
        self.record = record
        self.dialect = dialect
        self.routing = routing
        self._is_translated = False

    async def ask(self, request: Received) -> Outcome:
        """Takes the parts out of `request`, so that they can go as soon as a worker has them."""
        routing, self.record.hold = self.routing, request.hold
        plane, wanted = self.rpc.plane, (self.record, routing.name, routing.version)
        admitted = await plane.admit(*wanted)
        servable = plane.choose(*wanted, routing.sequence_id) or admitted  # a sequence stays with its version
        if servable.reads_protobuf:
            outcome = self.submit(request.parts[:], request.size)
        else:
            outcome = self._submit_translated(*await _sparing_loop(request.size, self._translate, servable, request))
        request.parts.clear()
        return await outcome

    def submit(self, parts: Sequence[bytes], size: int) -> asyncio.Future[Outcome]:
        return self._submit(self.dialect, self._headers(), MEDIA_TYPE, parts, size)

    def is_protobuf(self, reply: Reply) -> bool:
        return reply.headers.get("content-type") == MEDIA_TYPE and not self._is_translated

    async def only_response(self, outcome: Outcome) -> bytes:
        self.rpc.send_back(self.record, outcome.headers)
        if not isinstance(outcome, Reply):
            outcome.close()
            raise Refusal(412, f"{self._servable} streams its answer; call it with ModelStreamInfer, or over HTTP")
        _raise_if_error(outcome)
        if self.is_protobuf(outcome):
            return outcome.body
        try:
            response = await _sparing_loop(len(outcome.body), v2.read_response, Message(outcome.body, outcome.headers))
        except RequestError as error:
            if self._servable.is_workflow:
                return await self._render(_as_bytes("output-0", outcome.body), len(outcome.body))
            message = f"{self._servable} did not answer in v2 ({error}); it must run behind an envelope"
            raise Refusal(500, message) from None
        return await self._render(response.outputs, len(outcome.body))

    async def responses(self, request: Received) -> AsyncGenerator[tuple[bytes, bool], None]:
        """Each with whether it is the last. A row handler's raw chunk is one BYTES element, named `chunk`."""
        outcome = await self.ask(request)
        if isinstance(outcome, Reply):
            yield await self.only_response(outcome), True
            return
        with contextlib.closing(outcome):
            self.rpc.send_back(self.record, outcome.headers)
            while (chunk := await outcome.read()) is not None:
                piece = Reply(chunk, outcome.headers, outcome.status)
                _raise_if_error(piece)
                yield chunk if self.is_protobuf(piece) else await self._render(_outputs_in(piece), len(chunk)), False
        last = outcome.last
        _raise_if_error(last)
        if last.body:
            try:
                response = await self.only_response(last)
            except Refusal:  # with no envelope, a handler's result is one more chunk
                yield await self._render(_as_bytes("chunk", last.body), len(last.body)), False
            else:
                yield response, True
                return
        yield await self._render(Outputs({}), 0), True

    async def kept(self, response: bytes) -> bytes | memoryview:
        """A large response counts against the budget until it has left, in place of its request."""
        if len(response) <= SMALL_BYTES:
            return response
        hold = self.record.hold = self.record.hold or self.rpc.new_hold("")
        return await hold.keep(response)

    @property
    def _servable(self) -> Servable:
        assert self.record.servable is not None
        return self.record.servable

    def _headers(self) -> dict[str, str]:
        """The call's metadata, which the handler sees as headers."""
        metadata = self.rpc.metadata
        if NOT_FOR_HANDLERS.isdisjoint(metadata):
            return dict(metadata)
        return {name: text for name, text in metadata.items() if name not in NOT_FOR_HANDLERS}

    def _submit(
        self, dialect: str, headers: dict[str, str], content_type: str, parts: Sequence[bytes], size: int
    ) -> asyncio.Future[Outcome]:
        routing, call = self.routing, Call(self.record.id, headers, content_type, parts, size)
        call.dialect, call.deadline = dialect, self.rpc.deadline
        call.sequence_id, call.sequence_start, call.sequence_end = routing[-3:]
        return self.rpc.plane.infer(self.record, routing.name, routing.version, call)

    def _submit_translated(self, body: bytes, headers: Mapping[str, str]) -> asyncio.Future[Outcome]:
        self._is_translated = True
        return self._submit("oip", {**self._headers(), **headers}, headers["content-type"], [body], len(body))

    def _translate(self, servable: Servable, request: Received) -> tuple[bytes, Mapping[str, str]]:
        codec = tfserving_grpc if self.dialect == tfserving_grpc.NAME else v2_grpc
        document, contents = codec.translate(b"".join(request.parts), UNLIMITED)
        if servable.is_workflow:  # its first node takes a plain body
            inputs = list(v2_grpc.read(document, contents, Model(settings=UNLIMITED)).inputs.values())
            if len(inputs) == 1 and inputs[0].datatype == "BYTES" and inputs[0].size == 1:
                return inputs[0].numpy().flat[0], {"content-type": OCTET_STREAM}
            return v2.write_request(inputs, binary=False)
        body, headers = write_frame(orjson.Fragment(write_json_with_nan(document)), contents)  # a parameter may be inf
        return body, {**headers, "accept": V2_PIECES} if self.dialect == v2_grpc.STREAM_NAME else headers

    async def _render(self, outputs: Outputs[Tensor], size: int) -> bytes:
        servable, schema = self._servable, Schema()
        if self.dialect == tfserving_grpc.NAME and any(tensor.shape == (1,) for tensor in outputs.values()):
            with contextlib.suppress(Refusal):  # a full queue must not cost an answer that is already here
                schema = await self.rpc.plane.engine.schema(servable)
        kind = tfserving_grpc.Answer if self.dialect == tfserving_grpc.NAME else v2_grpc.Answer
        request_id = self.routing.id or (self.record.call or self.record).id
        model = Model(servable.name, servable.version, schema=schema)
        return await _sparing_loop(size, kind(model, request_id, (), self.routing.is_raw).piece, outputs)


def infer_at_once(rpc: Rpc, request: Received) -> bool:
    assert rpc.record is not None
    parts, size, hold = request
    routing = v2_grpc.routing(parts, size)
    servable = rpc.plane.choose(rpc.record, routing.name, routing.version, routing.sequence_id)
    if servable is None or not servable.reads_protobuf or not servable.is_ready:
        return False
    inference = Inference(rpc, rpc.record, v2_grpc.NAME, routing)
    rpc.record.hold = hold
    rpc.work = inference.submit(parts, size)
    rpc.work.add_done_callback(partial(_answer_at_once, inference))
    return True


async def model_infer(rpc: Rpc) -> None:
    request = await rpc.read_one()
    assert rpc.record is not None
    inference = Inference(rpc, rpc.record, v2_grpc.NAME, v2_grpc.routing(request.parts, request.size))
    await _answer(inference, inference.ask(request))


async def predict(rpc: Rpc) -> None:
    request = await rpc.read_one()
    assert rpc.record is not None
    spec = tfserving_grpc.model_spec(request.parts)
    inference = Inference(rpc, rpc.record, tfserving_grpc.NAME, Routing(*wanted_model(spec)))
    if spec.signature_name not in ("", SIGNATURE_NAME):
        await rpc.plane.admit(rpc.record, *wanted_model(spec))
        raise RequestError(f'signature {quote(spec.signature_name)} is unknown; the model has "{SIGNATURE_NAME}"')
    response = await inference.kept(await inference.only_response(await inference.ask(request)))
    assert rpc.record.servable is not None
    spec = {**model_spec_of(rpc.record.servable), "signature_name": SIGNATURE_NAME}
    await rpc.write(response, messages().PredictResponse(model_spec=spec).SerializeToString())


async def model_stream_infer(rpc: Rpc) -> None:
    """Triton's streaming call. Its requests run together and are answered in order. An error ends only its own.

    A request of a sequence starts when the one before it in that sequence has been answered.
    """
    running: deque[tuple[asyncio.Task[None], str]] = deque()  # each with its sequence
    try:
        while (request := await rpc.read()) is not None:
            routing: Routing | EnvelopeError
            try:
                routing = v2_grpc.routing(request.parts, request.size)
            except EnvelopeError as error:
                routing = error
            while running and (running[0][0].done() or not _may_overlap(rpc.plane, routing, len(running))):
                await running[0][0]
                running.popleft()
            sequence = routing.sequence_id if isinstance(routing, Routing) else ""
            before = next((task for task, one in reversed(running) if one == sequence), None) if sequence else None
            turn = running[-1][0] if running else None
            running.append((asyncio.create_task(_answer_in_turn(rpc, request, routing, before, turn)), sequence))
            await asyncio.sleep(0)  # so that the queue's depth includes it
        if running:
            await running[-1][0]
    except EnvelopeError:
        if running:
            await running[-1][0]
        raise
    finally:
        for task, _ in running:
            task.cancel()


def wanted_model(spec: Any) -> tuple[str, str]:
    """The name and the version in TF-Serving's `ModelSpec`."""
    if not spec.name:
        raise RequestError("the request's model_spec must have a name")
    return spec.name, tfserving_version(str(spec.version.value), spec.version_label)


def model_spec_of(servable: Servable) -> dict[str, Any]:
    """A version that is no whole number is given as 0, which asks for the default."""
    return {"name": servable.name, "version": {"value": whole_number(servable.version) or 0}}


def _answer_at_once(inference: Inference, work: asyncio.Future[Outcome]) -> None:
    rpc = inference.rpc
    if work.cancelled():
        return
    outcome = None if work.exception() else work.result()
    if outcome is not None and not isinstance(outcome, Reply):
        outcome.close()  # this method takes no stream
    if rpc.is_over:
        return
    if type(outcome) is Reply and outcome.status < 400 and inference.is_protobuf(outcome):
        rpc.send_back(inference.record, outcome.headers)
        if rpc.answer_at_once(outcome.body):
            return
    rpc.run(_answer(inference, work))


async def _answer(inference: Inference, outcome: Any) -> None:
    response: Any = await inference.only_response(await outcome)
    del outcome
    if not inference.rpc.answer_at_once(response):
        response = await inference.kept(response)
        await inference.rpc.write(response)


def _may_overlap(plane: DataPlane, routing: Routing | EnvelopeError, running: int) -> bool:
    """A stream may keep the model's workers in full batches. It must not fill the queue, and have requests refused."""
    servable = plane.catalogue.lookup(routing.name, routing.version) if isinstance(routing, Routing) else None
    if servable is None:
        return False
    settings, depth = servable.settings, plane.engine.queue_depth(servable)
    most = 2 * settings.batch_size * max(1, len(servable.workers))
    return running < most and 2 * (running if depth is None else depth) < settings.queue_size


async def _answer_in_turn(
    rpc: Rpc,
    request: Received,
    routing: Routing | EnvelopeError,
    before: asyncio.Task[None] | None,
    turn: asyncio.Task[None] | None,
) -> None:
    """It starts after `before`, and writes after `turn`.

    Until then it gathers its pieces. Left unread, they would hold up a worker that an earlier request may need.
    """
    record, ahead, bytes_ahead = rpc.new_record(), deque[Any](), 0
    inference = Inference(
        rpc, record, v2_grpc.STREAM_NAME, routing if isinstance(routing, Routing) else Routing("", "")
    )

    async def write_all() -> None:
        if turn is not None and not turn.done():
            await asyncio.wait([turn])
        while ahead:
            await rpc.write(*ahead.popleft())

    try:
        try:
            if isinstance(routing, EnvelopeError):
                raise routing
            if before is not None:
                await asyncio.wait([before])
            async with contextlib.aclosing(inference.responses(request)) as responses:
                async for response, is_last in responses:
                    ahead.append(v2_grpc.streamed(await inference.kept(response) if is_last else response, is_last))
                    bytes_ahead += len(response)
                    del response
                    if not is_last and (turn is None or turn.done() or bytes_ahead > _MOST_BYTES_AHEAD):
                        await write_all()
            status = 200
        except Exception as error:
            fault = error if isinstance(error, EnvelopeError) else record.report_fault(error)
            empty = messages().ModelInferResponse(id=inference.routing.id).SerializeToString()
            ahead.append(v2_grpc.streamed(empty, True, details(fault)))
            status = fault.status
        await write_all()
        record.status = status
    finally:
        rpc.release(request.hold)
        rpc.release(record.hold)
        rpc.plane.observe(record)


async def _sparing_loop(size: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    return work(*arguments) if size < _THREADED_FROM else await asyncio.to_thread(work, *arguments)


def _raise_if_error(reply: Reply) -> None:
    if reply.status >= 400:
        raise Refusal(reply.status, error_text(reply.status, reply.body))


def _outputs_in(piece: Reply) -> Outputs[Tensor]:
    if piece.headers.get("content-type") != V2_PIECES:
        return _as_bytes("chunk", piece.body)
    json_length = int.from_bytes(piece.body[:_LENGTH_BYTES], "big")
    return v2.read_response(Message(piece.body[_LENGTH_BYTES:], {JSON_LENGTH_HEADER: str(json_length)})).outputs


def _as_bytes(name: str, data: bytes) -> Outputs[Tensor]:
    return Outputs({name: Tensor(name, data)})
