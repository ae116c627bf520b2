"""One inference for a gRPC caller. The worker is spoken to in v2's binary form, as if over HTTP."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal, error_text
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._protocols.streams import V2_PIECES
from envelopes._protocols.v2 import InferenceResponse, read_response, write_request
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc.methods import request_headers, send_back
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import RequestError
from envelopes._tensors.messages import OCTET_STREAM, Message, Reply
from envelopes._tensors.tensor import Outputs, Tensor

_LENGTH_BYTES = 4


async def exchange(
    plane: DataPlane, record: RequestRecord, name: str, version: str, message: Message, context: Any
) -> tuple[Servable, Outcome]:
    """With the servable that answered. Raises for a reply that is an error."""
    body, headers = message.body, {**request_headers(record), **message.headers}
    call = Call(record.id, headers, headers["content-type"], [body], len(body))
    call.dialect = "oip"
    outcome = await plane.infer(record, name, version, call)
    send_back(context, record, outcome.headers)
    if isinstance(outcome, Reply):
        _raise_if_error(outcome)
    assert record.servable is not None
    return record.servable, outcome


def workflow_message(inputs: Sequence[Tensor]) -> tuple[bytes, Mapping[str, str]]:
    """A workflow's first node takes a plain body. One BYTES element is that body; other inputs go as v2's JSON."""
    if len(inputs) == 1 and inputs[0].datatype == "BYTES" and inputs[0].size == 1:
        return inputs[0].numpy().flat[0], {"content-type": OCTET_STREAM}
    return write_request(inputs, binary=False)


def only_response(servable: Servable, outcome: Outcome) -> InferenceResponse:
    if not isinstance(outcome, Reply):
        outcome.close()
        raise Refusal(412, f"{servable} streams its answer; call it with ModelStreamInfer, or over HTTP")
    try:
        response = read_response(Message(outcome.body, outcome.headers))
    except RequestError as error:
        if servable.is_workflow:
            return _as_bytes(servable, "output-0", outcome.body)
        raise Refusal(500, f"{servable} did not answer in v2 ({error}); it must run behind an envelope") from None
    if servable.is_workflow:  # the answer bears the name of a node
        return response._replace(model_name=servable.name, model_version=servable.version)
    return response


async def each_response(servable: Servable, outcome: Outcome) -> AsyncIterator[tuple[InferenceResponse, bool]]:
    """Each with whether it is the last. A row handler's raw chunk is one BYTES element, named `chunk`."""
    if isinstance(outcome, Reply):
        yield only_response(servable, outcome), True
        return
    are_pieces = outcome.headers.get("content-type") == V2_PIECES
    while (chunk := await outcome.read()) is not None:
        _raise_if_error(Reply(chunk, outcome.headers, outcome.status))
        yield _piece(chunk) if are_pieces else _as_bytes(servable, "chunk", chunk), False
    last = outcome.last
    _raise_if_error(last)
    if last.body:
        try:
            yield only_response(servable, last), True
            return
        except Refusal:  # with no envelope, a handler's result is one more chunk
            yield _as_bytes(servable, "chunk", last.body), False
    yield InferenceResponse(None, servable.name, servable.version, Outputs({})), True


def _raise_if_error(reply: Reply) -> None:
    if reply.status >= 400:
        raise Refusal(reply.status, error_text(reply.status, reply.body))


def _piece(chunk: bytes) -> InferenceResponse:
    json_length = int.from_bytes(chunk[:_LENGTH_BYTES], "big")
    return read_response(Message(chunk[_LENGTH_BYTES:], {JSON_LENGTH_HEADER: str(json_length)}))


def _as_bytes(servable: Servable, name: str, data: bytes) -> InferenceResponse:
    return InferenceResponse(None, servable.name, servable.version, Outputs({name: Tensor(name, data)}))
