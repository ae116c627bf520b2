"""One inference for a gRPC caller, as an HTTP exchange with TorchServe."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from envelopes._codecs.v2 import InferenceResponse, read_response, write_request
from envelopes._codecs.v2_framing import JSON_LENGTH_HEADER
from envelopes._core.errors import RequestError
from envelopes._core.messages import JSON_HEADERS, OCTET_STREAM, Message
from envelopes._core.tensor import Outputs, Tensor
from envelopes._gateway.catalogue import Servable
from envelopes._gateway.connections import Answer
from envelopes._gateway.errors import Refusal, error_text
from envelopes._gateway.rpc.calls import request_headers, send_back
from envelopes._gateway.service import Service

Body = tuple[bytes, Mapping[str, str]]

_V2_START = b'{"id":'


async def exchange(service: Service, servable: Servable, body: Body, context: Any) -> Answer:
    """Raises for an answer that is an error."""
    headers = request_headers(context)
    answer = await service.infer(servable, "oip", [*headers, *body[1].items()], [body[0]])
    send_back(context, headers, answer.headers)
    if answer.status >= 400:
        text = answer.body if answer.chunks is None else b"".join([chunk async for chunk in answer.chunks])
        raise Refusal(answer.status, error_text(answer.status, text))
    return answer


def workflow_body(inputs: Sequence[Tensor]) -> Body:
    """A workflow's first node takes a plain body. One BYTES element is that body; other inputs go as v2's JSON."""
    if len(inputs) == 1 and inputs[0].datatype == "BYTES" and inputs[0].size == 1:
        return inputs[0].numpy().flat[0], {"content-type": OCTET_STREAM}
    return write_request(inputs, binary=False)


async def only_response(servable: Servable, answer: Answer) -> InferenceResponse:
    if answer.chunks is not None:
        await answer.chunks.aclose()
        raise Refusal(412, f"{servable} streams its answer; call it with ModelStreamInfer, or over HTTP")
    try:
        response = read_response(Message(answer.body, answer.headers))
    except RequestError as error:
        if servable.is_workflow:
            return _as_bytes(servable, "output-0", answer.body)
        raise Refusal(500, f"{servable} did not answer in v2 ({error}); it must run behind an envelope") from None
    if servable.is_workflow:  # the answer bears the name of a node
        return response._replace(model_name=servable.name, model_version=servable.version)
    return response


async def each_response(servable: Servable, answer: Answer) -> AsyncIterator[tuple[InferenceResponse, bool]]:
    """Each with whether it is the last. A chunk that the handler streams is one BYTES element, named `chunk`."""
    if answer.chunks is None:
        yield await only_response(servable, answer), True
        return
    # The envelope's own reply comes as the last chunk. A handler's may look like it, until another follows.
    held, final = b"", None
    try:
        async for chunk in answer.chunks:
            if final is not None:
                yield _as_bytes(servable, "chunk", held), False
            held, final = chunk, _as_final(chunk)
            if final is None:
                yield _as_bytes(servable, "chunk", chunk), False
    finally:
        await answer.chunks.aclose()
    if isinstance(final, Refusal):
        raise final
    yield final or InferenceResponse(None, servable.name, servable.version, Outputs({})), True


def _as_final(chunk: bytes) -> InferenceResponse | Refusal | None:
    """The headers left with the first chunk, so an error is known by its looks, and the JSON's length is measured."""
    if chunk.startswith(b'{"error": "'):
        return Refusal(500, error_text(500, chunk))
    if not chunk.startswith(_V2_START):
        return None
    try:
        document, length = json.JSONDecoder().raw_decode(chunk.decode("latin-1"))
        sizes = [output.get("parameters", {}).get("binary_data_size", 0) for output in document["outputs"]]
        framing = {**JSON_HEADERS, JSON_LENGTH_HEADER: str(max(length, len(chunk) - sum(sizes)))}
        return read_response(Message(chunk, framing))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _as_bytes(servable: Servable, name: str, data: bytes) -> InferenceResponse:
    return InferenceResponse(None, servable.name, servable.version, Outputs({name: Tensor(name, data)}))
