"""The changes that TorchServe's API, Triton's calls and the watcher all make."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

from envelopes._archive import Archive, version_order
from envelopes._engine.console import say
from envelopes._engine.engine import Engine
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.plan import ModelPlan, ModelSettings, plan_for
from envelopes._engine.servable import Servable
from envelopes._server.management.inventory import Fingerprint, Store

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.02

logger = logging.getLogger("envelopes")


class Manager:
    """Whoever changes which versions a name has holds `lock(name)` meanwhile.

    `first_fingerprints` are the store's from before its first models were read.
    """

    def __init__(
        self,
        engine: Engine,
        store: Store,
        properties: Mapping[str, str],
        first_fingerprints: Mapping[Path, Fingerprint],
        is_watched: bool,
    ) -> None:
        self.engine, self.catalogue, self.store = engine, engine.catalogue, store
        self.first_fingerprints = first_fingerprints
        self._properties = properties
        self._is_watched = is_watched
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._loaded_from: weakref.WeakKeyDictionary[Servable, Fingerprint | None] = weakref.WeakKeyDictionary(
            {one: first_fingerprints.get(one.plan.archive.path) for one in self.catalogue.servables() if one.plan}
        )
        self._changes: set[asyncio.Future[Any]] = set()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def start(self, change: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        """A change runs to its end, though whoever asked for it may leave."""
        task = asyncio.ensure_future(change)
        self._changes.add(task)
        task.add_done_callback(self._forget)
        return asyncio.shield(task)

    def start_unawaited(self, change: Coroutine[Any, Any, Any]) -> None:
        self.start(change).cancel()

    async def close(self) -> None:
        for task in self._changes:
            task.cancel()
        await asyncio.gather(*self._changes, return_exceptions=True)

    def exactly(self, name: str, version: str) -> Servable | None:
        """Unlike a request, a change never takes `1` to mean `1.0`."""
        return next((one for one in self.catalogue.versions(name) if one.version == version), None)

    def is_current(self, servable: Servable, fingerprint: Fingerprint) -> bool:
        return self._loaded_from.get(servable) == fingerprint

    def plan(self, archive: Archive, name: str = "", **overrides: int) -> ModelPlan:
        try:
            return plan_for(archive, self._properties, name, **overrides)._replace(copies_folder=self._is_watched)
        except LaunchError as error:
            raise Refusal(400, str(error), "BadRequestException") from None

    async def load(self, plan: ModelPlan, fingerprint: Fingerprint | None) -> Servable:
        others = self.catalogue.versions(plan.name)
        if any(one.is_workflow != plan.archive.is_workflow for one in others):
            raise Refusal(409, f"a model and a workflow cannot both be {plan.name!r}", "ConflictStatusException")
        say(f"Loading {Servable.planned(plan).title} from {plan.archive.path}")
        servable = await self.engine.load(plan)
        self._loaded_from[servable] = fingerprint
        say(f"Registered {servable.title} with no workers" if servable.is_switched_off else f"Loaded {servable.title}")
        return servable

    async def roll_out(
        self, archive: Archive, name: str, fingerprint: Fingerprint, predecessor: Servable | None
    ) -> Servable:
        """Loads a file of the store. `predecessor` is what it takes the place of, and goes once it is ready.

        A new version becomes the default if it is higher than that, or replaces it, or if the default has failed.
        """
        plan = self._successor(self.plan(archive, name), predecessor)
        is_new = self.exactly(name, archive.version) is None
        servable = await self.load(plan, fingerprint)
        default = self.catalogue.lookup(name)
        if default is not None and default is not servable and (servable.is_ready or default is predecessor):
            is_higher = is_new and version_order(servable.version) > version_order(default.version)
            if is_higher or default is predecessor or (default.load_error and not default.is_ready):
                await self.set_default(servable)
        if predecessor is not None and predecessor.version != servable.version:
            await self.unload(predecessor)
        return servable

    async def set_default(self, servable: Servable) -> None:
        await self.engine.set_default(servable)
        say(f"The default version of {servable.name} is now {servable.version}")

    async def unload(self, servable: Servable) -> None:
        if servable in self.catalogue.versions(servable.name):
            await self.engine.unload(servable)
            say(f"Unloaded {servable.title}")

    def _successor(self, plan: ModelPlan, predecessor: Servable | None) -> ModelPlan:
        """What was set at run time or by a snapshot stays, such as the workers, unless the new archive changes it."""
        if predecessor is None or predecessor.plan is None:
            return plan
        before, running = self.plan(predecessor.plan.archive, plan.name).settings, predecessor.settings
        settings = [now if old == new else new for old, now, new in zip(before, running, plan.settings)]
        settings[:2] = running[:2] if before[:2] == plan.settings[:2] else plan.settings[:2]
        return plan._replace(settings=ModelSettings(*settings))

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._changes.discard(task)
        with contextlib.suppress(asyncio.CancelledError):
            error = task.exception()
            if error is not None and not isinstance(error, Refusal):
                logger.error("A change to the models failed", exc_info=error)


async def until_loaded(servable: Servable) -> None:
    """Returns once it is ready, has failed, is switched off, or has had its time to start."""
    for _ in range(round(servable.settings.startup_timeout / _POLL_SECONDS)):
        if servable.is_ready or servable.load_error or servable.is_switched_off:
            return
        await asyncio.sleep(_POLL_SECONDS)
