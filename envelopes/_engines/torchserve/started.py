"""A TorchServe that is our child, on private loopback ports."""

from __future__ import annotations

import asyncio
import contextlib
import textwrap
from collections.abc import Mapping, Sequence

from envelopes._engines.console import say
from envelopes._engines.errors import LaunchError, Refusal
from envelopes._engines.plan import ModelPlan
from envelopes._engines.servable import NO_ERROR, Servable
from envelopes._engines.torchserve.api import TorchServeApi
from envelopes._engines.torchserve.connections import Unreachable
from envelopes._engines.torchserve.frontend import Frontend, run_frontend
from envelopes._engines.torchserve.frontend_engine import FrontendEngine
from envelopes._engines.torchserve.logs import LogReader

_POLL_SECONDS = 0.1


class StartedEngine(FrontendEngine):
    """`plans` are the first models, each name's default before its other versions."""

    def __init__(
        self, plans: Sequence[ModelPlan], properties: Mapping[str, str], max_bytes: int, verbose: bool
    ) -> None:
        super().__init__()
        self._launching = run_frontend([plan.archive.path for plan in plans], properties, max_bytes, verbose)
        self._log_reader = LogReader(self._on_worker_end, verbose)
        self._stack = contextlib.AsyncExitStack()
        self._frontend: Frontend
        self._has_news = asyncio.Event()
        self._last_deaths: dict[str, str] = {}
        self.expected = [Servable.planned(plan) for plan in plans]
        for servable in self.expected:
            servable.is_required = True
        self.catalogue.replace_all(self.expected)

    async def launch(self) -> None:
        self._frontend = await self._stack.enter_async_context(self._launching)
        self.api = TorchServeApi(self._frontend.addresses)
        self._stack.push_async_callback(self.api.close)
        assert self._frontend.process.stdout is not None
        for work in (self._log_reader.read(self._frontend.process.stdout), self._follow()):
            self._stack.callback(asyncio.ensure_future(work).cancel)

    async def start(self) -> None:
        try:
            await self._wait_for_ports()
            await self._arrange(list(self.expected))
        except Unreachable:
            await asyncio.Future()  # `lost` says why
        except Refusal as refusal:
            raise LaunchError(f"cannot set TorchServe up: {refusal}; run with --verbose for its log") from None

    async def close(self) -> None:
        await self._stack.aclose()

    async def load(self, plan: ModelPlan) -> Servable:
        link = self._frontend.store / plan.archive.path.name
        link.unlink(missing_ok=True)
        link.symlink_to(plan.archive.path.absolute())
        await self.api.register(
            link.name, plan.name, plan.settings._replace(min_workers=abs(plan.settings.min_workers))
        )
        await self.look()
        servable = self.catalogue.find(plan.name, plan.version)
        servable.plan = plan
        return servable

    async def lost(self) -> str:
        status = await self._frontend.process.wait()
        self.is_following, self.catalogue.trouble = False, str(Unreachable())
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"TorchServe {how}; run with --verbose for its whole log"

    async def _wait_for_ports(self) -> None:
        """TorchServe unpacks every archive, and installs its requirements, before it listens."""
        while True:
            try:
                await self.api.model_names()
                return
            except Refusal:
                await asyncio.sleep(_POLL_SECONDS)

    async def _arrange(self, servables: list[Servable]) -> None:
        models = [servable for servable in servables if not servable.is_workflow]
        for name in {servable.name for servable in models}:
            versions = {one.version for one in await self.api.registrations(name)}
            for servable in [servable for servable in models if servable.name == name][::-1]:
                if servable.version in versions:
                    await self.api.set_default(name, servable.version)  # the last to be set is the first
                else:
                    servable.report_failed_load("TorchServe did not accept the archive; its reason is above.")
        self.is_following = True
        self._has_news.set()
        for servable in servables:
            if servable.is_workflow and servable.plan:
                try:
                    await self.api.register_workflow(servable.plan.archive.path.name)
                except Refusal as refusal:
                    servable.report_failed_load(str(refusal))

    async def _follow(self) -> None:
        """Nobody else changes this TorchServe, so it is asked only after a worker's end, until all are back."""
        while True:
            await self._has_news.wait()
            await asyncio.sleep(_POLL_SECONDS)
            self._has_news.clear()
            await self.look()
            if self.catalogue.trouble or not all(map(_is_settled, self.catalogue.servables())):
                self._has_news.set()

    def _on_worker_end(self, model: str, error: str) -> None:
        self._has_news.set()
        servable = next((one for one in self.catalogue.servables() if f"{one.name}_{one.version}" == model), None)
        if servable is not None and not servable.has_loaded:
            servable.report_failed_load(error or NO_ERROR)
            return
        if servable is not None:
            servable.restarts += 1
        if not error:
            say(f"[{model}] A worker has ended.")
        elif self._last_deaths.get(model) != error:
            say(f"[{model}] A worker has died:\n{textwrap.indent(error, '    ')}")
        self._last_deaths[model] = error


def _is_settled(servable: Servable) -> bool:
    return servable.is_switched_off or (servable.is_ready and all(worker.is_ready for worker in servable.workers))
