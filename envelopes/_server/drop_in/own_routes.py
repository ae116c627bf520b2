"""On TorchServe's own routes, a caller gets what TorchServe would give it: in failure too."""

from __future__ import annotations

import re
from collections.abc import Awaitable
from typing import Callable

from envelopes._engine.engine import Outcome
from envelopes._protocols.call import SAGEMAKER_ROUTE
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._server.http.routing import GET, Route, read_call
from envelopes._server.management.errors import NO_OTHER_ROUTE, torchserves_form
from envelopes._server.observe.record import RequestRecord
from envelopes._server.routes import endpoints
from envelopes._server.routes.endpoints import ROUTES
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_json

_METRIC_NAME = re.compile(rb"(?:# \w+ )?([^ {]*)")


def inference_routes() -> list[Route]:
    """Metrics are not among them: TorchServe keeps those to a port of their own."""
    verbs, legacy = ("POST", "PUT", "GET"), "/(?P<name>[^/]+)/predict"
    ours: dict[object, Callable[..., Awaitable[Outcome]]] = {
        endpoints.ping: _ping,
        endpoints.predictions: endpoints.predictions,
        endpoints.invocations: _invocations,
    }
    return [
        *(
            route._replace(endpoint=ours[route.endpoint], error_form=torchserves_form, rewords_errors=False)
            if route.endpoint in ours
            else route
            for route in ROUTES
            if route.endpoint is not endpoints.prometheus
        ),
        Route(verbs, legacy, _invocations, "invocations", torchserves_form),
        NO_OTHER_ROUTE,
    ]


def metrics_routes() -> list[Route]:
    return [Route(GET, "/metrics", _metrics), NO_OTHER_ROUTE]


async def _invocations(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str = "") -> Outcome:
    """TorchServe makes a field of the row of every query parameter, `model_name` included."""
    query = query_of(request)
    if "model_name" not in dict(query):
        return await endpoints.invocations(plane, request, record, name)
    name = name or dict(query)["model_name"]
    call = await read_call(plane, request, record, name, "")
    call.route, call.fields = SAGEMAKER_ROUTE, [(key, value.encode(errors="replace")) for key, value in query]
    return await plane.infer(record, name, "", call)


async def _ping(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    reply = await endpoints.ping(plane, request, record)
    return reply._replace(body=torchserve_json(reply.json()))


async def _metrics(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    """`name[]` chooses metrics."""
    reply = await endpoints.prometheus(plane, request, record)
    names = {value.encode() for key, value in query_of(request) if key == "name[]"}
    lines = bytes(reply.body).splitlines(keepends=True)
    chosen = [line for line in lines if not names or ((match := _METRIC_NAME.match(line)) and match[1] in names)]
    return reply._replace(body=b"".join(chosen))
