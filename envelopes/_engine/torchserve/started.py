"""A TorchServe that is our child, on private loopback ports."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from envelopes._engine.console import say
from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal, error_summary
from envelopes._engine.plan import ONE_FOR_EACH_DEVICE, ModelPlan
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import ModelKey, TorchServeApi
from envelopes._engine.torchserve.configuration import TORCHSERVES_ENVELOPES
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.deployment import Deployment
from envelopes._engine.torchserve.frontend import Frontend, run_frontend
from envelopes._engine.torchserve.frontend_engine import FrontendEngine
from envelopes._engine.torchserve.logs import LogReader
from envelopes._protocols.call import Call


class StartedEngine(FrontendEngine):
    """It starts with no models, and is given each in the same way, at the start or later."""

    def __init__(self, properties: Mapping[str, str], max_bytes: int, verbose: bool) -> None:
        super().__init__()
        self._launching = run_frontend(properties, max_bytes, verbose)
        self._has_stock_envelope = properties["service_envelope"] in TORCHSERVES_ENVELOPES
        self._log_reader = LogReader(self._on_worker_end, verbose)
        self._stack = contextlib.AsyncExitStack()
        self._frontend: Frontend
        self._deployments: dict[Servable, Deployment] = {}
        self._registries: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def launch(self, plans: Sequence[ModelPlan]) -> None:
        """`plans` are the first models, each name's default before its other versions."""
        self._frontend = await self._stack.enter_async_context(self._launching)
        self.api = TorchServeApi(self._frontend.addresses)
        self._stack.push_async_callback(self.api.close)
        assert self._frontend.process.stdout is not None
        self.in_background(self._log_reader.read(self._frontend.process.stdout))
        for plan in plans:
            servable = self._new_deployment(plan).servable
            servable.is_required = True
            self.catalogue.add(servable)

    async def start(self) -> None:
        for servable in self.catalogue.servables():
            self.in_background(self._load_first(servable))
        await self._log_reader.has_started.wait()

    async def close(self) -> None:
        await self.cancel_background()
        for deployment in self._deployments.values():
            deployment.abandon()
        await self._stack.aclose()

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        return asyncio.ensure_future(self._deployments[servable].traffic.relay(call))

    def key_of(self, servable: Servable) -> ModelKey:
        if servable not in self._deployments:
            raise servable.unavailable()
        return self._deployments[servable].key

    def answers_describe(self, servable: Servable) -> bool:
        assert servable.plan is not None
        config = servable.plan.archive.config
        # Without an envelope of ours, the call would reach the handler, and only fail.
        is_bare = self._has_stock_envelope or str((config.get("envelope") or {}).get("enabled")).lower() == "false"
        return not (is_bare or config.get("sequenceBatching") is True or config.get("continuousBatching") is True)

    async def load(self, plan: ModelPlan) -> Servable:
        return await asyncio.shield(self.in_background(self._load(plan)))

    async def unload(self, servable: Servable) -> None:
        if self.catalogue.is_default(servable) and (successor := self.catalogue.successor_of(servable)):
            await self.set_default(successor)
        self.catalogue.remove(servable)
        await asyncio.shield(self.in_background(self._drain_and_remove(servable)))

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        if servable.is_workflow:
            raise Refusal(400, f"{servable.title} takes its numbers of workers from its own specification")
        if error := await asyncio.shield(self.in_background(self._resize(servable, min_workers, max_workers))):
            raise _load_refusal(servable, error)

    async def set_default(self, servable: Servable) -> None:
        await self._tell_default(servable)
        self.catalogue.set_default(servable)

    async def lost(self) -> str:
        status = await self._frontend.process.wait()
        self.catalogue.trouble = str(Unreachable())
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"TorchServe {how}; run with --verbose for its whole log"

    def _new_deployment(self, plan: ModelPlan) -> Deployment:
        """While its own key is taken, a model goes by another version in TorchServe, and a workflow by another name."""
        taken = {one.key for one in self._deployments.values()}
        keys = (
            ModelKey(plan.name + mark, "") if plan.archive.is_workflow else ModelKey(plan.name, plan.version + mark)
            for mark in itertools.chain([""], map("~{}".format, itertools.count(2)))
        )
        key = next(key for key in keys if key not in taken)
        deployment = Deployment(self.api, self._frontend.store, plan, key, self._registries[plan.name])
        self._deployments[deployment.servable] = deployment
        return deployment

    async def _load_first(self, servable: Servable) -> None:
        await self._resize(servable, *servable.settings[:2])
        if default := self.catalogue.lookup(servable.name):
            await self._tell_default(default)

    async def _load(self, plan: ModelPlan) -> Servable:
        servable = self._new_deployment(plan).servable
        try:
            if error := await self._resize(servable, *plan.settings[:2]):
                raise _load_refusal(servable, error)
            with contextlib.suppress(Refusal):  # now, so that no request for metadata has to wait in its queue
                await self.schema(servable)
            default = self.catalogue.lookup(plan.name)
            if default is None or default.version == plan.version:
                await self._tell_default(servable)
        except Refusal:
            await self._drain_and_remove(servable)
            raise
        if replaced := self.catalogue.add(servable):
            self.in_background(self._drain_and_remove(replaced))
        return servable

    async def _resize(self, servable: Servable, min_workers: int, max_workers: int) -> str:
        await self._log_reader.has_started.wait()
        if min_workers == ONE_FOR_EACH_DEVICE:
            min_workers = self._log_reader.gpu_count or 1
        deployment = self._deployments.get(servable)
        return await deployment.scale(min_workers, max(min_workers, max_workers)) if deployment else ""

    async def _tell_default(self, servable: Servable) -> None:
        """Requests name their version to TorchServe, except those with a query, whose route has no place for one."""
        deployment = self._deployments.get(servable)
        if deployment and deployment.is_registered and not servable.is_workflow:
            await self.api.set_default(deployment.key)

    async def _drain_and_remove(self, servable: Servable) -> None:
        deployment = self._deployments.get(servable)
        if deployment is None:
            return
        await deployment.traffic.drain()
        await deployment.stop()
        async with self._registries[servable.name]:
            others = [one for one in self._deployments.values() if one.is_registered and one is not deployment]
            try:
                await deployment.unregister([one.key for one in others if one.key.name == deployment.key.name])
            except Refusal as refusal:
                say(f"TorchServe did not remove {servable.title}: {refusal}")
            self._deployments.pop(servable, None)

    def _on_worker_end(self, worker_id: str, model: str) -> None:
        error = self._frontend.take_last_words(worker_id)
        for deployment in self._deployments.values():
            if any(worker.id == worker_id for worker in deployment.servable.workers):
                deployment.note_worker_end(worker_id, error)
                return
        if error and "__" in model:  # a node of a workflow that is still being registered
            say(f"[{model}] A worker has died:\n{textwrap.indent(error, '    ')}")


def _load_refusal(servable: Servable, error: str) -> Refusal:
    return Refusal(500, f"{servable} failed to load: {error_summary(error)}", "InternalServerException")
