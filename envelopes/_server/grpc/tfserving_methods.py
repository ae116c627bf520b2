"""tensorflow.serving.PredictionService, and ModelService's GetModelStatus."""

from __future__ import annotations

from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from envelopes._archive.versions import whole_number
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.v2 import write_request
from envelopes._server.data_plane import SIGNATURE_NAME, DataPlane, tfserving_version
from envelopes._server.grpc.inference import exchange, only_response, workflow_message
from envelopes._server.grpc.methods import unary
from envelopes._server.grpc.tfserving_messages import read_inputs, write_output
from envelopes._server.grpc.tfserving_protos import MODEL_SERVICE, PREDICTION_SERVICE, SIGNATURES_TYPE_URL, messages
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import Message
from envelopes._tensors.tensor import Shape, Tensor

_METADATA_FIELD = "signature_def"


def handlers(plane: DataPlane) -> list[Any]:
    prediction = {
        "Predict": unary(plane, _predict, messages.PredictRequest, "Predict"),
        "GetModelMetadata": unary(plane, _get_model_metadata, messages.GetModelMetadataRequest, "GetModelMetadata"),
    }
    model = {"GetModelStatus": unary(plane, _get_model_status, messages.GetModelStatusRequest)}
    return [
        grpc.method_handlers_generic_handler(PREDICTION_SERVICE, prediction),
        grpc.method_handlers_generic_handler(MODEL_SERVICE, model),
    ]


async def _predict(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    name, version = _wanted(request.model_spec)
    servable = await plane.admit(record, name, version)
    signature_name = request.model_spec.signature_name
    if signature_name not in ("", SIGNATURE_NAME):
        raise RequestError(f'signature {quote(signature_name)} is unknown; the model has "{SIGNATURE_NAME}"')
    inputs = read_inputs(request.inputs, plane.max_bytes)
    if not inputs:
        raise RequestError("a PredictRequest needs one or more inputs")
    if servable.is_workflow:
        message = workflow_message(inputs)
    else:
        message = write_request(inputs, binary=True, outputs=request.output_filter)
    servable, outcome = await exchange(plane, record, name, version, Message(*message), context)
    outputs = only_response(servable, outcome).outputs
    response = messages.PredictResponse(model_spec={**_model_spec(servable), "signature_name": SIGNATURE_NAME})
    for name, tensor in outputs.items():
        write_output(response.outputs[name], tensor, await _declared_shape(plane, servable, tensor))
    return response


async def _get_model_metadata(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    servable = await plane.find(record, *_wanted(request.model_spec))
    if not request.metadata_field:
        raise RequestError(f'the request must name a metadata_field; the one supported is "{_METADATA_FIELD}"')
    for field in request.metadata_field:
        if field != _METADATA_FIELD:
            raise RequestError(f'metadata field {quote(field)} is not supported; only "{_METADATA_FIELD}" is')
    signatures = ParseDict(await plane.signatures(servable), messages.SignatureDefMap())
    packed = {"type_url": SIGNATURES_TYPE_URL, "value": signatures.SerializeToString()}
    return messages.GetModelMetadataResponse(model_spec=_model_spec(servable), metadata={_METADATA_FIELD: packed})


async def _get_model_status(plane: DataPlane, request: Any, context: Any, record: RequestRecord) -> Any:
    name, version = _wanted(request.model_spec)
    statuses = plane.version_statuses(await plane.find(record, name, version), bool(version))
    numbered = [{**status, "version": whole_number(status["version"]) or 0} for status in statuses]
    return ParseDict({"model_version_status": numbered}, messages.GetModelStatusResponse())


def _wanted(spec: Any) -> tuple[str, str]:
    if not spec.name:
        raise RequestError("the request's model_spec must have a name")
    return spec.name, tfserving_version(str(spec.version.value), spec.version_label)


def _model_spec(servable: Servable) -> dict[str, Any]:
    """A version that is no whole number is given as 0, which asks for the default."""
    return {"name": servable.name, "version": {"value": whole_number(servable.version) or 0}}


async def _declared_shape(plane: DataPlane, servable: Servable, tensor: Tensor) -> Shape:
    """v2 gives a scalar the shape [1]; TensorFlow's clients expect what the signature says."""
    if tensor.shape != (1,):
        return tensor.shape
    try:
        specs = (await plane.engine.schema(servable)).outputs
    except Refusal:  # a full queue must not cost an answer that is already here
        return tensor.shape
    return () if any(spec.name == tensor.name and not spec.shape for spec in specs) else tensor.shape
