"""`--watch`: follows a model store.

The store is polled, since a network or FUSE mount sends no events. A file is acted on once it has stopped changing, and
once only: so a model that was unregistered stays away until its file changes. What a file replaces goes only when that
file has loaded.
"""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._server.management.inventory import Fingerprint
from envelopes._server.management.manager import Manager

_POLL_SECONDS = 0.25
_FILE_REST_SECONDS = 0.5
_FOLDER_REST_SECONDS = 2  # unlike a zip file, a folder does not show whether it is whole
_ABSENCE_SECONDS = 1
_RETRY_SECONDS = 15, 900  # at first and at most


class _File:
    """One state of one file of the store."""

    def __init__(self, fingerprint: Fingerprint, due: float) -> None:
        self.fingerprint = fingerprint
        self.due = due  # when to load it
        self.is_new = due != math.inf  # it has not been tried yet
        self.failed_name = ""  # its model's, while that fails to load
        self.retry_seconds = _RETRY_SECONDS[0]
        self.twin: Path | None = None  # another file with its name and version, for which it waits


class Watcher:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._files = {path: _File(found, math.inf) for path, found in manager.first_fingerprints.items()}
        self._missing_since: dict[Path, float] = {}
        self._busy: set[Path] = set()
        self._trouble = ""

    async def run(self) -> None:
        say(f"Watching {self._manager.store.folder}")
        while True:
            started = time.monotonic()
            try:
                fingerprints, missing = await asyncio.to_thread(self._scan, {*map(_path, self._servables())})
            except OSError as error:
                if self._trouble != str(error):
                    say(f"Cannot read the model store, so the models stay as they are: {error}")
                self._trouble = str(error)
            else:
                self._trouble = ""
                self._note(fingerprints, missing)
                self._act()
            await asyncio.sleep(max(_POLL_SECONDS, 10 * min(time.monotonic() - started, 1)))

    def _servables(self) -> list[Servable]:
        folder = self._manager.store.folder
        return [one for one in self._manager.catalogue.servables() if one.plan and _path(one).parent == folder]

    def _scan(self, in_use: set[Path]) -> tuple[dict[Path, Fingerprint], set[Path]]:
        """A folder that is being copied anew may lack its manifest for a while, and is not missing."""
        return self._manager.store.fingerprints(), {path for path in in_use if not os.path.exists(path)}

    def _note(self, fingerprints: dict[Path, Fingerprint], missing: set[Path]) -> None:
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
            entry = await asyncio.to_thread(self._manager.store.entry, path, file.fingerprint)
            if entry.archive is None:
                say(f"Not loaded, until it changes again: {entry.error}")
                return
            for name in self._names_for(entry.archive):
                async with self._manager.lock(name):
                    await self._load_as(name, entry.archive, file)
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
        names = {one.name for one in from_here if one.plan and one.plan.archive.name == archive.name}
        return sorted(names) or [archive.name]

    async def _load_as(self, name: str, archive: Archive, file: _File) -> None:
        manager, path = self._manager, archive.path
        same = manager.exactly(name, archive.version)
        if same and _path(same) != path and await self._still_holds(same):
            if file.twin != _path(same):
                say(f"Not loaded: {path} is {same.title}, and so is {_path(same)}; remove one.")
            file.twin, file.due = _path(same), time.monotonic() + _ABSENCE_SECONDS
            return
        from_here = [one for one in self._servables() if _path(one) == path and one is not same]
        if not (same and manager.is_current(same, file.fingerprint)):
            predecessor = next((one for one in from_here if one.name == name), same)
            await manager.roll_out(archive, name, file.fingerprint, predecessor)
        file.twin = None
        for servable in from_here:
            if servable.name == name or (servable.plan and servable.plan.archive.name != archive.name):
                await manager.unload(servable)

    async def _still_holds(self, servable: Servable) -> bool:
        """Whether its file still has its name and version."""
        path = _path(servable)
        if path not in self._files:
            return await asyncio.to_thread(os.path.exists, path)
        archive = (await asyncio.to_thread(self._manager.store.entry, path, self._files[path].fingerprint)).archive
        assert servable.plan is not None
        return archive is None or (archive.name, archive.version) == (servable.plan.archive.name, servable.version)


def _path(servable: Servable) -> Path:
    assert servable.plan is not None
    return servable.plan.archive.path
