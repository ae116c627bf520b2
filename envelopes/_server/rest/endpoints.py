"""What each HTTP route does. Keyword arguments are the parts of its path."""

from __future__ import annotations

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._protocols.call import EXPLAIN, PREDICT, SAGEMAKER_ROUTE, TORCHSERVE_ROUTE
from envelopes._server.data_plane import SERVER_METADATA, DataPlane, tfserving_name_of, tfserving_version
from envelopes._server.http.request import HttpRequest
from envelopes._server.observe import metrics
from envelopes._server.observe.record import RequestRecord
from envelopes._server.rest.inferring import read_call
from envelopes._server.rest.responses import document
from envelopes._server.rest.routing import query_of
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_TARGET_MODEL_HEADER = "X-Amzn-SageMaker-Target-Model"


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
    body = plane.metrics.exposition() + await plane.engine.own_metrics()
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


async def v2_infer(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, verb: str, version: str = ""
) -> Outcome:
    call = await read_call(plane, request, record, name, version, "oip")
    call.verb = EXPLAIN if verb == "explain" else PREDICT
    return await plane.infer(record, name, version, call)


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


async def v1_predict(
    plane: DataPlane,
    request: HttpRequest,
    record: RequestRecord,
    name: str,
    verb: str,
    version: str = "",
    label: str = "",
) -> Outcome:
    version = tfserving_version(version, label)
    call = await read_call(plane, request, record, name, version, "tfserving")
    call.verb = EXPLAIN if verb == "explain" else PREDICT
    return await plane.infer(record, name, version, call)


async def predictions(
    plane: DataPlane,
    request: HttpRequest,
    record: RequestRecord,
    verb: str,
    name: str,
    version: str = "",
    rest: str = "",
) -> Outcome:
    """TorchServe's own routes. It gives a handler whatever follows the version, in the header `url_path`."""
    call = await read_call(plane, request, record, name, version)
    call.verb = EXPLAIN if verb == "explanations" else PREDICT
    call.route, call.url_path = TORCHSERVE_ROUTE, rest
    return await plane.infer(record, name, version, call)


async def invocations(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str = "") -> Outcome:
    """No dialect is named: the worker's own choice is SageMaker's for a tensor, and none for a plain row."""
    query = query_of(request)
    name = name or dict(query).get("model_name") or request.headers.get(_TARGET_MODEL_HEADER.lower()) or ""
    name = name or await _only_model(plane)
    call = await read_call(plane, request, record, name, "")
    call.route = SAGEMAKER_ROUTE
    if any(key != "model_name" for key, _ in query):
        call.fields = [(key, value.encode(errors="replace")) for key, value in query]
    return await plane.infer(record, name, "", call)


async def _only_model(plane: DataPlane) -> str:
    if len(plane.catalogue.names()) != 1:
        await plane.engine.refresh()
    names = plane.catalogue.names()
    if not names:
        raise Refusal(503, "there are no models")
    if len(names) > 1:
        raise Refusal(
            400, f"name one of the models {quote(names)} in the header {_TARGET_MODEL_HEADER}, or ?model_name="
        )
    return names[0]
