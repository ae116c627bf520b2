"""inference.GRPCInferenceService."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from envelopes._engine.engine import Outcome, Stream
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.streams import V2_PIECES
from envelopes._protocols.v2 import read_request
from envelopes._protocols.v2_framing import read_frame
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._server.data_plane import SERVER_METADATA, DataPlane
from envelopes._server.grpc.inference import each_response, exchange, only_response, workflow_message
from envelopes._server.grpc.methods import details, parsed, recorded, unary
from envelopes._server.grpc.v2_messages import framed, response_message
from envelopes._server.grpc.v2_protos import SERVICE, messages
from envelopes._server.http.request import STALL_SECONDS
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.messages import Message

_LEAST_BYTES_A_SECOND = 1 << 18


def handlers(plane: DataPlane) -> list[Any]:
    methods = {
        "ServerLive": unary(plane, _server_live, messages.ServerLiveRequest),
        "ServerReady": unary(plane, _server_ready, messages.ServerReadyRequest),
        "ServerMetadata": unary(plane, _server_metadata, messages.ServerMetadataRequest),
        "ModelReady": unary(plane, _model_ready, messages.ModelReadyRequest),
        "ModelMetadata": unary(plane, _model_metadata, messages.ModelMetadataRequest, "ModelMetadata"),
        "ModelConfig": unary(plane, _model_config, messages.ModelConfigRequest, "ModelConfig"),
        "ModelInfer": unary(plane, _model_infer, messages.ModelInferRequest, "ModelInfer"),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(partial(_model_stream_infer, plane)),
    }
    return [grpc.method_handlers_generic_handler(SERVICE, methods)]


async def _server_live(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    return messages.ServerLiveResponse(live=True)


async def _server_ready(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    return messages.ServerReadyResponse(ready=plane.why_not_ready() is None)


async def _server_metadata(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    return messages.ServerMetadataResponse(**SERVER_METADATA)


async def _model_ready(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    """As in Triton, an unknown model is not ready, rather than an error."""
    try:
        return messages.ModelReadyResponse(ready=(await plane.find(record, request.name, request.version)).is_ready)
    except Refusal:
        return messages.ModelReadyResponse(ready=False)


async def _model_metadata(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, request.name, request.version)
    return messages.ModelMetadataResponse(**await plane.v2_metadata(servable))


async def _model_config(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, request.name, request.version)
    return ParseDict({"config": await plane.triton_config(servable)}, messages.ModelConfigResponse())


async def _model_infer(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    message = response_message(
        only_response(*await _ask(plane, request, context, record)), bool(request.raw_input_contents)
    )
    message.id = request.id or message.id
    return message


async def _model_stream_infer(plane: DataPlane, requests: AsyncIterator[bytes], context: Any) -> None:
    """Triton's streaming call. Requests are answered one after another, and an error ends only its own."""
    async for data in requests:
        request_id = ""
        try:
            with recorded(plane, context, "ModelStreamInfer", len(data)) as record:
                request = parsed(messages.ModelInferRequest, data)
                request_id = request.id
                servable, outcome = await _ask(plane, request, context, record, takes_pieces=True)
                try:
                    async for response, is_last in each_response(servable, outcome):
                        message = response_message(response, bool(request.raw_input_contents))
                        await _write(context, _streamed(message, request_id, is_last))
                finally:
                    if isinstance(outcome, Stream):
                        outcome.close()
        except EnvelopeError as error:
            await _write(context, _streamed(messages.ModelInferResponse(), request_id, True, details(error)))


async def _write(context: Any, message: bytes) -> None:
    """A caller that stops reading holds up a worker, and so counts as gone."""
    try:
        await asyncio.wait_for(context.write(message), STALL_SECONDS + len(message) / _LEAST_BYTES_A_SECOND)
    except (asyncio.TimeoutError, grpc.aio.BaseError):
        raise asyncio.CancelledError from None


async def _ask(
    plane: DataPlane, request: Any, context: Any, record: RequestRecord, takes_pieces: bool = False
) -> tuple[Servable, Outcome]:
    name, version = request.model_name, request.model_version
    servable = await plane.admit(record, name, version)
    body, headers = framed(request)
    if servable.is_workflow:
        inputs = read_request(*read_frame(Message(body, headers)), UNLIMITED).inputs
        body, headers = workflow_message(list(inputs.values()))
    elif takes_pieces:
        headers = {**headers, "accept": V2_PIECES}
    return await exchange(plane, record, name, version, Message(body, headers), context)


def _streamed(message: Any, request_id: str, is_last: bool, error: str = "") -> bytes:
    message.id = request_id or message.id
    message.parameters["triton_final_response"].bool_param = is_last
    return bytes(messages.ModelStreamInferResponse(error_message=error, infer_response=message).SerializeToString())
