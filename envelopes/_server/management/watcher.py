"""`--watch`: follows a model store, and the choices that other servers save in its state file.

The store is polled, since a network or FUSE mount sends no events. A file is acted on once it has stopped changing, and
once only. What a file replaces goes only when that file has loaded.
"""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._server.management.manager import Manager, archive_of, is_from
from envelopes._server.management.state import REGISTERED, SavedVersion

_POLL_SECONDS = 0.25
_FILE_REST_SECONDS = 0.5
_FOLDER_REST_SECONDS = 2  # unlike a zip file, a folder does not show whether it is whole
_ABSENCE_SECONDS = 1
_RETRY_SECONDS = 15, 900  # at first and at most


class _File:
    """One state of one file of the store."""

    def __init__(self, fingerprint: int, due: float) -> None:
        self.fingerprint = fingerprint
        self.due = due  # when to load it
        self.is_new = due != math.inf  # it has not been tried yet
        self.failed_name = ""  # its model's, while that fails to load
        self.retry_seconds = _RETRY_SECONDS[0]
        self.twin: Path | None = None  # another file with its name and version, for which it waits


class Watcher:
    """`fingerprints` are the store's from before its first models were read, so that no change is missed."""

    def __init__(self, manager: Manager, fingerprints: Mapping[Path, int]) -> None:
        self._manager = manager
        self._files = {path: _File(found, math.inf) for path, found in fingerprints.items()}
        self._missing_since: dict[Path, float] = {}
        self._busy: set[Path] = set()
        self._behind: dict[str, float] = {}  # when to follow the saved state of each of these models
        self._following: set[str] = set()
        self._troubles: dict[str, str] = {}

    async def run(self) -> None:
        say(f"Watching {self._manager.store.folder}")
        while True:
            started = time.monotonic()
            for what, look in (("state file", self._look_at_state), ("model store", self._look_at_store)):
                try:
                    await look()
                    self._troubles.pop(what, "")
                except (OSError, ValueError, Refusal) as error:
                    if self._troubles.get(what) != str(error):
                        say(f"Cannot follow the {what}, so the models stay as they are: {error}")
                    self._troubles[what] = str(error)
            await asyncio.sleep(max(_POLL_SECONDS, 10 * min(time.monotonic() - started, 1)))

    async def _look_at_store(self) -> None:
        self._note(*await asyncio.to_thread(self._scan, {*map(_path, self._servables())}))
        self._act()

    async def _look_at_state(self) -> None:
        """Requests are routed at once, so that a rollback never waits for a load."""
        manager, state = self._manager, self._manager.state
        await state.refresh()
        self._behind |= dict.fromkeys(state.news, 0)
        state.news = set()
        for name in {*state.models, *manager.splits}:
            await manager.route(name)
        for name in [name for name, due in self._behind.items() if due <= time.monotonic()]:
            if name not in self._following:
                del self._behind[name]
                self._following.add(name)
                manager.start_unawaited(self._follow(name))

    async def _follow(self, name: str) -> None:
        """A version that answers here is kept until the one that should can."""
        manager = self._manager
        try:
            async with manager.lock(name):
                for version in manager.state.of(name).versions:
                    await self._follow_version(name, version)
                await manager.route(name)
                model = manager.state.of(name)
                for servable in sorted(manager.catalogue.versions(name), key=manager.catalogue.is_default):
                    goes = model.keeps_away(archive_of(servable))
                    if not goes and (servable.is_switched_off or self._workers(servable)[0]):
                        continue
                    if manager.catalogue.is_default(servable) and model.default not in ("", servable.version):
                        self._behind.setdefault(name, time.monotonic() + _ABSENCE_SECONDS)
                    else:
                        await (manager.unload(servable) if goes else manager.engine.scale(servable, 0, 0))
        finally:
            self._following.discard(name)

    async def _follow_version(self, name: str, version: str) -> None:
        manager, servable = self._manager, self._manager.exactly(name, version)
        saved = manager.state.of(name).versions.get(version)
        try:
            if saved is not None and saved.status == REGISTERED and not _is_as_saved(servable, saved):
                archive = await asyncio.to_thread(manager.store.read, manager.store.path_of(saved.file))
                if not isinstance(archive, str) and (archive.name, archive.version) == (saved.model, version):
                    await manager.load(saved.applied_to(manager.plan(archive, name)))
                elif servable is None:  # a network mount may show the file a little later
                    self._behind.setdefault(name, time.monotonic() + _RETRY_SECONDS[0])
            elif servable is not None and (workers := self._workers(servable))[0] and workers != servable.settings[:2]:
                await manager.engine.scale(servable, *workers)
        except Refusal as refusal:
            say(f"Cannot follow the state file, and will try again in {_RETRY_SECONDS[0]} s: {refusal}")
            self._behind.setdefault(name, time.monotonic() + _RETRY_SECONDS[0])

    def _workers(self, servable: Servable) -> tuple[int, int]:
        """As saved, or else as they are."""
        assert servable.plan is not None
        running = servable.plan._replace(settings=servable.settings)
        return self._manager.state.of(servable.name).applied_to(running).settings[:2]

    def _servables(self) -> list[Servable]:
        folder = self._manager.store.folder
        return [one for one in self._manager.catalogue.servables() if _path(one).parent == folder]

    def _scan(self, in_use: set[Path]) -> tuple[dict[Path, int], set[Path]]:
        """A folder that is being copied anew may lack its manifest for a while, and is not missing."""
        return self._manager.store.fingerprints(), {path for path in in_use if not os.path.exists(path)}

    def _note(self, fingerprints: dict[Path, int], missing: set[Path]) -> None:
        now, known = time.monotonic(), self._files
        self._missing_since = {path: self._missing_since.get(path, now) for path in missing}
        self._files = {
            path: known[path]
            if path in known and known[path].fingerprint == fingerprint
            else _File(fingerprint, now + (_FOLDER_REST_SECONDS if os.path.isdir(path) else _FILE_REST_SECONDS))
            for path, fingerprint in fingerprints.items()
        }

    def _act(self) -> None:
        now = time.monotonic()
        for path, file in self._files.items():
            if file.due <= now and path not in self._busy:
                self._begin(path, self._load(path, file))
        for servable in self._servables():
            path = _path(servable)
            is_gone = now - self._missing_since.get(path, now) >= _ABSENCE_SECONDS
            if is_gone and path not in self._busy and not self._awaits_successor(servable):
                self._begin(path, self._unload(servable))

    def _begin(self, path: Path, change: Coroutine[Any, Any, None]) -> None:
        self._busy.add(path)
        self._manager.start(change).add_done_callback(lambda _: self._busy.discard(path))

    def _awaits_successor(self, servable: Servable) -> bool:
        """One step may remove a model's file and add another. The old model then stays until the new one serves."""
        in_use = set(map(_path, self._servables()))
        added = [file for path, file in self._files.items() if path not in in_use]
        if any(file.twin == _path(servable) for file in added):
            return True
        if any(one.is_ready and one is not servable for one in self._manager.catalogue.versions(servable.name)):
            return False
        return servable.is_ready and any(file.is_new or file.failed_name == servable.name for file in added)

    async def _unload(self, servable: Servable) -> None:
        async with self._manager.lock(servable.name):
            await self._manager.unload(servable)

    async def _load(self, path: Path, file: _File) -> None:
        file.due = math.inf
        try:
            archive = await asyncio.to_thread(self._manager.store.read, path)
            if isinstance(archive, str):
                say(f"Not loaded, until it changes again: {archive}")
                return
            for name in self._names_for(archive):
                async with self._manager.lock(name):
                    await self._load_as(name, archive, file)
            for workflow in [one for one in self._manager.catalogue.servables() if _has_old_node(one, archive)]:
                async with self._manager.lock(name := workflow.name):
                    if workflow.plan and self._manager.exactly(name, workflow.version) is workflow:
                        await self._manager.load(workflow.plan)
            file.failed_name = ""
        except Refusal as refusal:
            file.twin, file.failed_name = None, name
            if refusal.status < 500:
                say(f"Not loaded, until it changes again: {refusal}")
            else:  # the engine has printed the error
                say(f"{path} will be tried again when it changes, or in {file.retry_seconds} s.")
                file.due = time.monotonic() + file.retry_seconds
                file.retry_seconds = min(2 * file.retry_seconds, _RETRY_SECONDS[1])
        finally:
            file.is_new = False

    def _names_for(self, archive: Archive) -> list[str]:
        """A snapshot or a management call may have given this file's model other names than its own."""
        from_here = [one for one in self._servables() if _path(one) == archive.path]
        names = {one.name for one in from_here if archive_of(one).name == archive.name}
        if self._manager.state.of(archive.name).knows(archive):  # a replica was quicker
            names.add(archive.name)
        return sorted(names) or [archive.name]

    async def _load_as(self, name: str, archive: Archive, file: _File) -> None:
        manager, path = self._manager, archive.path
        if manager.state.of(name).keeps_away(archive):
            say(f"{name} {archive.version} stays unregistered, since {path} holds what it did.")
            return
        same = manager.exactly(name, archive.version)
        if same and _path(same) != path and await self._still_holds(same):
            if file.twin != _path(same):
                say(f"Not loaded: {path} is {same.title}, and so is {_path(same)}; remove one.")
            file.twin, file.due = _path(same), time.monotonic() + _ABSENCE_SECONDS
            return
        from_here = [one for one in self._servables() if _path(one) == path and one is not same]
        if not is_from(same, archive):
            predecessor = next((one for one in from_here if one.name == name), same)
            await manager.roll_out(archive, name, predecessor)
        file.twin = None
        for servable in from_here:
            if servable.name == name or archive_of(servable).name != archive.name:
                await manager.unload(servable)

    async def _still_holds(self, servable: Servable) -> bool:
        """Whether its file still has its name and version."""
        path = _path(servable)
        if path not in self._files:
            return await asyncio.to_thread(os.path.exists, path)
        now = await asyncio.to_thread(self._manager.store.read, path)
        return isinstance(now, str) or (now.name, now.version) == (archive_of(servable).name, servable.version)


def _is_as_saved(servable: Servable | None, saved: SavedVersion) -> bool:
    """In all but its workers, which can change with no new load."""
    if servable is None or servable.plan is None:
        return False
    wanted = saved.applied_to(servable.plan)
    return (wanted.archive.handler, wanted.settings[2:]) == (servable.plan.archive.handler, servable.plan.settings[2:])


def _has_old_node(workflow: Servable, archive: Archive) -> bool:
    used = [node.archive for node in workflow.nodes if node.archive.path == archive.path and not archive.is_workflow]
    return any(one.digest != archive.digest for one in used)


def _path(servable: Servable) -> Path:
    return archive_of(servable).path
