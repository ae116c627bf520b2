"""Every method that the server answers, and those of them that run no model."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from google.protobuf.json_format import ParseDict

from envelopes._archive import whole_number
from envelopes._engine.errors import Refusal
from envelopes._protocols.protobuf import first_field, messages, parsed
from envelopes._server.data_plane import SERVER_METADATA, DataPlane
from envelopes._server.grpc import inference
from envelopes._server.grpc.rpc import Method, Rpc, stopping
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import RequestError, quote

_METADATA_FIELD = "signature_def"
_SIGNATURES_TYPE_URL = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
_LIVENESS = "liveness"  # the name that Kubernetes' manual gives a liveness probe's service
_WATCH_SECONDS = 0.25
_NOT_FOUND = 5  # gRPC's code

_proto = messages()


def _unary(
    name: str, answer: Callable[[DataPlane, Any, RequestRecord], Awaitable[Any]], takes: str = "", **flags: Any
) -> Method:
    request_type = getattr(_proto, takes or f"{name}Request")

    async def serve(rpc: Rpc) -> None:
        request = parsed(request_type, b"".join((await rpc.read_one()).parts))
        assert rpc.record is not None
        await rpc.write((await answer(rpc.plane, request, rpc.record)).SerializeToString())

    return Method(name, serve, **flags)


async def _server_live(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    return _proto.ServerLiveResponse(live=True)


async def _server_ready(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    return _proto.ServerReadyResponse(ready=plane.why_not_ready() is None)


async def _server_metadata(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    return _proto.ServerMetadataResponse(**SERVER_METADATA)


async def _model_ready(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    """As in Triton, an unknown model is not ready, rather than an error."""
    try:
        return _proto.ModelReadyResponse(ready=(await plane.find(record, request.name, request.version)).is_ready)
    except Refusal:
        return _proto.ModelReadyResponse(ready=False)


async def _model_metadata(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, request.name, request.version)
    return ParseDict(await plane.v2_metadata(servable), _proto.ModelMetadataResponse(), ignore_unknown_fields=True)


async def _model_config(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, request.name, request.version)
    return ParseDict({"config": await plane.triton_config(servable)}, _proto.ModelConfigResponse())


async def _get_model_metadata(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, *inference.wanted_model(request.model_spec))
    if not request.metadata_field:
        raise RequestError(f'the request must name a metadata_field; the one supported is "{_METADATA_FIELD}"')
    for field in request.metadata_field:
        if field != _METADATA_FIELD:
            raise RequestError(f'metadata field {quote(field)} is not supported; only "{_METADATA_FIELD}" is')
    signatures = ParseDict(await plane.signatures(servable), _proto.SignatureDefMap())
    metadata = {_METADATA_FIELD: {"type_url": _SIGNATURES_TYPE_URL, "value": signatures.SerializeToString()}}
    return _proto.GetModelMetadataResponse(model_spec=inference.model_spec_of(servable), metadata=metadata)


async def _get_model_status(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    name, version = inference.wanted_model(request.model_spec)
    statuses = plane.version_statuses(await plane.find(record, name, version), bool(version))
    numbered = [{**status, "version": whole_number(status["version"]) or 0} for status in statuses]
    return ParseDict({"model_version_status": numbered}, _proto.GetModelStatusResponse())


async def _check(plane: DataPlane, request: Any, record: RequestRecord) -> Any:
    status = _health(plane, request.service)
    if status == "SERVICE_UNKNOWN":
        raise Refusal(404, f'service {quote(request.service)} is unknown; ask for "" (readiness) or "{_LIVENESS}"')
    return _proto.HealthCheckResponse(status=status)


async def _watch(rpc: Rpc) -> None:
    service, told = parsed(_proto.HealthCheckRequest, b"".join((await rpc.read_one()).parts)).service, ""
    while True:
        if (status := _health(rpc.plane, service)) != told:
            await rpc.write(_proto.HealthCheckResponse(status=status).SerializeToString())
            told = status
        if rpc.is_stopping:
            raise stopping()
        await asyncio.sleep(_WATCH_SECONDS)


def _health(plane: DataPlane, service: str) -> str:
    if service and service not in SERVICES:
        return "SERVING" if service == _LIVENESS else "SERVICE_UNKNOWN"
    return "SERVING" if plane.why_not_ready() is None else "NOT_SERVING"


async def _reflect(rpc: Rpc) -> None:
    while (received := await rpc.read()) is not None:
        request = parsed(_proto.ServerReflectionRequest, b"".join(received.parts))
        try:
            answer = _reflection(request)
        except KeyError:
            answer = {"error_response": {"error_code": _NOT_FOUND, "error_message": "this server has nothing so named"}}
        response = _proto.ServerReflectionResponse(valid_host=request.host, original_request=request, **answer)
        await rpc.write(response.SerializeToString())
        await asyncio.sleep(0)  # a window's worth of questions must not keep the loop


def _reflection(request: Any) -> dict[str, Any]:
    """Raises `KeyError` for a name that is unknown. No message here has extensions."""
    pool, question = _proto.pool, request.WhichOneof("message_request")
    if question == "list_services":
        return {"list_services_response": {"service": [{"name": name} for name in SERVICES]}}
    if question == "all_extension_numbers_of_type":
        name = pool.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
        return {"all_extension_numbers_response": {"base_type_name": name}}
    if question == "file_by_filename":
        file = pool.FindFileByName(request.file_by_filename)
    else:
        symbol = request.file_containing_symbol
        is_method = "/{}/{}".format(*symbol.rpartition(".")[::2]).encode() in METHODS
        file = pool.FindFileContainingSymbol(symbol.rpartition(".")[0] if is_method else symbol)
    return {"file_descriptor_response": {"file_descriptor_proto": list(dict.fromkeys(_with_imports(file)))}}


def _with_imports(file: Any) -> Iterator[bytes]:
    yield file.serialized_pb
    for imported in file.dependencies:
        yield from _with_imports(imported)


_REFLECTION = [Method("ServerReflectionInfo", _reflect, takes_stream=True)]
SERVICES = {
    "inference.GRPCInferenceService": [
        _unary("ServerLive", _server_live, is_open=True),
        _unary("ServerReady", _server_ready, is_open=True),
        _unary("ServerMetadata", _server_metadata),
        _unary("ModelReady", _model_ready),
        _unary("ModelMetadata", _model_metadata, is_counted=True),
        _unary("ModelConfig", _model_config, is_counted=True),
        Method(
            "ModelInfer", inference.model_infer, True, model_name=first_field, serve_at_once=inference.infer_at_once
        ),
        Method("ModelStreamInfer", inference.model_stream_infer, True, takes_stream=True, model_name=first_field),
    ],
    "tensorflow.serving.PredictionService": [
        Method("Predict", inference.predict, True, model_name=lambda start: first_field(first_field(start))),
        _unary("GetModelMetadata", _get_model_metadata, is_counted=True),
    ],
    "tensorflow.serving.ModelService": [_unary("GetModelStatus", _get_model_status)],
    "grpc.health.v1.Health": [
        _unary("Check", _check, "HealthCheckRequest", is_open=True),
        Method("Watch", _watch, is_open=True),
    ],
    "grpc.reflection.v1.ServerReflection": _REFLECTION,
    "grpc.reflection.v1alpha.ServerReflection": _REFLECTION,
}
METHODS = {f"/{service}/{one.name}".encode(): one for service, methods in SERVICES.items() for one in methods}
