"""What the two engines on a Java frontend share: they relay requests, and keep the catalogue like TorchServe's."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Awaitable

from envelopes._archive.reading import WORKFLOW_VERSION
from envelopes._core.json_writer import write_json
from envelopes._core.messages import Reply
from envelopes._engines.engine import Engine, Inference, Outcome
from envelopes._engines.errors import Refusal, error_text
from envelopes._engines.servable import Servable
from envelopes._engines.torchserve.api import Registration, TorchServeApi
from envelopes._engines.torchserve.connections import Unreachable
from envelopes._engines.torchserve.relaying import relay
from envelopes._schema.schema import Schema

_FRESH_SECONDS = 0.1  # however many callers ask, TorchServe is asked no more often


class FrontendEngine(Engine):
    api: TorchServeApi

    def __init__(self) -> None:
        super().__init__()
        self.expected: list[Servable] = []  # listed before TorchServe has them
        self.is_following = False
        self.is_unreachable = False
        self._undescribable: set[tuple[str, str]] = set()
        self._refreshing: asyncio.Future[None] | None = None
        self._refreshed_at = -math.inf

    def infer(self, servable: Servable, inference: Inference) -> Awaitable[Outcome]:
        return relay(self.api, servable, inference)

    async def describe(self, servable: Servable) -> Reply:
        response = await self.api.describe(servable.name, servable.version, [])
        if response.status >= 400:
            raise Refusal(response.status, error_text(response.status, response.body))
        return Reply(write_json(json.loads(response.body)[0].get("customizedMetadata")))

    async def schema(self, servable: Servable) -> Schema:
        if not (servable.has_loaded and (servable.is_ready or servable.schema is not None)):
            raise servable.unavailable()
        if servable.schema is None:
            archive = servable.plan.archive if servable.plan else None
            # A sequence's worker takes no describe call, and a handler with no envelope would only fail on it.
            is_bare = archive and str((archive.config.get("envelope") or {}).get("enabled")).lower() == "false"
            if is_bare or (servable.name, servable.version) in self._undescribable:
                servable.schema = archive.schema if archive else Schema()
            else:
                servable.schema = await self.api.schema(servable.name, servable.version)
        return servable.schema

    async def unload(self, servable: Servable) -> None:
        await self.api.unregister(servable.name, servable.version)
        await self.look()

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        await self.api.scale(servable.name, servable.version, min_workers, max_workers)
        await self.look()

    async def set_default(self, servable: Servable) -> None:
        await self.api.set_default(servable.name, servable.version)
        await super().set_default(servable)

    async def own_metrics(self) -> bytes:
        return await self.api.own_metrics()

    async def refresh(self) -> None:
        if self._refreshing is None:
            if not self.is_following or time.monotonic() - self._refreshed_at < _FRESH_SECONDS:
                return
            self._refreshing = asyncio.ensure_future(self._ask_torchserve())
        await asyncio.shield(self._refreshing)  # other callers wait for it too

    async def look(self) -> None:
        """Returns with what TorchServe has said since this was called."""
        await self.refresh()
        self._refreshed_at = -math.inf
        await self.refresh()

    async def _ask_torchserve(self) -> None:
        try:
            names, workflows = await self.api.model_names(), await self.api.workflow_names()
            found = [one for name in names for one in await self.api.registrations(name)]
        except Refusal as refusal:
            self.catalogue.trouble, self.is_unreachable = str(refusal), isinstance(refusal, Unreachable)
        else:
            self.catalogue.trouble, self.is_unreachable = "", False
            self._adopt(found, workflows)
        finally:
            self._refreshing, self._refreshed_at = None, time.monotonic()

    def _adopt(self, found: list[Registration], workflows: list[str]) -> None:
        known = {(one.name, one.version, one.is_workflow): one for one in [*self.catalogue.servables(), *self.expected]}
        node_prefixes = tuple(f"{workflow}__" for workflow in workflows)
        current = []
        for registration in (one for one in found if not one.name.startswith(node_prefixes)):
            name, version = registration[:2]
            current.append(known.get((name, version, False)) or Servable(name, version))
            _update(current[-1], registration)
        for name in workflows:
            nodes = [one for one in found if one.name.startswith(f"{name}__")]
            current.append(known.get((name, WORKFLOW_VERSION, True)) or Servable(name, WORKFLOW_VERSION, None, True))
            current[-1].set_ready(all(any(worker.is_ready for worker in node.workers) for node in nodes))
        self._undescribable = {one[:2] for one in found if not one.answers_describe}
        self.expected = [servable for servable in self.expected if servable not in current]
        self.catalogue.replace_all([*current, *self.expected])


def _update(servable: Servable, registration: Registration) -> None:
    # A restarted worker keeps its id and start time. All new workers may mean another archive under this name.
    if {one[:2] for one in servable.workers}.isdisjoint(one[:2] for one in registration.workers):
        servable.schema, servable.has_loaded = None, False
    servable.settings, servable.workers = registration.settings, registration.workers
    servable.set_ready(any(worker.is_ready for worker in registration.workers))
