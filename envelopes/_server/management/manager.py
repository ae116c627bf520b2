"""The changes that TorchServe's API, Triton's calls and the watcher all make, each saved as it is made.

Which version answers is decided in the saved state, and `route` then makes it so. So a server that restarts, or that
shares the state file, comes to the same choice.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from envelopes._archive import Archive, version_order
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.plan import ModelPlan, ModelSettings, plan_for
from envelopes._engine.servable import Servable
from envelopes._server.data_plane import DataPlane
from envelopes._server.management.calls import bad_request, conflict
from envelopes._server.management.state import (
    NEW,
    REGISTERED,
    SERVED,
    UNREGISTERED,
    WORKER_KEYS,
    SavedModel,
    SavedVersion,
    State,
)
from envelopes._server.management.store import Store
from envelopes._server.traffic import Split

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.02
_LOOK_SECONDS = 0.25

logger = logging.getLogger("envelopes")


class Manager:
    """Whoever changes which versions a name has holds `lock(name)` meanwhile."""

    def __init__(
        self, plane: DataPlane, store: Store, state: State, properties: Mapping[str, str], is_watched: bool
    ) -> None:
        self.engine, self.catalogue, self.splits = plane.engine, plane.catalogue, plane.splits
        self.store, self.state = store, state
        self.newcomers: set[tuple[str, str]] = set()  # names and versions that have yet to be given their place
        self.failures: set[Servable] = set()  # saved as having failed, and still being tried
        self._properties = properties
        self._is_watched = is_watched
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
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
        await asyncio.gather(*self._changes, *(split.close() for split in self.splits.values()), return_exceptions=True)

    def exactly(self, name: str, version: str) -> Servable | None:
        """Unlike a request, a change never takes `1` to mean `1.0`."""
        servable = self.catalogue.lookup(name, version)
        return servable if servable is not None and servable.version == version else None

    def plan(self, archive: Archive, name: str = "") -> ModelPlan:
        try:
            return plan_for(archive, self._properties, name)._replace(copies_folder=self._is_watched)
        except LaunchError as error:
            raise bad_request(str(error)) from None

    def saved_version(self, archive: Archive, status: str = SERVED) -> SavedVersion:
        return SavedVersion(self.store.url_of(archive), archive.name, archive.digest, status)

    async def register(self, archive: Archive, name: str, saved: SavedVersion, waits: bool = True) -> None:
        """If nobody waits, the model is listed at once, so that a script can follow its workers."""
        plan = saved.applied_to(self.plan(archive, name))
        idle = plan._replace(settings=plan.settings._replace(min_workers=0, max_workers=0))

        def keep_away(model: SavedModel) -> None:
            if not model.knows(archive):
                model.versions[archive.version] = self.saved_version(archive, UNREGISTERED)

        try:
            servable = await self.load(plan if waits else idle)
        except Refusal as refusal:
            if refusal.status == 500:
                await self.save(name, keep_away)
            raise
        others = [one.version for one in self.catalogue.versions(name) if one is not servable]
        default = self.catalogue.find(name).version

        def add(model: SavedModel) -> None:
            model.versions[archive.version] = saved
            model.default = model.default if model.default in others else default

        await self.save(name, add)
        await self.route(name)
        if not waits and plan.settings.min_workers:
            self.start_unawaited(self.scale(servable, *plan.settings[:2]))

    async def unregister(self, servable: Servable, waits: bool = True) -> None:
        def remove(model: SavedModel) -> None:
            model.versions[servable.version] = self.saved_version(archive_of(servable), UNREGISTERED)
            model.hand_over(servable.version, "")

        await self.save(servable.name, remove)
        unloading = self.start(self.unload(servable))
        await (unloading if waits else asyncio.sleep(0))
        unloading.cancel()

    async def load(self, plan: ModelPlan) -> Servable:
        """A load is given up once its file has gone or changed, since whoever did that has withdrawn it."""
        others, archive = self.catalogue.versions(plan.name), plan.archive
        if any(one.is_workflow != archive.is_workflow for one in others):
            raise conflict(f"a model and a workflow cannot both be {plan.name!r}")
        say(f"Loading {Servable.planned(plan).title} from {archive.path}")
        loading = asyncio.ensure_future(self.engine.load(plan))
        try:
            while not loading.done():
                await asyncio.wait([loading], timeout=_LOOK_SECONDS)
                if not await asyncio.to_thread(archive.is_in_place):
                    loading.cancel()
                    (found,) = await asyncio.gather(loading, return_exceptions=True)
                    if isinstance(found, Servable) and all(one.version != plan.version for one in others):
                        await self.unload(found)
                    raise conflict(f"{archive.path} was changed or removed while it loaded")
        finally:
            loading.cancel()
        servable = loading.result()
        say(f"Registered {servable.title} with no workers" if servable.is_switched_off else f"Loaded {servable.title}")
        return servable

    async def unload(self, servable: Servable) -> None:
        if servable in self.catalogue.versions(servable.name):
            unloading = asyncio.ensure_future(self.engine.unload(servable))
            await asyncio.sleep(0)  # which takes it off the list
            await self.route(servable.name)
            await unloading
            say(f"Unloaded {servable.title}")

    async def roll_out(
        self, archive: Archive, name: str, predecessor: Servable | None, is_asked: bool = False
    ) -> Servable:
        """Loads a file of the store. `predecessor` is what it takes the place of, and goes once it is ready."""
        saved, key = self.state.of(name).versions, (name, archive.version)
        earlier = saved.get(predecessor.version) if predecessor else None
        plan = self._successor(self.plan(archive, name), predecessor)
        plan = self.state.of(name).applied_to(earlier.applied_to(plan) if earlier else plan)
        if self.exactly(*key) is None:
            self.newcomers.add(key)
        try:
            servable = await self.load(plan)
            await self.place(servable, predecessor, is_asked)
        except Refusal as refusal:
            if refusal.status == 500 and key in self.newcomers:
                await self.save_failure(archive, name)
            raise
        finally:
            self.newcomers.discard(key)
        if predecessor is not None and predecessor.version != servable.version:
            await self.unload(predecessor)
        return servable

    async def place(self, servable: Servable, predecessor: Servable | None = None, is_asked: bool = False) -> None:
        """A version that has loaded becomes the default if it replaces that, or if that has failed.

        So does a newcomer that is higher, unless the state knows it: then its turn has been, here or on a replica.
        """
        name, version, archive = servable.name, servable.version, archive_of(servable)
        default = self.catalogue.find(name)
        takes_over = default is predecessor or bool(servable.is_ready and default.load_error and not default.is_ready)
        is_higher = servable.is_ready and version_order(version) >= version_order(default.version)
        is_higher &= (name, version) in self.newcomers

        def add(model: SavedModel) -> None:
            is_known = model.knows(archive) and model.versions[version].digest == archive.digest
            earlier = model.versions.get(version)
            if predecessor is not None and predecessor.version != version:
                replaced = model.versions.pop(predecessor.version, earlier)
                earlier = earlier if is_known else replaced
                model.hand_over(predecessor.version, version)
            is_registered = is_asked or (earlier is not None and earlier.status == REGISTERED)
            saved = model.versions[version] = self.saved_version(archive, REGISTERED if is_registered else SERVED)
            if earlier is not None:
                saved.settings, saved.instead_of = earlier.settings, earlier.instead_of
                saved.handler, saved.runtime = earlier.handler, earlier.runtime
            if takes_over or (is_higher and not is_known and not self._has_higher_default(model, version)):
                model.default = version

        if is_asked or name in self.state.models or {*self.catalogue.versions(name)} - {servable, predecessor}:
            await self.save(name, add)
            await self.route(name)
        if takes_over:
            await self.switch_to(servable)
        if self.state.of(name).weights and version not in (*self.state.of(name).weights, self.state.of(name).shadow):
            say(f"{servable.title} has no share of the traffic of {name}, which is split")

    async def save_workers(self, servable: Servable, least: int, most: int) -> None:
        def choose(model: SavedModel) -> None:
            saved = model.versions.setdefault(servable.version, self.saved_version(archive_of(servable), NEW))
            saved.choose(archive_of(servable), dict(zip(WORKER_KEYS, (least, most))))

        await self.save(servable.name, choose)

    async def scale(self, servable: Servable, least: int, most: int) -> None:
        try:
            await self.engine.scale(servable, least, most)
        except Refusal as refusal:
            if refusal.status == 500 and not servable.has_loaded:
                self.failures.add(servable)
                await self.save_failure(archive_of(servable), servable.name)
            raise

    async def make_ready(self, servable: Servable, like: ModelSettings) -> None:
        """A register call gives no workers unless it asks for some, and TorchServe would then refuse every request."""
        if servable.is_switched_off:
            least, most = (max(count, 1) for count in like[:2])
            say(f"{servable.title} has no workers, so it gets {least} before it gets requests")
            try:
                await self.engine.scale(servable, least, most)
            except Refusal:
                await self.engine.scale(servable, 0, 0)
                raise
            await self.save_workers(servable, least, most)
        elif servable.is_on_demand and not servable.has_loaded:
            await self.engine.scale(servable, *servable.settings[:2])
        await until_loaded(servable)
        if not servable.is_ready:
            raise servable.unavailable()

    async def choose(self, name: str, default: str = "", weights: Mapping[str, float] = {}, shadow: str = "") -> None:
        """The user's word on who answers. It also holds against versions that are still trying to load."""
        listed = {one.version: self.saved_version(archive_of(one)) for one in self.catalogue.versions(name)}

        def choose(model: SavedModel) -> None:
            model.default, model.weights, model.shadow = default or model.default, dict(weights), shadow
            model.versions = listed | model.versions
            for saved in model.versions.values():
                saved.status = SERVED if saved.status == NEW else saved.status

        await self.save(name, choose)
        if servable := self.exactly(name, default):
            await self.switch_to(servable)
        await self.route(name)

    async def route(self, name: str) -> None:
        """Sends requests where the saved state says, as far as those versions can take them."""
        model, split = self.state.of(name), self.splits.get(name)
        default, wanted = self.catalogue.lookup(name), self.exactly(name, model.default)
        weighted = [self.exactly(name, version) for version, weight in model.weights.items() if weight]
        shadow = self.exactly(name, model.shadow) if any(weighted) else None
        if split is not None and not (any(weighted) and (split.weights, split.shadow) == (model.weights, shadow)):
            self.start_unawaited(self.splits.pop(name).close())
        if any(weighted) and name not in self.splits:
            self.splits[name] = Split(self.engine, name, model.weights, shadow)
        for servable in self.catalogue.versions(name) if split or any(weighted) else ():
            servable.is_shadow = servable is shadow
        if default is not None and wanted is not None and (wanted.is_ready or not default.is_ready):
            await self.switch_to(wanted)

    async def switch_to(self, servable: Servable) -> None:
        if not self.catalogue.is_default(servable):
            await self.engine.set_default(servable)
            say(f"The default version of {servable.name} is now {servable.version}")

    async def save_failure(self, archive: Archive, name: str) -> None:
        def mark(model: SavedModel) -> None:
            saved = model.versions.get(archive.version)
            if saved is None or saved.digest != archive.digest or saved.status == UNREGISTERED:
                saved = model.versions[archive.version] = self.saved_version(archive, NEW)
            saved.failed = True

        await self.save(name, mark)

    async def save(self, name: str, edit: Callable[[SavedModel], None]) -> None:
        """With the versions that are served now, since those that come later must be told from them."""
        placed = [one for one in self.catalogue.versions(name) if (name, one.version) not in self.newcomers]
        default = next((one.version for one in placed if self.catalogue.is_default(one)), "")

        def change(model: SavedModel) -> None:
            for servable in placed:
                saved, now = model.versions.get(servable.version), self.saved_version(archive_of(servable))
                if saved is None or (saved.status in (UNREGISTERED, NEW) and saved.digest != now.digest):
                    model.versions[servable.version] = now
            model.default = model.default or default
            edit(model)

        await self.state.change(name, change)

    def _has_higher_default(self, model: SavedModel, version: str) -> bool:
        """One that is in the store, and that this server has yet to load."""
        saved = model.versions.get(model.default)
        if saved is None or version_order(model.default) <= version_order(version):
            return False
        archive = self.store.read(self.store.path_of(saved.file))
        return not isinstance(archive, str) and archive.version == model.default

    def _successor(self, plan: ModelPlan, predecessor: Servable | None) -> ModelPlan:
        """What a snapshot set stays, such as the workers, unless the new archive changes it."""
        if predecessor is None:
            return plan
        before, running = self.plan(archive_of(predecessor), plan.name).settings, predecessor.settings
        settings = [now if old == new else new for old, now, new in zip(before, running, plan.settings)]
        settings[:2] = running[:2] if before[:2] == plan.settings[:2] else plan.settings[:2]
        return plan._replace(settings=ModelSettings(*settings))

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._changes.discard(task)
        with contextlib.suppress(asyncio.CancelledError):
            error = task.exception()
            if error is not None and not isinstance(error, Refusal):
                logger.error("A change to the models failed", exc_info=error)


def archive_of(servable: Servable) -> Archive:
    assert servable.plan is not None
    return servable.plan.archive


def is_from(servable: Servable | None, archive: Archive) -> bool:
    """Whether it was loaded from that file, as it is now."""
    loaded = archive_of(servable) if servable else None
    return loaded is not None and (loaded.path, loaded.fingerprint) == (archive.path, archive.fingerprint)


async def until_loaded(servable: Servable) -> None:
    """Returns once it is ready, has failed, is switched off, or has had its time to start."""
    for _ in range(round(servable.settings.startup_timeout / _POLL_SECONDS)):
        if servable.is_ready or servable.load_error or servable.is_switched_off:
            return
        await asyncio.sleep(_POLL_SECONDS)
