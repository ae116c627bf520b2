"""The OpenAPI 3.1 document of a server, made from its models' schemas and examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

import envelopes
from envelopes._schema.made_up import file_kind
from envelopes._schema.schema import Schema, signatures
from envelopes._schema.signature import Signature
from envelopes._server.openapi import tensors
from envelopes._server.openapi.parts import BOOLEAN, FILE, STRING, Json, array, content, operation, record, shared
from envelopes._server.openapi.text_routes import text_paths
from envelopes._tensors.media import NPY_TYPES, NPZ
from envelopes._tensors.messages import JSON, OCTET_STREAM

_SERVER = "The server"
_ABOUT = (
    "The main routes of each model. The manual has the other forms that they take, such as binary tensors, "
    "and the routes of the protocols that are not listed here."
)
_NO_EXAMPLE = "This model has no example that fits on this page. To try it, send a file to its `invoke` route."
_GUESS = "This model declares no inputs, so the example is a guess."
_FILE_TYPES = {"image": "image/jpeg", "audio": "audio/wav"}
_METADATA = record(
    {"name": STRING, "platform": STRING, "inputs": array(shared("TensorMetadata"))},
    versions=array(STRING),
    outputs=array(shared("TensorMetadata")),
)


class DocumentedModel(NamedTuple):
    name: str
    schemas: Mapping[str, Schema]  # by version
    default_version: str


def openapi_document(models: Sequence[DocumentedModel], needs_key: bool = False, is_drop_in: bool = False) -> Json:
    paths = {
        "/v2": operation([_SERVER], "Name and version", content(record({"name": STRING, "version": STRING}))),
        "/v2/models": operation([_SERVER], "The models' names", content(record({"models": array(STRING)}))),
        "/v2/health/live": operation([_SERVER], "Liveness", content(record({"live": BOOLEAN}))),
        "/v2/health/ready": operation([_SERVER], "Readiness", content(record({"ready": BOOLEAN}))),
    }
    for model in models:
        paths |= (_torchserves_path(model) if is_drop_in else {}) | _model_paths(model)
    paths |= text_paths({model.name: model.schemas[model.default_version] for model in models})
    error = {"type": "object", "properties": {"error": {"type": ["string", "object"]}}}
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": "torchserve-envelopes", "version": envelopes.__version__, "description": _ABOUT},
        "servers": [{"url": "."}],  # relative to this document, so that a proxy may put a prefix before every path
        "tags": [{"name": name} for name in dict.fromkeys([*(model.name for model in models), _SERVER])],
        "paths": paths,
        "components": {"schemas": {**tensors.SHARED, "ModelMetadata": _METADATA, "Error": error}},
    }
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _model_paths(model: DocumentedModel) -> Json:
    tags, name, schema = [model.name], quote(model.name, safe=""), model.schemas[model.default_version]
    paths = {f"/v2/models/{name}/infer": _v2_infer(tags, "Predict, over KServe v2", schema)}
    for version, own in model.schemas.items() if len(model.schemas) > 1 else ():
        path = f"/v2/models/{name}/versions/{quote(version, safe='')}/infer"
        paths[path] = _v2_infer(tags, f"Predict with version {version}", own)
    if not any(spec.is_opaque for spec in schema.inputs):
        example = tensors.example_inputs(schema, tensors.MOST_SHOWN)
        takes = content(
            tensors.tfserving_request(schema.inputs), tensors.tfserving_example(example) if example else None
        )
        gives = content(record({}, outputs={}, predictions={"type": "array"}))
        paths[f"/v1/models/{name}:predict"] = operation(tags, "Predict, over TF-Serving's API", gives, takes)
        files = {kind: {"schema": {} if kind == JSON else FILE} for kind in _file_types(signatures(schema)[0])}
        gives = content({}) | content({}, media_type="*/*")
        paths[f"/models/{name}/invoke"] = operation(tags, "Predict from a file, as on SageMaker", gives, files)
    paths[f"/v2/models/{name}"] = operation(tags, "Inputs and outputs", content(shared("ModelMetadata")))
    paths[f"/v2/models/{name}/ready"] = operation(tags, "Readiness", content(record({"ready": BOOLEAN})))
    return paths


def _torchserves_path(model: DocumentedModel) -> Json:
    kinds = _file_types(signatures(model.schemas[model.default_version])[0])
    takes = {kind: {"schema": {} if kind == JSON else FILE} for kind in kinds}
    described = operation([model.name], "Predict, as on TorchServe", content({}, media_type="*/*"), takes)
    return {f"/predictions/{quote(model.name, safe='')}": described}


def _v2_infer(tags: Sequence[str], summary: str, schema: Schema) -> Json:
    example = tensors.example_inputs(schema, tensors.MOST_SHOWN)
    takes = content(tensors.v2_request(schema.inputs, schema.outputs), tensors.v2_example(example) if example else None)
    remark = {} if example and schema.inputs else {"description": _GUESS if example else _NO_EXAMPLE}
    return operation(tags, summary, content(tensors.v2_response(schema.outputs)), takes, **remark)


def _file_types(takes: Signature) -> list[str]:
    """The likeliest first."""
    own = [takes.media_type] if takes.media_type and takes.media_type != JSON else []
    if not takes.specs:
        others = [OCTET_STREAM, NPY_TYPES[0], JSON]
    elif takes.has_columns:
        others = ["text/csv"]
    elif len(takes.specs) > 1:
        others = [JSON if "BYTES" in [spec.datatype for spec in takes.specs] else NPZ]
    elif takes.specs[0].datatype != "BYTES":
        others = [NPY_TYPES[0]]
    else:
        others = [_FILE_TYPES.get(file_kind(takes.specs[0], takes) or "", JSON if takes.is_document else "text/plain")]
    return list(dict.fromkeys([*own, *others]))
