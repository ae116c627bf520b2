"""Sees the store's models loaded, and reports how each one fares."""

from __future__ import annotations

import asyncio
import textwrap
import time
from collections.abc import Sequence

from envelopes._gateway.catalogue import Catalogue, Servable
from envelopes._gateway.errors import Refusal
from envelopes._gateway.torchserve import Registration, TorchServe
from envelopes._launcher.console import say
from envelopes._launcher.errors import LaunchError
from envelopes._launcher.store import Entry

_POLL_SECONDS = 0.1
_REMINDER_SECONDS = 10
_NO_ERROR = "Its worker ended without an error: it crashed, exited, ran out of memory or passed its startupTimeout."


class Loading:
    def __init__(self, torchserve: TorchServe, entries: Sequence[Entry]) -> None:
        self._torchserve = torchserve
        self._files = {
            Servable(Registration(entry.name, entry.version), entry.is_workflow, entry.fixed_schema): entry.path
            for entry in entries
        }
        self._reported: dict[str, str] = {}
        self.catalogue = Catalogue(torchserve, self._files)

    async def run(self) -> None:
        """Returns when each model has loaded or failed. TorchServe goes on trying those that failed."""
        if self._files:
            say(f"Loading {', '.join(map(_title, self._files))}")
        else:
            say("The store holds no archives (.mar), so the server will not be ready; make one with envelopes pack.")
        await asyncio.gather(self._arrange(), self._report_progress())
        if self._files and all(servable.load_failed for servable in self._files):
            raise LaunchError("no model could be loaded; mend the error above, and start again")

    def on_worker_end(self, model: str, error: str) -> None:
        """TorchServe starts a failed worker again and again, so an error is shown only when it changes."""
        self.catalogue.mark_stale()
        servable = next((one for one in self._files if f"{one.name}_{one.version}" == model), None)
        if servable is not None and not servable.has_loaded:
            if not servable.load_failed or self._reported.get(model) != error:
                self._fail(servable, error or _NO_ERROR)
        elif not error:
            say(f"[{model}] A worker has ended.")
        elif self._reported.get(model) != error:
            say(f"[{model}] A worker has died:\n{textwrap.indent(error, '    ')}")
        self._reported[model] = error

    async def _arrange(self) -> None:
        await self._wait_for_ports()
        models = [servable for servable in self._files if not servable.is_workflow]
        for name in {servable.name for servable in models}:
            workers = {one.version: one.workers for one in await self._torchserve.registrations(name)}
            for servable in [servable for servable in models if servable.name == name][::-1]:
                if servable.version not in workers:
                    self._fail(servable, "TorchServe did not accept the archive; its reason is above.")
                    continue
                await self._torchserve.set_default(name, servable.version)  # the last to be set is the first
                if not workers[servable.version]:
                    self._fail(servable, "model_snapshot gives it no worker; raise its minWorkers.")
        self.catalogue.follow()
        for servable, file in self._files.items():
            if servable.is_workflow:
                try:
                    await self._torchserve.register_workflow(file.name)
                except Refusal as refusal:
                    self._fail(servable, str(refusal))

    async def _wait_for_ports(self) -> None:
        """TorchServe unpacks every archive, and installs its requirements, before it listens."""
        while True:
            try:
                await self._torchserve.model_names()
                return
            except Refusal:
                await asyncio.sleep(_POLL_SECONDS)

    async def _report_progress(self) -> None:
        started = reminded = time.monotonic()
        waiting = list(self._files)
        while waiting:
            await asyncio.sleep(_POLL_SECONDS)
            await self.catalogue.refresh()
            now = time.monotonic()
            for servable in waiting:
                if servable.is_ready:
                    say(f"Loaded {_title(servable)} ({now - started:.1f} s)")
            waiting = [servable for servable in waiting if not (servable.is_ready or servable.load_failed)]
            if waiting and now - reminded >= _REMINDER_SECONDS:
                reminded = now
                say(f"Still loading {', '.join(map(_title, waiting))} ({now - started:.0f} s)")

    def _fail(self, servable: Servable, error: str) -> None:
        servable.load_failed = True
        say(f"Failed to load {_title(servable)} from {self._files[servable]}:\n{textwrap.indent(error, '    ')}")


def _title(servable: Servable) -> str:
    return f"workflow {servable.name}" if servable.is_workflow else f"{servable.name} {servable.version}"
