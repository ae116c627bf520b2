"""inference.GRPCInferenceService."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from envelopes._codecs.v2 import read_request
from envelopes._codecs.v2_framing import read_frame
from envelopes._codecs.v2_tensors import UNLIMITED
from envelopes._core.errors import EnvelopeError
from envelopes._core.messages import Message
from envelopes._gateway.catalogue import Servable
from envelopes._gateway.connections import Answer
from envelopes._gateway.errors import Refusal
from envelopes._gateway.metrics import Call
from envelopes._gateway.rpc.calls import details, parsed, recorded, unary
from envelopes._gateway.rpc.inference import each_response, exchange, only_response, workflow_body
from envelopes._gateway.rpc.v2_messages import framed, response_message
from envelopes._gateway.rpc.v2_protos import SERVICE, messages
from envelopes._gateway.service import SERVER_METADATA, Service


def handlers(service: Service) -> list[Any]:
    methods = {
        "ServerLive": unary(service, _server_live, messages.ServerLiveRequest),
        "ServerReady": unary(service, _server_ready, messages.ServerReadyRequest),
        "ServerMetadata": unary(service, _server_metadata, messages.ServerMetadataRequest),
        "ModelReady": unary(service, _model_ready, messages.ModelReadyRequest),
        "ModelMetadata": unary(service, _model_metadata, messages.ModelMetadataRequest, "ModelMetadata"),
        "ModelConfig": unary(service, _model_config, messages.ModelConfigRequest, "ModelConfig"),
        "ModelInfer": unary(service, _model_infer, messages.ModelInferRequest, "ModelInfer"),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(partial(_model_stream_infer, service)),
    }
    return [grpc.method_handlers_generic_handler(SERVICE, methods)]


async def _server_live(service: Service, request: Any, context: Any, call: Call) -> Any:
    return messages.ServerLiveResponse(live=True)


async def _server_ready(service: Service, request: Any, context: Any, call: Call) -> Any:
    return messages.ServerReadyResponse(ready=await service.why_not_ready() is None)


async def _server_metadata(service: Service, request: Any, context: Any, call: Call) -> Any:
    return messages.ServerMetadataResponse(**SERVER_METADATA)


async def _model_ready(service: Service, request: Any, context: Any, call: Call) -> Any:
    """As in Triton, an unknown model is not ready, rather than an error."""
    try:
        return messages.ModelReadyResponse(ready=(await service.find(call, request.name, request.version)).is_ready)
    except Refusal:
        return messages.ModelReadyResponse(ready=False)


async def _model_metadata(service: Service, request: Any, context: Any, call: Call) -> Any:
    servable = await service.find(call, request.name, request.version)
    return messages.ModelMetadataResponse(**await service.v2_metadata(servable))


async def _model_config(service: Service, request: Any, context: Any, call: Call) -> Any:
    servable = await service.find(call, request.name, request.version)
    return ParseDict({"config": await service.triton_config(servable)}, messages.ModelConfigResponse())


async def _model_infer(service: Service, request: Any, context: Any, call: Call) -> Any:
    message = response_message(
        await only_response(*await _ask(service, request, context, call)), bool(request.raw_input_contents)
    )
    message.id = request.id or message.id
    return message


async def _model_stream_infer(service: Service, requests: AsyncIterator[bytes], context: Any) -> None:
    """Triton's streaming call. Requests are answered one after another, and an error ends only its own."""
    async for data in requests:
        request_id = ""
        try:
            with recorded(service, "ModelStreamInfer") as call:
                request = parsed(messages.ModelInferRequest, data)
                request_id = request.id
                async for response, is_last in each_response(*await _ask(service, request, context, call)):
                    message = response_message(response, bool(request.raw_input_contents))
                    await context.write(_streamed(message, request_id, is_last))
        except EnvelopeError as error:
            await context.write(_streamed(messages.ModelInferResponse(), request_id, True, details(error)))


async def _ask(service: Service, request: Any, context: Any, call: Call) -> tuple[Servable, Answer]:
    servable = await service.admit(call, request.model_name, request.model_version)
    body = framed(request)
    if servable.is_workflow:
        body = workflow_body(list(read_request(*read_frame(Message(*body)), UNLIMITED).inputs.values()))
    return servable, await exchange(service, servable, body, context)


def _streamed(message: Any, request_id: str, is_last: bool, error: str = "") -> bytes:
    message.id = request_id or message.id
    message.parameters["triton_final_response"].bool_param = is_last
    return bytes(messages.ModelStreamInferResponse(error_message=error, infer_response=message).SerializeToString())
