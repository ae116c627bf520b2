"""One model or workflow in a TorchServe that is our child, from its registration to its removal."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import textwrap
import time
import uuid
from pathlib import Path

from envelopes._engine.console import say
from envelopes._engine.errors import Refusal
from envelopes._engine.plan import ModelPlan
from envelopes._engine.servable import NO_ERROR, Servable
from envelopes._engine.torchserve.api import ModelKey, TorchServeApi
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.revival import RETRY_SECONDS, Revival
from envelopes._engine.torchserve.staging import frontends_view, stage_model, stage_workflow
from envelopes._engine.torchserve.traffic import Traffic
from envelopes._tensors.errors import ConfigError

_POLL_SECONDS = 0.02
_LOOK_SECONDS = 0.1, 2  # at first and at most, since each look runs nvidia-smi for every GPU worker


class Deployment:
    """TorchServe is never asked to wait for workers: it would do so on a thread that also serves callers.

    `registry` is held while TorchServe's versions of this name change.
    """

    def __init__(self, api: TorchServeApi, store: Path, plan: ModelPlan, key: ModelKey, registry: asyncio.Lock) -> None:
        self.servable = Servable.planned(plan)
        self.key = key
        self.traffic = Traffic(api, self.servable, key)
        self.is_registered = False
        self._api, self._plan, self._registry = api, plan, registry
        self._folder = store / uuid.uuid4().hex
        self._changing = asyncio.Lock()
        self._has_news = asyncio.Event()
        self._serving: set[str] = set()  # workers that have been seen ready since they last started
        self._leaving: set[str] = set()
        self._failed_loads = 0
        self._last_error = ""
        self._revival = Revival()
        self._following = asyncio.ensure_future(self._follow())

    async def scale(self, min_workers: int, max_workers: int) -> str:
        """Returns the error of a worker that failed to load, if one did. It is tried again all the same."""
        servable, failed_loads = self.servable, self._failed_loads
        servable.settings = servable.settings._replace(min_workers=min_workers, max_workers=max_workers)
        if servable.is_switched_off:
            servable.set_ready(False)
            await self.traffic.drain()
        await self._apply_settings()
        while self._failed_loads == failed_loads and not self._is_settled() and not self._following.done():
            await asyncio.sleep(_POLL_SECONDS)
        return self._last_error if self._failed_loads > failed_loads else ""

    def abandon(self) -> None:
        """For when TorchServe is about to be ended."""
        self._following.cancel()

    async def stop(self) -> None:
        """After this it is neither followed nor changed."""
        async with self._changing:
            self._following.cancel()
            await asyncio.gather(self._following, return_exceptions=True)

    async def unregister(self, others: list[ModelKey]) -> None:
        """TorchServe keeps its default version while there are `others`, so one of them may have to take that on."""
        self._leaving |= {worker.id for worker in self.servable.workers}
        if self.is_registered:
            self.is_registered = False
            if self.servable.is_workflow:
                await self._api.unregister_workflow(self.key.name)
            else:
                try:
                    await self._api.unregister(self.key)
                except Refusal as refusal:
                    if refusal.status != 403 or not others:
                        raise
                    await self._api.set_default(others[0])
                    await self._api.unregister(self.key)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    def note_worker_end(self, worker_id: str, error: str) -> None:
        self._has_news.set()
        error = error.replace(f"{self._folder}/", "")
        if worker_id in self._leaving:
            self._leaving.remove(worker_id)
        elif worker_id in self._serving:
            self._serving.remove(worker_id)
            self.servable.restarts += 1
            how = f"has died:\n{textwrap.indent(error, '    ')}" if error else "has ended."
            say(f"[{self.servable.name}_{self.servable.version}] A worker {how}")
        else:
            self._note_failed_load(error or NO_ERROR)

    def _note_failed_load(self, error: str) -> None:
        self._failed_loads, self._last_error = self._failed_loads + 1, error
        self._revival.note_failure()
        self.servable.report_failed_load(error)

    def _is_settled(self) -> bool:
        servable = self.servable
        has_workers = servable.is_switched_off or servable.is_ready
        return self.is_registered and has_workers and all(worker.is_ready for worker in servable.workers)

    async def _apply_settings(self, afresh: bool = False) -> None:
        """As under TorchServe, a model grows to its least number of workers, and shrinks only to its most."""
        async with self._changing:
            if self._following.done():
                return
            try:
                if not self.is_registered:
                    await self._register()
                if not self.servable.is_workflow:
                    least, most = self.servable.settings[:2]
                    count = least and min(max(len(self.servable.workers), least), most)
                    for step in (0, count) if afresh else (count,):
                        await self._resize(step)
                await self._look()
            except Unreachable:
                pass  # the engine says so, and ends
            except (ConfigError, OSError, Refusal) as error:
                self._note_failed_load(str(error))
        self._has_news.set()

    async def _register(self) -> None:
        plan, folder = self._plan, self._folder
        if plan.archive.is_workflow:
            await asyncio.to_thread(stage_workflow, plan.archive.path, folder.parent)
            await self._api.register_workflow(plan.archive.path.name, self.key.name)
        else:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            await asyncio.to_thread(stage_model, plan, folder)
            async with self._registry:
                with frontends_view(plan, folder, self.key.version):
                    try:
                        await self._api.register(folder.name, plan.settings)
                    except Refusal:
                        with contextlib.suppress(Refusal):  # it stays listed if its requirements fail to install
                            await self._api.unregister(self.key)
                        raise
        self.is_registered = True

    async def _resize(self, count: int) -> None:
        spare = {worker.id for worker in self.servable.workers[count:]}  # TorchServe removes the last
        if spare & self._serving:
            async with self.traffic.paused():
                self._leaving |= spare
                await self._api.scale(self.key, count, count)
        else:
            self._leaving |= spare
            await self._api.scale(self.key, count, count)
        self._serving -= spare

    async def _look(self) -> None:
        servable = self.servable
        if not self.is_registered:
            return
        if servable.is_workflow:
            names = [name for name in await self._api.default_urls() if name.startswith(f"{self.key.name}__")]
            found = [one for name in names for one in await self._api.registrations(name)]
        else:
            found = await self._api.registrations(*self.key)
        servable.workers = [worker for one in found for worker in one.workers]
        self._serving |= {worker.id for worker in servable.workers if worker.is_ready}
        if all(one.is_ready for one in found) and not servable.is_switched_off:
            if servable.load_error and not servable.is_ready:
                say(f"Loaded {servable.title} after all")
            servable.set_ready(True)
        else:
            servable.set_ready(False)

    async def _follow(self) -> None:
        """Nobody else changes this TorchServe, so it is asked only after a change or a death, until all is well."""
        retry_seconds = self._plan.archive.config.get("maxRetryTimeoutInSec")
        retry_seconds = retry_seconds if type(retry_seconds) is int and retry_seconds > 0 else RETRY_SECONDS
        while True:
            await self._has_news.wait()
            since = time.monotonic()
            while self._has_news.is_set() or not self._is_settled():
                waited = time.monotonic() - since
                await asyncio.sleep(min(max(_LOOK_SECONDS[0], waited / 20), _LOOK_SECONDS[1]))
                self._has_news.clear()
                try:
                    await self._look()
                except Refusal:
                    self._has_news.set()
                if self.servable.load_error and not self.servable.takes_requests:
                    self.traffic.recall()
                # Ours never gives up, but it waits longer after each failure: in the end, for 27 minutes.
                is_due = self._revival.is_due(self.servable, retry_seconds) and not self.servable.is_workflow
                if is_due or (not self.is_registered and waited > retry_seconds):
                    await self._apply_settings(afresh=True)
                    since = time.monotonic()
