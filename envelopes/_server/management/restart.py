"""How saved state changes the models that a server starts with, and which of them become the defaults."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envelopes._archive import version_order
from envelopes._engine.console import say
from envelopes._engine.plan import ModelPlan, plan_for
from envelopes._engine.servable import Servable
from envelopes._server.data_plane import DataPlane
from envelopes._server.management.manager import Manager, archive_of
from envelopes._server.management.state import REGISTERED, SavedModel, State
from envelopes._server.management.store import Store

_POLL_SECONDS, _LATER_POLL_SECONDS = 0.02, 0.25


class FirstModels(NamedTuple):
    plans: Sequence[ModelPlan] = ()  # each name's default before its other versions
    newcomers: Sequence[ModelPlan] = ()  # each becomes the default once it has loaded
    unproven: Sequence[ModelPlan] = ()  # defaults that nobody chose, which give way if they fail to load


def restore(
    configured: Sequence[ModelPlan], store: Store, state: State, properties: Mapping[str, str], takes_highest: bool
) -> FirstModels:
    """Unless the configuration `takes_highest`, the first of each name in it is one that the user chose."""
    by_name: dict[str, list[ModelPlan]] = {name: [] for name in state.models}
    for plan in configured:
        by_name.setdefault(plan.name, []).append(plan)
    plans, newcomers, unproven = list[ModelPlan](), list[ModelPlan](), list[ModelPlan]()
    for name, listed in sorted(by_name.items()):
        model = state.of(name)
        versions = _as_saved(name, model, listed, store, properties)
        if not versions:
            continue
        versions.sort(key=lambda one: version_order(one.version), reverse=True)
        candidates = [one for one in versions if takes_highest or (listed and one.version == listed[0].version)]
        saved = [one for one in versions if one.version == model.default]
        working = [one for one in candidates if not model.has_failed(one.archive)]
        default = (saved or working or versions)[0]
        known = [default, *(one for one in versions if model.knows(one.archive))]
        newest = max(version_order(one.version) for one in known)
        plans += [default, *(one for one in versions if one is not default)]
        newcomers += [one for one in candidates if version_order(one.version) > newest]
        if takes_highest and not saved and len(versions) > 1:
            unproven.append(default)
    return FirstModels(plans, newcomers, unproven)


def _as_saved(
    name: str, model: SavedModel, listed: list[ModelPlan], store: Store, properties: Mapping[str, str]
) -> list[ModelPlan]:
    plans = list(listed)
    for version, saved in model.versions.items():
        path = store.path_of(saved.file)
        if saved.status == REGISTERED:
            archive = store.read(path)
            if isinstance(archive, str) or archive.name != saved.model:
                say(f"{name} {version} was registered from {path}, which no longer holds it.")
            else:
                plan = next((one for one in plans if one.archive.path == path), None)
                plans = [one for one in plans if one.version != archive.version]
                plans.append(saved.applied_to(plan or plan_for(archive, properties, name)))
        elif any((one.archive.path, one.version) == (path, version) for one in plans):  # of two, the one that served
            plans = [one for one in plans if one.version != version or one.archive.path == path]
    for plan in plans:
        if model.keeps_away(plan.archive):
            say(f"{name} {plan.version} stays unregistered, until it is registered or {plan.archive.path} changes.")
    return [model.applied_to(plan) for plan in plans if not model.keeps_away(plan.archive)]


class Defaults:
    """Follows the first models as they load. The engine never gives up on one that fails, so neither does this."""

    def __init__(self, plane: DataPlane, manager: Manager, first: FirstModels) -> None:
        self._plane, self._manager, self._catalogue = plane, manager, manager.catalogue
        plane.is_starting = bool(first.newcomers or first.unproven)
        self._newcomers = {self._catalogue.find(plan.name, plan.version) for plan in first.newcomers}
        self._unproven = {self._catalogue.find(plan.name, plan.version) for plan in first.unproven}
        manager.newcomers |= {(plan.name, plan.version) for plan in first.newcomers}
        for servable in self._catalogue.servables():
            model = manager.state.of(servable.name)
            if model.has_failed(archive_of(servable)):
                manager.failures.add(servable)
                servable.has_failed = True
                # The server was ready without it, unless its file has taken the place of the one that served.
                is_stand_in = self._catalogue.is_default(servable) and model.default not in ("", servable.version)
                servable.is_required = is_stand_in

    async def follow(self) -> None:
        """The server is not ready until each newcomer has taken its place, or has failed."""
        manager, plane = self._manager, self._plane
        for servable in self._newcomers:
            if servable.is_on_demand:
                manager.start_unawaited(manager.engine.scale(servable, *servable.settings[:2]))
        while True:
            is_waiting = plane.is_starting and self._is_waiting()
            await self._look()
            plane.is_starting = plane.is_starting and (is_waiting or self._is_waiting())
            await asyncio.sleep(_POLL_SECONDS if plane.is_starting else _LATER_POLL_SECONDS)

    def _is_waiting(self) -> bool:
        newcomers = self._newcomers - self._manager.failures
        defaults = [*self._unproven, *filter(None, (self._catalogue.lookup(one.name) for one in newcomers))]
        return any(map(_may_load, newcomers)) or any(_may_load(one) and not one.is_ready for one in defaults)

    async def _look(self) -> None:
        manager = self._manager
        for servable in list(self._unproven):
            if servable.has_loaded or not self._catalogue.is_default(servable):
                self._unproven.discard(servable)
            elif servable.load_error:
                await self._give_way(servable)
        for servable in sorted(self._newcomers | manager.failures, key=lambda one: version_order(one.version))[::-1]:
            is_listed = manager.exactly(servable.name, servable.version) is servable
            if not is_listed or servable.has_loaded:
                await self._release(servable, is_listed)
            elif servable.load_error and servable not in manager.failures:
                if self._catalogue.find(servable.name).is_ready:
                    manager.failures.add(servable)
                    await manager.save_failure(archive_of(servable), servable.name)
                    servable.is_required = False
                    say(f"The default stays {self._catalogue.find(servable.name).title}, until {servable.title} loads.")

    async def _give_way(self, servable: Servable) -> None:
        others = [one for one in self._catalogue.versions(servable.name) if _may_load(one)]
        if others and not self._manager.exactly(servable.name, self._manager.state.of(servable.name).default):
            self._unproven.add(others[-1])
            self._newcomers.add(servable)
            self._manager.newcomers.add((servable.name, servable.version))
            await self._manager.switch_to(others[-1])

    async def _release(self, servable: Servable, is_listed: bool) -> None:
        manager = self._manager
        if is_listed and await asyncio.to_thread(archive_of(servable).is_in_place):
            await manager.place(servable)
        if servable in self._newcomers:
            manager.newcomers.discard((servable.name, servable.version))
        self._newcomers.discard(servable)
        manager.failures.discard(servable)


def _may_load(servable: Servable) -> bool:
    return not (servable.load_error or servable.is_switched_off)
