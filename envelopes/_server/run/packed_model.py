"""The model of `envelopes serve MODEL`: packed into a store of its own, and under `--watch` again at each edit."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from envelopes._archive import read_archive
from envelopes._engine.console import say
from envelopes._engine.engine import Engine
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.plan import plan_for
from envelopes._pack import packer
from envelopes._pack.order import Order
from envelopes._pack.trial_process import TrialProcess

_POLL_SECONDS = 0.05
_Stamp = tuple[int, int, int]


class PackedModel:
    def __init__(self, order: Order, trial: TrialProcess) -> None:
        """Packs it for the first time. Raises ValueError or OSError for a mistake."""
        self._order, self._trial = order, trial
        self._sources = {path for path in (order.config_file, order.handler and order.handler.path) if path}
        self._snapshot = Snapshot(self._sources)
        self._notes: list[str] = []
        say(f"Packing {order.name} {order.version}")
        self._pack(self._sources)
        self._snapshot.extend(self._sources)

    @property
    def properties(self) -> dict[str, str]:
        """The server's settings that the user's options imply."""
        return {"install_py_dep_per_model": "true"} if self._order.requirements_file else {}

    async def follow(self, engine: Engine, properties: Mapping[str, str]) -> None:
        """Never returns."""
        say(f"Watching the files of {self._order.name}")
        while True:
            await self._next_edit()
            started = time.monotonic()
            try:
                if archive := await self._pack_unless_edited():
                    servable = await engine.load(plan_for(read_archive(archive), properties))
                    say(f"Reloaded {servable.title} ({time.monotonic() - started:.1f} s)")
            except (ValueError, OSError, LaunchError, Refusal) as error:
                say(f"Not reloaded, so the old code keeps serving: {error}")

    async def _next_edit(self) -> None:
        """Returns once the files have changed and then rested, since an editor may save in several steps."""
        has_changed = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if await asyncio.to_thread(self._snapshot.has_changed):
                self._snapshot, has_changed = Snapshot(self._sources), True
            elif has_changed:
                return

    async def _pack_unless_edited(self) -> Path | None:
        """A further edit ends the trial. Otherwise a handler that hangs could never be mended."""
        read: set[Path] = set()
        packing = asyncio.ensure_future(asyncio.to_thread(self._pack, read))
        try:
            while not (await asyncio.wait([packing], timeout=_POLL_SECONDS))[0]:
                if self._snapshot.has_changed():
                    return None
            return packing.result()
        finally:
            while not packing.done():  # the trial may not have begun yet
                self._trial.stop()
                await asyncio.wait([packing], timeout=_POLL_SECONDS)
            packing.exception()  # so that asyncio does not report it
            self._sources |= read
            self._snapshot.extend(read)

    def _pack(self, read: set[Path]) -> Path:
        archive, findings = packer.pack(self._order, self._trial, read, say)
        for note in findings.notes:
            if note not in self._notes:
                say(note)
        self._notes = findings.notes
        return archive


class Snapshot:
    """`sources` are files, and folders whose content was packed. It polls, which works on every kind of mount.

    A Python file beside one of them counts too, since a failed import may be mended by writing it.
    """

    def __init__(self, sources: Iterable[Path]) -> None:
        self._sources = set(sources)
        self._stamps = self._current()

    def extend(self, sources: Iterable[Path]) -> None:
        """What was known keeps its old stamp, so that an edit during packing is not missed."""
        known = self._watched()
        self._sources.update(sources)
        self._stamps |= {path: stamp for path, stamp in self._current().items() if path not in known}

    def has_changed(self) -> bool:
        return self._current() != self._stamps

    def _watched(self) -> set[Path]:
        folders = {path for path in self._sources if path.is_dir()}
        homes = {path.parent for path in self._sources if path.suffix == ".py"}
        found = [
            *(one for folder in folders for one in folder.glob("*")),
            *(one for home in homes for one in home.glob("*.py")),
        ]
        # Editors keep their locks and backups beside a file.
        return self._sources | {path for path in found if not path.name.startswith(".") and not path.name.endswith("~")}

    def _current(self) -> dict[Path, _Stamp]:
        stamps = {}
        for path in self._watched():
            try:
                if path.is_file():
                    status = path.stat()
                    stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
            except OSError:  # removed just now
                continue
        return stamps
