"""`--drop-in`: on TorchServe's own routes, a caller gets what TorchServe would give it, in failure too."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable
from typing import Callable

from envelopes._engine.engine import Engine, Outcome
from envelopes._engine.errors import Refusal, no_worker_text
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._protocols.detect import PLAIN
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._server.http.routing import GET, Route
from envelopes._server.management.calls import NO_OTHER_ROUTE, not_found, torchserves_form
from envelopes._server.management.manager import until_loaded
from envelopes._server.management.workflow_api import no_workflow
from envelopes._server.observe.record import RequestRecord
from envelopes._server.routes import endpoints
from envelopes._server.routes.endpoints import ROUTES
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_json

_METRIC_NAME = re.compile(rb"(?:# \w+ )?([^ {]*)")


class DropInPlane(DataPlane):
    """As under TorchServe, a request waits for a model that is loading, and a server with no models is healthy."""

    is_drop_in = True

    def __init__(self, engine: Engine, limits: Limits, is_plain: bool) -> None:
        super().__init__(engine, limits)
        self.catalogue.needs_a_model = False
        self._own_routes_dialect = PLAIN if is_plain else ""
        self._waiting = 0

    async def admit(self, record: RequestRecord, name: str, version: str) -> Servable:
        servable = self.choose(record, name, version)
        if servable is not None and not servable.takes_requests and self._waiting < servable.settings.queue_size:
            self._waiting += 1
            try:
                await until_loaded(servable)
            finally:
                self._waiting -= 1
        try:
            return await super().admit(record, name, version)
        except Refusal as refusal:
            if refusal.status == 404 and record.method == "wfpredict":
                raise no_workflow(name) from None
            if refusal.status == 404:
                refusal.torchserve_message = str(not_found(name, version, bool(self.catalogue.lookup(name))))
            elif servable is not None and servable.is_switched_off:
                refusal.torchserve_message = no_worker_text(name, version)
            raise

    def infer(self, record: RequestRecord, name: str, version: str, call: Call) -> asyncio.Future[Outcome]:
        call.dialect = call.dialect or self._own_routes_dialect
        return super().infer(record, name, version, call)


def inference_routes() -> list[Route]:
    """Metrics are not among them: TorchServe keeps those to a port of their own."""
    verbs, legacy = ("POST", "PUT", "GET"), "/(?P<name>[^/]+)/predict"
    ours: dict[object, Callable[..., Awaitable[Outcome]]] = {
        endpoints.ping: _ping,
        endpoints.predictions: endpoints.predictions,
        endpoints.invocations: endpoints.invocations,
    }
    return [
        *(
            route._replace(endpoint=ours[route.endpoint], error_form=torchserves_form, rewords_errors=False)
            if route.endpoint in ours
            else route
            for route in ROUTES
            if route.endpoint is not endpoints.prometheus
        ),
        Route(verbs, legacy, endpoints.invocations, "invocations", torchserves_form),
        NO_OTHER_ROUTE,
    ]


def metrics_routes() -> list[Route]:
    return [Route(GET, "/metrics", _metrics), NO_OTHER_ROUTE]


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
