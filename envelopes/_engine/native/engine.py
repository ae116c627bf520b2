"""The native engine: a pool of workers for each model."""

from __future__ import annotations

import asyncio
import re
import shutil
import time
import uuid
from collections.abc import Mapping, Sequence

from envelopes._engine.console import say
from envelopes._engine.engine import Engine, Outcome, Stream
from envelopes._engine.environment import worker_environment
from envelopes._engine.errors import LaunchError, LoadFailed, Refusal
from envelopes._engine.native.job import OWN_BATCH
from envelopes._engine.native.pipelines import Pipelines
from envelopes._engine.native.pool import POLL_SECONDS, Gpus, Pool, Resources
from envelopes._engine.native.sequences import SequenceHeaders
from envelopes._engine.native.worker import CHECK_SECONDS
from envelopes._engine.native.workflow import Workflow
from envelopes._engine.plan import ModelPlan, Scaling, is_true, whole_property, why_java_is_needed
from envelopes._engine.servable import Servable
from envelopes._protocols.call import DESCRIBE, Call
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import quote
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import Reply

_PAUSE_SECONDS = 0.5  # by which a timer is late only if the server was stopped or starved
_AT_WORK = 0.6  # of the time; a worker that does less keeps its threads, whatever the others do
_LATE_PART_SECONDS = 5
_FIXED = Scaling()


