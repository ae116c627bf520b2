"""TorchServe's own errors, which its callers' scripts read."""

from __future__ import annotations

from http import HTTPStatus

from envelopes._engine.errors import Refusal
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import Route
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_error


def torchserves_form(refusal: Refusal) -> Reply:
    kind = refusal.kind or HTTPStatus(refusal.status).phrase
    return torchserve_error(refusal.status, refusal.torchserve_message or str(refusal), kind)


def not_found(name: str, version: str, has_other_versions: bool) -> Refusal:
    if has_other_versions:
        message = f"Model version: {version} does not exist for model: {name}"
        return Refusal(404, message, "ModelVersionNotFoundException")
    return Refusal(404, f"Model not found: {name}", "ModelNotFoundException")


async def not_allowed(plane: DataPlane, request: HttpRequest, record: RequestRecord, **path: str) -> Reply:
    raise Refusal(405, "Requested method is not allowed, please refer to API document.", "MethodNotAllowedException")


async def _no_route(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    raise Refusal(404, "Requested resource is not found, please refer to API document.", "ResourceNotFoundException")


_VERBS = ("GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS")
# It goes last, and leaves the other protocols' paths to the router.
NO_OTHER_ROUTE = Route(_VERBS, "(?!/v[12]/).*", _no_route, "", torchserves_form)
