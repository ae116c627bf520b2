"""What each HTTP route does. Keyword arguments are the parts of its path."""

from __future__ import annotations

from aiohttp import web

from envelopes._core.errors import quote
from envelopes._gateway import metrics
from envelopes._gateway.errors import Refusal
from envelopes._gateway.headers import for_torchserve
from envelopes._gateway.metrics import Call
from envelopes._gateway.rest.responses import document, relay
from envelopes._gateway.rest.transfers import read_body
from envelopes._gateway.service import SERVER_METADATA, Service, tfserving_name_of, tfserving_version
from envelopes._gateway.torchserve import segment

Request = web.BaseRequest
Response = web.StreamResponse

_CURLS_DEFAULT_TYPE = "application/x-www-form-urlencoded"
_TARGET_MODEL_HEADER = "X-Amzn-SageMaker-Target-Model"


async def live(service: Service, request: Request, call: Call) -> Response:
    return document({"live": True})


async def alive(service: Service, request: Request, call: Call) -> Response:
    return document({"status": "alive"})


async def ready(service: Service, request: Request, call: Call) -> Response:
    why_not = await service.why_not_ready()
    return document({"ready": False, "error": why_not}, 503) if why_not else document({"ready": True})


async def ping(service: Service, request: Request, call: Call) -> Response:
    why_not = await service.why_not_ready()
    return document({"status": "Unhealthy", "error": why_not}, 503) if why_not else document({"status": "Healthy"})


async def prometheus(service: Service, request: Request, call: Call) -> Response:
    body = service.metrics.exposition() + await service.torchserve.own_metrics()
    return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


async def server_metadata(service: Service, request: Request, call: Call) -> Response:
    return document(SERVER_METADATA)


async def model_list(service: Service, request: Request, call: Call) -> Response:
    await service.catalogue.refresh()
    return document({"models": service.catalogue.names()})


async def v2_metadata(service: Service, request: Request, call: Call, name: str, version: str = "") -> Response:
    return document(await service.v2_metadata(await service.find(call, name, version)))


async def v2_config(service: Service, request: Request, call: Call, name: str, version: str = "") -> Response:
    return document(await service.triton_config(await service.find(call, name, version)))


async def v2_ready(service: Service, request: Request, call: Call, name: str, version: str = "") -> Response:
    servable = await service.find(call, name, version)
    if servable.is_ready:
        return document({"name": name, "ready": True})
    return document({"name": name, "ready": False, "error": str(servable.unavailable())}, 503)


async def v2_infer(service: Service, request: Request, call: Call, name: str, verb: str, version: str = "") -> Response:
    return await _infer(service, request, call, name, version, "oip", verb == "explain")


async def v1_status(
    service: Service, request: Request, call: Call, name: str, version: str = "", label: str = ""
) -> Response:
    """KServe v1's readiness and TF-Serving's status share a path, so the answer has the fields of both."""
    version = tfserving_version(version, label)
    servable = await service.find(call, name, version)
    statuses = service.version_statuses(servable, bool(version))
    return document({"name": name, "ready": servable.is_ready, "model_version_status": statuses})


async def v1_metadata(
    service: Service, request: Request, call: Call, name: str, version: str = "", label: str = ""
) -> Response:
    servable = await service.find(call, name, tfserving_version(version, label))
    spec = {"name": name, "signature_name": "", "version": tfserving_name_of(servable)}
    return document({"model_spec": spec, "metadata": {"signature_def": await service.signatures(servable)}})


async def v1_predict(
    service: Service, request: Request, call: Call, name: str, verb: str, version: str = "", label: str = ""
) -> Response:
    return await _infer(service, request, call, name, tfserving_version(version, label), "tfserving", verb == "explain")


async def predictions(
    service: Service, request: Request, call: Call, verb: str, name: str, version: str = "", rest: str = ""
) -> Response:
    """TorchServe's own routes. It gives a handler whatever follows the version, in the header `url_path`."""
    servable = await service.admit(call, name, version)
    target = servable.explain_target if verb == "explanations" and not servable.is_workflow else servable.predict_target
    if rest:
        target += "".join(f"/{segment(part)}" for part in rest.split("/"))
    body = await read_body(request, service.max_bytes)
    answer = await service.torchserve.infer(target, for_torchserve(request.headers.items()), body, servable.patience)
    return await relay(request, answer, reshape_errors=False)


async def invocations(service: Service, request: Request, call: Call, name: str = "") -> Response:
    """No dialect is named: the worker's own choice is SageMaker's for a tensor, and none for a plain row."""
    name = name or request.query.get("model_name") or request.headers.get(_TARGET_MODEL_HEADER) or ""
    servable = await service.admit(call, name or await _only_model(service), "")
    target = servable.predict_target
    if request.query.keys() - {"model_name"} and not servable.is_workflow:
        # Only on this route does TorchServe turn query parameters into fields of the row.
        query = "&".join(f"{segment(key)}={segment(value)}" for key, value in request.query.items())
        target = f"/models/{segment(servable.name)}/invoke?{query}"
    body = await read_body(request, service.max_bytes)
    answer = await service.torchserve.infer(target, for_torchserve(request.headers.items()), body, servable.patience)
    return await relay(request, answer, reshape_errors=True)


async def _infer(
    service: Service, request: Request, call: Call, name: str, version: str, dialect: str, explain: bool
) -> Response:
    servable = await service.admit(call, name, version)
    body = await read_body(request, service.max_bytes)
    # TorchServe would take the body apart as a form. With no type, the worker reads it as JSON or as v2's binary.
    is_mislabelled = request.headers.get("Content-Type", "").lower().startswith(_CURLS_DEFAULT_TYPE)
    headers = for_torchserve(request.headers.items(), "content-type" if is_mislabelled else "")
    return await relay(request, await service.infer(servable, dialect, headers, body, explain), reshape_errors=True)


async def _only_model(service: Service) -> str:
    if len(service.catalogue.names()) != 1:
        await service.catalogue.refresh()
    names = service.catalogue.names()
    if not names:
        raise Refusal(503, "there are no models")
    if len(names) > 1:
        raise Refusal(
            400, f"name one of the models {quote(names)} in the header {_TARGET_MODEL_HEADER}, or ?model_name="
        )
    return names[0]
