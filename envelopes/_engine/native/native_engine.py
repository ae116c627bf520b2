"""The native engine: a pool of workers for each model."""

from __future__ import annotations

import asyncio
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from envelopes._engine.engine import Engine, Outcome, Stream
from envelopes._engine.environment import worker_environment
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.native.gpus import Gpus
from envelopes._engine.native.job import OWN_BATCH
from envelopes._engine.native.pool import Pool, Shared
from envelopes._engine.native.starter import Starter
from envelopes._engine.native.support import why_java_is_needed
from envelopes._engine.native.torchserve_metrics import TorchServeMetrics
from envelopes._engine.native.worker import LoadFailed
from envelopes._engine.plan import ONE_FOR_EACH_DEVICE, ModelPlan, is_true, whole_property
from envelopes._engine.servable import Servable, error_summary
from envelopes._protocols.call import DESCRIBE, Call
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply


class NativeEngine(Engine):
    """`plans` are the first models, each name's default before its other versions."""

    def __init__(
        self, plans: Sequence[ModelPlan], properties: Mapping[str, str], max_bytes: int, verbose: bool
    ) -> None:
        super().__init__()
        is_prometheus = properties.get("metrics_mode", "").lower() == "prometheus"
        self._metrics = TorchServeMetrics(properties) if is_prometheus else None
        self._most_gpus = whole_property(properties, "number_of_gpu")
        self._loop = asyncio.get_running_loop()
        environment = _environment(properties, max_bytes)
        home = Path(tempfile.mkdtemp(prefix="envelopes-")).resolve()
        on_metric = self._metrics.take_line if self._metrics else None
        self._shared = Shared(home, Starter(home, environment), properties, on_metric, max_bytes, verbose)
        self._gpus = Gpus(0)
        self._has_started = asyncio.Event()
        self._pools: dict[Servable, Pool] = {}
        self._gpu_ids: dict[Servable, Iterator[int | None]] = {}
        self._background: set[asyncio.Future[Any]] = set()
        for plan in plans:
            servable = self._new_pool(plan).servable
            servable.is_required = True
            self.catalogue.add(servable)

    async def start(self) -> None:
        count = await self._shared.starter.gpu_count()
        if count is None:
            raise LaunchError("Python cannot import torch and TorchServe's package; mend the error above")
        self._gpus = Gpus(count if self._most_gpus is None else min(count, self._most_gpus))
        self._has_started.set()
        for servable in self.catalogue.servables():
            self._in_background(self._resize(servable, *servable.settings[:2]))

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
        await self._shared.starter.close()
        shutil.rmtree(self._shared.home, ignore_errors=True)

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        dispatcher = self._pools[servable].dispatcher
        if self._metrics is None:
            return dispatcher.submit(call)
        count = partial(_count, self._metrics, servable, call, time.monotonic())
        try:
            job = dispatcher.submit(call)
        except Refusal:
            count(None)
            raise
        job.add_done_callback(count)
        return job

    async def describe(self, servable: Servable) -> Reply:
        if not servable.takes_requests:
            raise servable.unavailable()
        call = Call(str(uuid.uuid4()), {}, "", (), 0)
        call.verb = DESCRIBE
        outcome = await self._pools[servable].dispatcher.submit(call, OWN_BATCH)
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
            await pool.installation.launch()
            if error := await self._resize(servable, *plan.settings[:2]):
                raise LoadFailed(error)
        except BaseException as failure:
            await asyncio.shield(self._in_background(self._remove(servable)))
            if isinstance(failure, LoadFailed):
                servable.report_failed_load(str(failure))
                raise _load_refusal(servable, str(failure)) from None
            raise
        if replaced := self.catalogue.add(servable):
            self._in_background(self._drain_and_remove(replaced))
        return servable

    async def unload(self, servable: Servable) -> None:
        self.catalogue.remove(servable)
        await asyncio.shield(self._in_background(self._drain_and_remove(servable)))

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        await self._has_started.wait()
        if error := await asyncio.shield(self._in_background(self._resize(servable, min_workers, max_workers))):
            raise _load_refusal(servable, error)

    def queue_depth(self, servable: Servable) -> int | None:
        return self._pools[servable].dispatcher.depth

    async def own_metrics(self) -> bytes:
        return self._metrics.exposition() if self._metrics else b""

    def _new_pool(self, plan: ModelPlan) -> Pool:
        pool = Pool(plan, self._shared)
        self._pools[pool.servable] = pool
        return pool

    async def _resize(self, servable: Servable, min_workers: int, max_workers: int) -> str:
        """As under TorchServe, a model grows to its least number of workers, and shrinks only to its most."""
        if servable not in self._pools:
            return ""
        assert servable.plan is not None
        if min_workers == ONE_FOR_EACH_DEVICE:
            min_workers = self._gpus.count or 1
        max_workers = max(min_workers, max_workers)
        servable.settings = servable.settings._replace(min_workers=min_workers, max_workers=max_workers)
        if servable not in self._gpu_ids:
            self._gpu_ids[servable] = self._gpus.for_workers_of(servable.plan.archive)
        count = min_workers and min(max(len(servable.workers), min_workers), max_workers)
        return await self._pools[servable].scale(count, self._gpu_ids[servable])

    async def _drain_and_remove(self, servable: Servable) -> None:
        await self._resize(servable, 0, 0)
        await self._remove(servable)

    async def _remove(self, servable: Servable) -> None:
        if servable in self._pools:
            await self._pools[servable].close()
            self._pools.pop(servable, None)
            self._gpu_ids.pop(servable, None)

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


def _count(
    metrics: TorchServeMetrics, servable: Servable, call: Call, started: float, job: asyncio.Future[Outcome] | None
) -> None:
    status = 500 if job is None or job.cancelled() or job.exception() else job.result().status
    version = servable.version if call.names_version else "default"
    metrics.take_request(servable.name, version, call, status, time.monotonic() - started)


def _load_refusal(servable: Servable, error: str) -> Refusal:
    return Refusal(500, f"{servable} failed to load: {error_summary(error)}", "InternalServerException")


def _environment(properties: Mapping[str, str], max_bytes: int) -> dict[str, str]:
    """With the variables that TorchServe's frontend adds, and without those that it is told to withhold."""
    variables = {
        **worker_environment(max_bytes),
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