class NativeEngine(Engine):
    """`plans` are the first models, each name's default before its other versions."""

    def __init__(
        self,
        plans: Sequence[ModelPlan],
        properties: Mapping[str, str],
        max_bytes: int,
        verbose: bool,
        scaling: Scaling = _FIXED,
    ) -> None:
        super().__init__()
        self._most_gpus = whole_property(properties, "number_of_gpu")
        self._resources = Resources(_environment(properties, max_bytes), properties, max_bytes, verbose, scaling)
        self._has_started = asyncio.Event()
        self._pools: dict[Servable, Pool | Workflow] = {}  # also workflows' nodes, which the catalogue does not list
        self._pipelines = Pipelines(self, self._resources, self._is_coming)
        self.in_background(self._check_workers())
        for plan in plans:
            servable = self._new_pool(plan).servable
            servable.is_required = True
            self.catalogue.add(servable)

    async def start(self) -> None:
        count = await self._resources.fork_server.gpu_count()
        if count is None:
            raise LaunchError("Python cannot import torch and TorchServe's package; mend the error above")
        self._resources.gpus = Gpus(count if self._most_gpus is None else min(count, self._most_gpus))
        await self._pipelines.start()
        self._has_started.set()
        first, scaling = self.catalogue.servables(), self._resources.scaling
        if scaling.autoscale and not any(one.is_workflow or one.settings[0] < one.settings[1] for one in first):
            say("No model can scale yet; --autoscale needs a maxWorkers above minWorkers in its model-config.yaml.")
        for servable in first:
            self.in_background(self._pools[servable].start(scaling.on_demand))

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*(pool.close() for pool in list(self._pools.values())))
        await self._resources.fork_server.close()
        self._pipelines.close()
        for folder in (self._resources.sockets, self._resources.home):
            shutil.rmtree(folder, ignore_errors=True)

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        pool = self._pools.get(servable)
        if pool is None:
            raise servable.unavailable()
        return pool.submit(call)

    async def describe(self, servable: Servable) -> Reply:
        pool = self._pools.get(servable)
        if not (isinstance(pool, Pool) and servable.takes_requests):
            raise servable.unavailable()
        if pool.is_stateful:  # its handler would take the call for a step
            return Reply(write_json((await self.schema(servable)).v2_metadata(servable.name, [servable.version])))
        call = Call(str(uuid.uuid4()), {}, "", (), 0)
        call.verb = DESCRIBE
        outcome = await pool.wake_and_submit(call, OWN_BATCH)
        if isinstance(outcome, Stream):
            outcome.close()
            raise Refusal(500, f"{servable} answers a describe call with a stream")
        return outcome

    async def schema(self, servable: Servable) -> Schema:
        if servable.schema is None:
            raise servable.unavailable()
        return servable.schema

    async def load(self, plan: ModelPlan) -> Servable:
        if reason := why_java_is_needed(plan.archive):
            raise Refusal(400, f"{plan.archive.path.name} {reason}, which needs --engine torchserve")
        await self._has_started.wait()
        pool = self._new_pool(plan)
        servable = pool.servable
        try:
            await pool.install()
            # What may take another version's callers has to prove itself first.
            if error := await pool.start(self._resources.scaling.on_demand and not self.catalogue.versions(plan.name)):
                raise LoadFailed(error)
            if self.catalogue.versions(plan.name):
                await self._until_parts_are_ready(servable)
            if not await asyncio.to_thread(plan.archive.is_in_place):
                raise LoadFailed("its archive was changed or removed while it loaded")
        except BaseException as failure:
            await asyncio.shield(self.in_background(self._remove(pool)))
            if isinstance(failure, LoadFailed):
                servable.report_failed_load(str(failure))
                raise servable.load_refusal(str(failure)) from None
            raise
        if replaced := self.catalogue.add(servable):
            self.in_background(self._remove(self._pools[replaced]))
        return servable

    async def unload(self, servable: Servable) -> None:
        self.catalogue.remove(servable)
        if servable in self._pools:
            await asyncio.shield(self.in_background(self._remove(self._pools[servable])))

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        await self._has_started.wait()
        pool = self._pools.get(servable)
        if pool and (error := await asyncio.shield(self.in_background(pool.scale(min_workers, max_workers)))):
            raise servable.load_refusal(error)

    def queue_depth(self, servable: Servable) -> int | None:
        return self._pools[servable].depth

    async def own_metrics(self) -> bytes:
        return self._resources.metrics.exposition() if self._resources.metrics else b""

    def _new_pool(self, plan: ModelPlan) -> Pool | Workflow:
        pool = (
            Workflow(plan, self._resources, self, self._pools)
            if plan.archive.is_workflow
            else Pool(plan, self._resources)
        )
        self._pools[pool.servable] = pool
        return pool

    def _is_coming(self, name: str) -> bool:
        return any(one.name == name and not (one.has_loaded or one.load_error) for one in self._pools)

    async def _until_parts_are_ready(self, servable: Servable) -> None:
        """A new part's archive may come a little after its pipeline's."""
        patience = time.monotonic() + _LATE_PART_SECONDS
        while servable.lacks:
            if not self._pipelines.check(servable)[1] and time.monotonic() > patience:
                raise LoadFailed(servable.lacks)
            await asyncio.sleep(POLL_SECONDS)

    async def _remove(self, pool: Pool | Workflow) -> None:
        await pool.scale(0, 0)
        await pool.close()
        self._pools.pop(pool.servable, None)

    async def _check_workers(self) -> None:
        resources, workers = self._resources, self._resources.workers
        now = awake_since = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            before, now = now, time.monotonic()
            awake_since = now if now - before > _PAUSE_SECONDS else awake_since
            at_work = sum(worker.activity for worker in workers)
            for worker, pool in list(workers.items()):
                rivals = at_work - worker.activity if worker.activity > _AT_WORK else 0
                worker.check(now, awake_since, resources.threads(len(pool.servable.workers), rivals))
            for pool in {pool for pool in workers.values() if pool.servable.parts}:
                pool.follow_parts()
            for pool in set(workers.values()) if resources.scaling.autoscale or resources.scaling.on_demand else ():
                pool.follow_load(now)


def _environment(properties: Mapping[str, str], max_bytes: int) -> dict[str, str]:
    """With the variables that TorchServe's frontend adds, and without those that it is told to withhold."""
    variables = {
        **worker_environment(max_bytes),
        **SequenceHeaders.configured(properties).variables(),
        "TS_DECODE_INPUT_REQUEST": "true" if is_true(properties, "decode_input_request") else "false",
        "TS_IPEX_ENABLE": properties.get("ipex_enable", "false"),
        "TS_IPEX_GPU_ENABLE": properties.get("ipex_gpu_enable", "false"),
    }
    try:
        withheld = re.compile(properties.get("blacklist_env_vars", ""))
    except re.error as error:
        pattern = quote(properties["blacklist_env_vars"])
        raise LaunchError(f"blacklist_env_vars must be a regular expression, not {pattern}: {error}") from None
    return {name: value for name, value in variables.items() if not withheld.fullmatch(name)}
