"""The gRPC server in memory, with a client that may send any bytes, and a clock that moves only when it is told to.

Its models echo, through the real codecs. `held` answers only on `release`, and `translated` reads no protobuf.
"""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote

import ngh2
from google.protobuf.unknown_fields import UnknownFieldSet

from envelopes._engine.catalogue import Catalogue
from envelopes._engine.plan import ModelSettings
from envelopes._engine.servable import Servable
from envelopes._protocols import detect, protobuf, v2_grpc
from envelopes._protocols.model import Model
from envelopes._schema.schema import Schema
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.grpc.http2 import Connection
from envelopes._server.grpc.rpc import Rpc
from envelopes._server.grpc.services import METHODS
from envelopes._tensors.errors import EnvelopeError, RequestError
from envelopes._tensors.messages import Message, error_reply
from envelopes._tensors.tensor import Outputs

INFER, STREAM = (f"/inference.GRPCInferenceService/{name}".encode() for name in ("ModelInfer", "ModelStreamInfer"))
OK, INVALID, DEADLINE, EXHAUSTED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE = 0, 3, 4, 8, 12, 13, 14
MAX_BYTES, STALL, KEEP_ALIVE = 2 << 20, 10, 100

messages = protobuf.messages()


def request(model="echo", data=b"abcd", **fields):
    inputs = [{"name": "x", "datatype": "UINT8", "shape": [len(data)]}]
    sent = messages.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[data], **fields)
    return sent.SerializeToString()


def framed(message, is_compressed=False):
    return bytes([is_compressed]) + len(message).to_bytes(4, "big") + message


class Engine:
    def __init__(self):
        self.catalogue, self.held = Catalogue(), []
        for name in ("echo", "held", "translated"):
            self.catalogue.add(servable := Servable(name, "1"))
            servable.is_ready, servable.reads_protobuf = True, name != "translated"
            servable.settings = ModelSettings(batch_size=4)

    def infer(self, servable, call):
        headers = {**call.headers, "content-type": call.content_type}
        message = Message(bytearray(b"".join(call.body)), headers, "fixed", call.verb, call.dialect)
        model, answer = Model(servable.name, servable.version), asyncio.Future()
        try:
            found = detect.parse(message, model)
            reply = detect.render(Outputs(found.inputs), found, model)
        except EnvelopeError as error:
            reply = error_reply(error.status, str(error))
        if servable.name == "held":
            self.held.append(SimpleNamespace(call=call, answer=answer, release=partial(answer.set_result, reply)))
        else:
            answer.set_result(reply)
        return answer

    async def refresh(self, name):
        pass

    async def schema(self, servable):
        return Schema()

    def queue_depth(self, servable):
        return None


class Transport:
    def __init__(self):
        self.written, self.is_closed = bytearray(), False
        self.write = self.written.extend

    def close(self):
        self.is_closed = True

    abort = close

    def is_closing(self):
        return self.is_closed

    def get_extra_info(self, name):
        return None

    def get_write_buffer_size(self):
        return 0


@dataclass
class Call:
    id: int
    headers: dict = field(default_factory=dict)  # and trailers
    data: bytearray = field(default_factory=bytearray)
    is_closed: bool = False
    reads: bool = True

    @property
    def code(self):
        return int(self.headers["grpc-status"]) if "grpc-status" in self.headers else None

    @property
    def details(self):
        return unquote(self.headers.get("grpc-message", ""))

    def messages(self):
        found, rest = [], bytes(self.data)
        while rest:
            end = 5 + int.from_bytes(rest[1:5], "big")
            assert rest[0] == 0
            assert end <= len(rest)
            found.append(rest[5:end])
            rest = rest[end:]
        return found

    def echoed(self):
        return [messages.ModelInferResponse.FromString(one).raw_output_contents[0] for one in self.messages()]

    def streamed(self):
        return list(map(messages.ModelStreamInferResponse.FromString, self.messages()))


