"""The data plane under `--drop-in`."""

from __future__ import annotations

import asyncio

from envelopes._engine.engine import Engine, Outcome
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._protocols.detect import PLAIN
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.management.errors import not_found
from envelopes._server.management.manager import until_loaded
from envelopes._server.observe.record import RequestRecord

_NO_WORKER = (
    '" has no worker to serve inference request. Please use scale workers API to add workers. '
    "If this is a sequence inference, please check if it is closed, or expired; or exceeds maxSequenceJobQueueSize"
)


class DropInPlane(DataPlane):
    """As under TorchServe, a request waits for a model that is loading, and a server with no models is healthy."""

    def __init__(self, engine: Engine, limits: Limits, is_plain: bool) -> None:
        super().__init__(engine, limits)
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

    def infer(self, record: RequestRecord, name: str, version: str, call: Call) -> asyncio.Future[Outcome]:
        call.dialect = call.dialect or self._own_routes_dialect
        return super().infer(record, name, version, call)
