"""The models and versions that TorchServe has. Only what is found here is ever named to TorchServe."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable

from envelopes._archive.versions import version_order, whole_number
from envelopes._core.errors import quote
from envelopes._gateway.errors import Refusal
from envelopes._gateway.torchserve import Registration, TorchServe, segment
from envelopes._schema.schema import Schema

WORKFLOW_VERSION = "1"

_FRESH_SECONDS = 0.1  # however many callers ask, TorchServe is asked no more often
_RESTART_SECONDS = 30  # for this long after a model loses its last worker, requests queue for the next
_LEAST_PATIENCE_SECONDS = 600  # TorchServe puts no limit on the time in its queue


class Servable:
    """One version of a model, or a workflow. With a `fixed_schema`, its worker is never asked for one."""

    def __init__(
        self, registration: Registration, is_workflow: bool = False, fixed_schema: Schema | None = None
    ) -> None:
        self.name, self.version = registration.name, registration.version
        self.is_workflow = is_workflow
        self.registration = registration
        self.schema = self._fixed_schema = Schema() if is_workflow else fixed_schema
        self.load_failed = False
        self.has_loaded = False
        self._lost_worker_at = -math.inf
        path = f"/{segment(self.name)}/{segment(self.version)}"
        self.predict_target = f"/wfpredict/{segment(self.name)}" if is_workflow else f"/predictions{path}"
        self.explain_target = f"/explanations{path}"

    @property
    def is_ready(self) -> bool:
        return self.registration.has_live_worker

    @property
    def takes_requests(self) -> bool:
        return self.is_ready or time.monotonic() - self._lost_worker_at < _RESTART_SECONDS

    @property
    def patience(self) -> float:
        return max(_LEAST_PATIENCE_SECONDS, self.registration.timeout_seconds)

    def update(self, registration: Registration) -> None:
        # A restarted worker counts as the same one. All new workers may mean another archive under this name.
        if not self.is_workflow and self.registration.workers.isdisjoint(registration.workers):
            self.schema, self.has_loaded = self._fixed_schema, False
        elif self.is_ready and not registration.has_live_worker:
            self._lost_worker_at = time.monotonic()
        self.registration = registration
        if self.is_ready:
            self.has_loaded, self.load_failed = True, False

    def unavailable(self) -> Refusal:
        if self.load_failed:
            why = "failed to load; the server's log has the cause"
        else:
            why = "is not ready: it has no live worker" if self.has_loaded else "is not loaded yet"
        return Refusal(503, f"{self} {why}", "ServiceUnavailableException")

    def __str__(self) -> str:
        return f"model {quote(self.name)} version {quote(self.version)}"


class Catalogue:
    """`expected` are known before TorchServe has them, and readiness waits for them.

    The first of a name is its default. TorchServe is not asked until `follow` is called.
    """

    def __init__(self, torchserve: TorchServe, expected: Iterable[Servable] = ()) -> None:
        self._torchserve = torchserve
        self._expected = list(expected)
        self._models = _by_name(self._expected)
        self._is_following = self._is_stale = False
        self._refreshing: asyncio.Future[None] | None = None
        self._refreshed_at = -math.inf
        self.trouble: Refusal | None = None  # why the last look at TorchServe failed

    def follow(self) -> None:
        self._is_following = True

    def mark_stale(self) -> None:
        """The next inference request has TorchServe asked again."""
        self._is_stale = True

    def names(self) -> list[str]:
        return sorted(self._models)

    def servables(self) -> list[Servable]:
        return [servable for name in self.names() for servable in self.versions(name)]

    def versions(self, name: str) -> list[Servable]:
        """Lowest first."""
        return sorted(self._models.get(name, ()), key=lambda servable: version_order(servable.version))

    async def why_not_ready(self) -> str | None:
        await self.refresh()
        if self.trouble:
            return str(self.trouble)
        waiting = [servable for servable in self.servables() if not servable.is_ready]
        return str(waiting[0].unavailable()) if waiting else None if self._models else "there are no models"

    async def find(self, name: str, version: str = "") -> Servable:
        """As TorchServe has it now. No version means the default."""
        await self.refresh()
        if self.trouble:
            raise Refusal(503, str(self.trouble), "ServiceUnavailableException")
        servable = self._lookup(name, version)
        if servable is not None:
            return servable
        if name not in self._models:
            raise Refusal(404, f"model {quote(name)} is not found", "ModelNotFoundException")
        known = quote([servable.version for servable in self.versions(name)])
        raise Refusal(
            404, f"model {quote(name)} has no version {quote(version)}; it has {known}", "ModelVersionNotFoundException"
        )

    async def find_for_inference(self, name: str, version: str = "") -> Servable:
        """Asks TorchServe only if the last look is stale, or would mean a refusal."""
        servable = self._lookup(name, version)
        if servable is not None and servable.is_ready and not self._is_stale:
            return servable
        return await self.find(name, version)

    async def schema(self, servable: Servable) -> Schema:
        if not (servable.has_loaded and (servable.is_ready or servable.schema is not None)):
            raise servable.unavailable()
        if servable.schema is None:
            if not servable.registration.answers_describe:
                return Schema()
            servable.schema = await self._torchserve.schema(servable.name, servable.version)
        return servable.schema

    async def refresh(self) -> None:
        if self._refreshing is None:
            if not self._is_following or time.monotonic() - self._refreshed_at < _FRESH_SECONDS:
                return
            self._refreshing = asyncio.ensure_future(self._look())
        await asyncio.shield(self._refreshing)  # other callers wait for it too

    def _lookup(self, name: str, version: str) -> Servable | None:
        versions = self._models.get(name)
        if not versions or not version:
            return versions[0] if versions else None
        for servable in versions:
            if servable.version == version:
                return servable
        number = whole_number(version)
        return next((one for one in versions if number is not None and whole_number(one.version) == number), None)

    async def _look(self) -> None:
        self._is_stale = False
        try:
            names, workflows = await self._torchserve.model_names(), await self._torchserve.workflow_names()
            found = [one for name in names for one in await self._torchserve.registrations(name)]
        except Refusal as refusal:
            self.trouble = refusal
        else:
            self.trouble = None
            self._adopt(found, workflows)
        finally:
            self._refreshing, self._refreshed_at = None, time.monotonic()

    def _adopt(self, found: list[Registration], workflows: list[str]) -> None:
        known = {(one.name, one.version, one.is_workflow): one for one in self.servables()}
        node_prefixes = tuple(f"{workflow}__" for workflow in workflows)
        entries = [(one, False) for one in found if not one.name.startswith(node_prefixes)]
        for workflow in workflows:
            is_live = all(one.has_live_worker for one in found if one.name.startswith(f"{workflow}__"))
            entries.append((Registration(workflow, WORKFLOW_VERSION, has_live_worker=is_live), True))
        current = []
        for registration, is_workflow in entries:
            servable = known.get((registration.name, registration.version, is_workflow))
            current.append(servable or Servable(registration, is_workflow))
            current[-1].update(registration)
        self._expected = [servable for servable in self._expected if servable not in current]
        self._models = _by_name([*current, *self._expected])


def _by_name(servables: Iterable[Servable]) -> dict[str, list[Servable]]:
    models: dict[str, list[Servable]] = {}
    for servable in servables:
        models.setdefault(servable.name, []).append(servable)
    return models
