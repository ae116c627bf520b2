"""The routes of the inference port, and what each does. Keyword arguments are the parts of its path."""

from __future__ import annotations

from collections.abc import Awaitable

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._protocols.call import EXPLAIN, PREDICT, SAGEMAKER_ROUTE, TORCHSERVE_ROUTE
from envelopes._schema.schema import Schema
from envelopes._server.data_plane import SERVER_METADATA, DataPlane, tfserving_name_of, tfserving_version
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._server.http.routing import GET, POST, V2_MODEL, Route, call_of, document, infer, torchserves_error
from envelopes._server.observe import metrics
from envelopes._server.observe.record import RequestRecord
from envelopes._server.openapi import endpoints as openapi
from envelopes._server.routes import text
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_TARGET_MODEL_HEADER = "X-Amzn-SageMaker-Target-Model"
_USUAL_PAYLOAD_MB = 6
_MOST_MB_IN_FLIGHT = 100  # SageMaker's bound on the payload times the concurrency


async def live(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    return document({"live": True})


async def alive(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    return document({"status": "alive"})


async def ready(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    why_not = plane.why_not_ready()
    return document({"ready": False, "error": why_not}, 503) if why_not else document({"ready": True})


async def ping(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    why_not = plane.why_not_ready()
    return document({"status": "Unhealthy", "error": why_not}, 503) if why_not else document({"status": "Healthy"})


async def prometheus(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    body = await plane.metrics.page(is_ready=not plane.why_not_ready())
    return Reply(body, {"content-type": metrics.CONTENT_TYPE})


async def server_metadata(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    return document(SERVER_METADATA)


async def model_list(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    return document({"models": plane.catalogue.names()})


async def v2_metadata(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
) -> Reply:
    return document(await plane.v2_metadata(await plane.find(record, name, version)))


async def v2_config(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
) -> Reply:
    return document(await plane.triton_config(await plane.find(record, name, version)))


async def v2_ready(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
) -> Reply:
    servable = await plane.find(record, name, version)
    if servable.is_ready:
        return document({"name": name, "ready": True})
    return document({"name": name, "ready": False, "error": str(servable.unavailable())}, 503)


def v2_infer(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, verb: str, version: str = ""
) -> Awaitable[Outcome]:
    call = call_of(request, record, "oip")
    call.verb = EXPLAIN if verb == "explain" else PREDICT
    return infer(plane, request, record, name, version, call)


async def v1_status(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = "", label: str = ""
) -> Reply:
    """KServe v1's readiness and TF-Serving's status share a path, so the answer has the fields of both."""
    version = tfserving_version(version, label)
    servable = await plane.find(record, name, version)
    statuses = plane.version_statuses(servable, bool(version))
    return document({"name": name, "ready": servable.is_ready, "model_version_status": statuses})


async def v1_metadata(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = "", label: str = ""
) -> Reply:
    servable = await plane.find(record, name, tfserving_version(version, label))
    spec = {"name": name, "signature_name": "", "version": tfserving_name_of(servable)}
    return document({"model_spec": spec, "metadata": {"signature_def": await plane.signatures(servable)}})


def v1_predict(
    plane: DataPlane,
    request: HttpRequest,
    record: RequestRecord,
    name: str,
    verb: str,
    version: str = "",
    label: str = "",
) -> Awaitable[Outcome]:
    version = tfserving_version(version, label)
    call = call_of(request, record, "tfserving")
    call.verb = EXPLAIN if verb == "explain" else PREDICT
    return infer(plane, request, record, name, version, call)


def predictions(
    plane: DataPlane,
    request: HttpRequest,
    record: RequestRecord,
    verb: str,
    name: str,
    version: str = "",
    rest: str = "",
) -> Awaitable[Outcome]:
    """TorchServe's own routes. It gives a handler whatever follows the version, in the header `url_path`."""
    call = call_of(request, record)
    call.verb = EXPLAIN if verb == "explanations" else PREDICT
    call.route, call.url_path = TORCHSERVE_ROUTE, rest
    return infer(plane, request, record, name, version, call)


def invocations(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str = "") -> Awaitable[Outcome]:
    """No dialect is named: the worker's own choice is SageMaker's for a tensor, and none for a plain row."""
    query = query_of(request)
    name = name or dict(query).get("model_name") or request.headers.get(_TARGET_MODEL_HEADER.lower()) or ""
    if not name:
        names = plane.catalogue.names()
        if len(names) != 1:
            return _invoke_after_refresh(plane, request, record)
        name = names[0]
    call = call_of(request, record)
    call.route = SAGEMAKER_ROUTE
    if plane.is_drop_in or any(key != "model_name" for key, _ in query):  # TorchServe makes a field of that one too
        call.fields = [(key, value.encode(errors="replace")) for key, value in query]
    return infer(plane, request, record, name, "", call)


async def _invoke_after_refresh(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Outcome:
    await plane.engine.refresh()
    names = plane.catalogue.names()
    if not names:
        raise Refusal(503, "there are no models")
    if len(names) > 1:
        raise Refusal(
            400, f"name one of the models {quote(names)} in the header {_TARGET_MODEL_HEADER}, or ?model_name="
        )
    return await invocations(plane, request, record, names[0])


async def execution_parameters(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    """How a SageMaker batch transform should send its input: enough at once to fill the batches of every model."""
    if why_not := plane.why_not_ready():
        raise Refusal(503, why_not, UNAVAILABLE)
    servables = [plane.catalogue.find(name) for name in plane.catalogue.names()]
    schemas = [await plane.engine.schema(servable) for servable in servables]
    payload_mb = max(1, min(_USUAL_PAYLOAD_MB, plane.max_bytes >> 20))  # 0 would mean no limit
    places = min(len(servable.workers) * servable.settings.batch_size for servable in servables)
    return document(
        {
            "MaxConcurrentTransforms": max(1, min(places, _MOST_MB_IN_FLIGHT // payload_mb)),
            "BatchStrategy": "MULTI_RECORD" if all(map(_takes_tables, schemas)) else "SINGLE_RECORD",
            "MaxPayloadInMB": payload_mb,
        }
    )


def _takes_tables(schema: Schema) -> bool:
    """Whether a body of many lines surely gets an answer for each.

    A model of one text would read them as one long text, and a handler with no schema may do anything. Either would
    give one answer for many records, with a 200. Sending records singly is slower, but right for every model.
    """
    is_one_blob = len(schema.inputs) == 1 and schema.inputs[0].datatype == "BYTES"
    has_rows = all(spec.shape[:1] == (-1,) and not spec.is_opaque for spec in schema.inputs)
    return bool(schema.inputs) and has_rows and not is_one_blob and not schema.formats()["input_translator"]


_V1_MODEL = "/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
_OWN_MODEL = "(?P<name>[^/]+)(?:/(?P<version>[^/]+)(?:/(?P<rest>.+))?)?"

ROUTES = (
    Route(POST, V2_MODEL + "/(?P<verb>infer|explain)", v2_infer, "v2.{verb}", rewords_errors=True),
    Route(GET, V2_MODEL, v2_metadata, "v2.metadata"),
    Route(GET, V2_MODEL + "/config", v2_config, "v2.config"),
    Route(GET, V2_MODEL + "/ready", v2_ready),
    Route(GET, "/v2", server_metadata),
    Route(GET, "/v2/health/live", live),
    Route(GET, "/v2/health/ready", ready),
    Route(
        POST,
        _V1_MODEL + "(?::|%3[Aa])(?P<verb>predict|explain)",
        v1_predict,
        "v1.{verb}",
        rewords_errors=True,
    ),
    Route(GET, _V1_MODEL, v1_status),
    Route(GET, _V1_MODEL + "/metadata", v1_metadata, "v1.metadata"),
    Route(GET, "/v2/models", model_list),
    Route(GET, "", alive),
    Route((*GET, *POST), "/ping", ping),
    Route(POST, "/invocations|/models/(?P<name>[^/]+)/invoke", invocations, "invocations", rewords_errors=True),
    Route(GET, "/execution-parameters", execution_parameters),
    # `curl -T FILE`, as in TorchServe's manual, sends PUT.
    Route(
        ("POST", "PUT", "GET"),
        "/(?P<verb>predictions|explanations|wfpredict)/" + _OWN_MODEL,
        predictions,
        "{verb}",
        torchserves_error,
    ),
    *text.ROUTES,
    Route(GET, "/metrics", prometheus),
    *openapi.ROUTES,
)