class Wire:
    """Leaving it drops the connection, and checks that the server has let go of everything."""

    def __init__(self, greets=True):
        self.engine, self.transport, self.calls, self.statuses, self.events = Engine(), Transport(), {}, [], []
        self.plane = DataPlane(self.engine, Limits(MAX_BYTES, 4 * MAX_BYTES, STALL, KEEP_ALIVE))
        self.plane.observers.append(lambda record: self.statuses.append(record.status))
        self.client = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False))
        self.client.initiate_connection()
        self.client.set_local_window_size(1 << 30)
        self.loop, self.errors, self.is_talking = asyncio.new_event_loop(), [], greets
        self.loop.set_exception_handler(lambda loop, context: self.errors.append(context))
        self.server = self.do(Connection, set(), partial(Rpc, self.plane, METHODS, None))
        self.do(self.server.connection_made, self.transport)
        self.settle()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.transport.close()
        self.do(self.server.connection_lost, None)
        self.settle()
        tasks, budget = asyncio.all_tasks(self.loop), self.plane.budget
        self.loop.close()
        assert (self.errors, tasks, budget.held, budget.on_disk, budget.waiters) == ([], set(), 0, 0, {})
        assert 500 not in self.statuses

    def do(self, function, *arguments):
        async def in_loop():
            return function(*arguments)

        return self.loop.run_until_complete(in_loop())

    def open(self, path=INFER, **headers):
        start = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": path.decode()}
        named = {name.replace("_", "-"): text for name, text in {"content_type": "application/grpc", **headers}.items()}
        call = Call(self.client.send_request([(key.encode(), text.encode()) for key, text in (start | named).items()]))
        self.calls[call.id] = call
        return call

    def send(self, call, data, is_end=False):
        if not call.is_closed:
            self.client.send_data(call.id, data, end_stream=is_end)
        self.settle()
        return call

    def call(self, data, path=INFER, **headers):
        return self.send(self.open(path, **headers), data, True)

    def wait(self, seconds):
        for _ in range(seconds):
            if not self.transport.is_closed:
                self.do(self.server.tick, STALL, KEEP_ALIVE)
                self.settle()

    def settle(self):
        self.loop.run_until_complete(self._settle())

    async def _settle(self):
        is_moving = True
        while is_moving:
            sent = self.client.data_to_send() if self.is_talking and not self.transport.is_closed else b""
            if sent:
                self.server.data_received(sent)
            await asyncio.sleep(0)
            while self.loop._ready:
                await asyncio.sleep(0)
            received = bytes(self.transport.written) if self.is_talking else b""
            if received:
                self.transport.written.clear()
                self.client.receive_data(received)
                self._note(self.client.events())
            is_moving = bool(sent or received)

    def _note(self, events):
        self.events += map(type, events)
        for event in events:
            call = self.calls.get(getattr(event, "stream_id", 0))
            if isinstance(event, (ngh2.ResponseReceived, ngh2.TrailersReceived)):
                call.headers.update((key.decode(), text.decode()) for key, text in event.headers)
            elif isinstance(event, ngh2.DataReceived):
                call.data += event.data
                if call.reads and ngh2.ConnectionClosed not in self.events:
                    self.client.acknowledge_received_data(len(event.data), call.id)
            elif isinstance(event, ngh2.StreamClosed):
                call.is_closed = True


def check_call(path, encoding, data, piece_size):
    """Any bytes get a status that blames the caller, if anyone, and the same however they are cut into frames."""
    with Wire() as wire:
        whole = wire.call(data, path, grpc_encoding=encoding)
        cut = wire.open(path, grpc_encoding=encoding)
        for start in range(0, len(data), piece_size):
            wire.send(cut, data[start : start + piece_size])
        wire.send(cut, b"", True)
        if wire.engine.held or path.endswith(b"Watch"):
            return
        assert {whole.code, cut.code}.isdisjoint({None, INTERNAL}), (whole, cut)
        # A unary call is answered once its request is whole, which may be before what follows that has come.
        if "was sent more" not in whole.details:
            assert (cut.code, cut.details, len(cut.messages())) == (whole.code, whole.details, len(whole.messages()))


def check_skimming(data, piece_size):
    """The server routes a large message by its outermost fields, and must find what protobuf's own parser does."""
    data += protobuf.field(7, bytes(protobuf.SKIMMED_FROM))
    try:
        whole = protobuf.parsed(messages.ModelInferRequest, data)
    except RequestError:
        whole = None
    try:
        routing = v2_grpc.routing([data[:piece_size], data[piece_size:]], len(data))
        rest, raw = protobuf.without_field(data, 7)
    except RequestError:
        if whole is None or _has_a_group(whole):
            return
        raise
    if whole is not None:
        assert routing[:4] == (whole.model_name, whole.model_version, whole.id, bool(whole.raw_input_contents))
        assert list(map(bytes, raw)) == list(whole.raw_input_contents)
        whole.ClearField("raw_input_contents")
        ours = messages.ModelInferRequest.FromString(bytes(rest))
        assert ours.SerializeToString(deterministic=True) == whole.SerializeToString(deterministic=True)


def _has_a_group(message):
    """A wire type of proto2's, which no field of these messages has."""
    return any(one.wire_type == 3 for one in UnknownFieldSet(message))
