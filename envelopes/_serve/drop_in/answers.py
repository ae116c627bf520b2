"""On TorchServe's own routes, a caller gets what TorchServe would give it: in failure too."""

from __future__ import annotations

import re
from collections.abc import Awaitable
from typing import Callable

from envelopes._core.messages import Reply
from envelopes._core.torchserve_errors import torchserve_json
from envelopes._dialects.auto import PLAIN
from envelopes._engines.engine import Engine, Inference, Outcome
from envelopes._engines.errors import Refusal
from envelopes._engines.servable import Servable
from envelopes._gateway.data_plane import DataPlane
from envelopes._gateway.http.request import HttpRequest
from envelopes._gateway.record import RequestRecord
from envelopes._gateway.rest import endpoints
from envelopes._gateway.rest.inferring import read_inference
from envelopes._gateway.rest.routes import ROUTES
from envelopes._gateway.rest.routing import GET, Route, query_of
from envelopes._serve.management.errors import NO_OTHER_ROUTE, not_found, torchserves_form
from envelopes._serve.management.manager import until_loaded

_NO_WORKER = (
    '" has no worker to serve inference request. Please use scale workers API to add workers. '
    "If this is a sequence inference, please check if it is closed, or expired; or exceeds maxSequenceJobQueueSize"
)
_METRIC_NAME = re.compile(rb"(?:# \w+ )?([^ {]*)")


class DropInPlane(DataPlane):
    """As under TorchServe, a request waits for a model that is loading, and a server with no models is healthy."""

    def __init__(self, engine: Engine, max_bytes: int, max_pending_bytes: int, is_plain: bool) -> None:
        super().__init__(engine, max_bytes, max_pending_bytes)
        self.catalogue.needs_a_model = False
        self._own_routes_dialect = PLAIN if is_plain else ""
        self._waiting = 0

    async def admit(self, record: RequestRecord, name: str, version: str) -> Servable:
        servable = self.catalogue.lookup(name, version)
        if servable is not None and not servable.takes_requests and self._waiting < servable.settings.queue_size:
            self._waiting += 1
            try:
                await until_loaded(servable)
            finally:
                self._waiting -= 1
        try:
            return await super().admit(record, name, version)
        except Refusal as refusal:
            if refusal.status == 404:
                refusal.torchserve_message = str(not_found(name, version, bool(self.catalogue.lookup(name))))
            elif servable is not None and servable.is_switched_off:
                refusal.torchserve_message = f'Model "{name}' + (version and f'" Version {version}') + _NO_WORKER
            raise

    async def infer(self, record: RequestRecord, name: str, version: str, inference: Inference) -> Outcome:
        inference.dialect = inference.dialect or self._own_routes_dialect
        return await super().infer(record, name, version, inference)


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
    inference = await read_inference(plane, request, record, name, "")
    inference.explain, inference.query = None, query
    return await plane.infer(record, name, "", inference)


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
