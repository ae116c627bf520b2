"""Keeps one model's workers: starts them, replaces those that die, and fits their number to the load."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Callable

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.engine import Outcome
from envelopes._engine.errors import UNAVAILABLE, LoadFailed, Refusal, real_error
from envelopes._engine.native.fork_server import ForkServer
from envelopes._engine.native.installation import Installation
from envelopes._engine.native.metrics import TorchServeMetrics
from envelopes._engine.native.protocol import LoadOrder
from envelopes._engine.native.scheduler import Scheduler
from envelopes._engine.native.sequences import SequenceHeaders, StatefulScheduler
from envelopes._engine.native.worker import Rules, Worker
from envelopes._engine.plan import ModelPlan, Scaling, is_true
from envelopes._engine.servable import Servable, WorkerState
from envelopes._protocols.call import Call
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.settings import Settings
from envelopes._worker.cores import usable_cores

POLL_SECONDS = 0.02
BACK_OFF_SECONDS = (1, 2, 3, 5, 8, 13)

_STEADY_SECONDS = 10  # a worker that dies sooner, at no work, counts as a failed start
_HANDOVER_SECONDS = 5  # a new worker waits this long for the memory of the one that it replaces
_BEHIND_SECONDS = 0.5  # for which requests must have waited with every worker busy, before more are started

_worker_ids = itertools.count(9000)  # TorchServe's are its workers' ports


class Gpus:
    def __init__(self, count: int) -> None:
        self.count = count
        # All models share one round, which starts at the second GPU.
        self._round = itertools.islice(itertools.cycle(range(count)), 1, None)

    def for_workers_of(self, archive: Archive) -> Iterator[int | None]:
        config = archive.config
        if not self.count or str(config.get("deviceType", "")).lower() == "cpu":
            return itertools.repeat(None)
        named = config.get("deviceIds")
        if named and isinstance(named, list) and all(type(one) is int and 0 <= one < self.count for one in named):
            return itertools.cycle(named)
        if named:
            say(f"{archive.path}: deviceIds has no effect, since the GPUs here are 0 to {self.count - 1}.")
        return self._round


class Resources:
    """What all of an engine's pools have in common."""

    def __init__(
        self,
        environment: Mapping[str, str],
        properties: Mapping[str, str],
        max_bytes: int,
        verbose: bool,
        scaling: Scaling,
    ) -> None:
        self.properties, self.max_bytes, self.verbose, self.scaling = properties, max_bytes, verbose, scaling
        is_prometheus = properties.get("metrics_mode", "").lower() == "prometheus"
        self.metrics = TorchServeMetrics(properties) if is_prometheus else None
        self.home = Path(tempfile.mkdtemp(prefix="envelopes-")).resolve()
        # A socket's path is limited to about 100 bytes, which a deep TMPDIR would pass.
        self.sockets = Path(
            tempfile.mkdtemp(prefix="envelopes-", dir=self.home if len(str(self.home)) < 70 else "/tmp")
        )
        self.parts_address = str(self.sockets / "parts")
        self.check_parts: Callable[[Servable], tuple[str, bool]]
        self.fork_server = ForkServer(self.home, environment)
        self.gpus, self._cores = Gpus(0), usable_cores()
        self.workers: dict[Worker, Pool] = {}  # also those that are loading or leaving
        self.stateful: dict[str, list[StatefulScheduler]] = {}  # by their model's name

    def threads(self, own_workers: int, others_at_work: float = 0) -> int:
        """A model's workers always divide the cores between them, and share them further only while they and
        other workers are at work. So a lone busy model gets them all, however many are loaded.
        """
        return max(self._cores // max(own_workers, 1 + int(others_at_work + 0.6)), 1)


class _Replica:
    """The place of one worker, and of those that follow it."""

    def __init__(self, gpu_id: int | None) -> None:
        self.state = WorkerState(str(next(_worker_ids)), _now(), False, None, gpu_id)
        self.worker: Worker | None = None  # once it has loaded
        self.first_error: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # empty once it has loaded
        self.task: asyncio.Future[None]


class Pool:
    """A load that fails is tried again for ever or, on demand, for the next request after a rest."""

    def __init__(self, plan: ModelPlan, resources: Resources, on_change: Callable[[], None] = lambda: None) -> None:
        config, properties = plan.archive.config, resources.properties
        self.servable = servable = Servable.planned(plan)
        servable.is_on_demand = resources.scaling.on_demand
        servable.schema = plan.archive.schema if servable.is_on_demand else None
        self._plan, self._resources, self._on_change = plan, resources, on_change
        self._is_continuous = config.get("continuousBatching") is True
        self.is_stateful = servable.has_sequences or self._is_continuous
        self.scheduler = Scheduler(servable)
        if self.is_stateful:
            siblings = resources.stateful.setdefault(plan.name, [])
            self.scheduler = StatefulScheduler(servable, SequenceHeaders.configured(properties), siblings)
        self.submit: Callable[[Call], asyncio.Future[Outcome]] = self.scheduler.submit
        if servable.is_on_demand:
            self.submit = self.wake_and_submit
        if resources.metrics is not None:
            self.submit = partial(resources.metrics.counted, self.submit, servable)
        self._rules = Rules(
            label=f"{plan.name}_{plan.version}",
            startup_timeout=plan.settings.startup_timeout,
            response_timeout=plan.settings.response_timeout,
            is_async=bool(config.get("asyncCommunication")),
            retries_alone=_retries(plan) and not self.is_stateful,
            max_reply_bytes=resources.max_bytes,
            on_metric=resources.metrics.take_line if resources.metrics else say,
        )
        self._installation = Installation(resources.home, plan, properties, servable.is_on_demand)
        self._gpu_ids: Iterator[int | None] | None = None
        self._replicas: list[_Replica] = []
        self._leaving: set[asyncio.Future[None]] = set()
        self._needed_at: dict[int, float] = {}  # when each number of workers was last needed
        self._kept_up_at = 0.0
        self._failed_wakes = 0
        self._is_resting = self._is_closed = False

    @property
    def depth(self) -> int:
        return self.scheduler.depth

    def wake_and_submit(self, call: Call, isolation: int = 0) -> asyncio.Future[Outcome]:
        if self.servable.is_on_demand and not self._replicas:
            if self._is_resting or self._is_closed or self.servable.is_switched_off:
                raise self.servable.unavailable()
            self._grow(self.servable.settings.min_workers)
        return self.scheduler.submit(call, isolation)

    async def install(self) -> None:
        if not self.servable.is_on_demand:
            await self._installation.launch()

    async def start(self, is_lazy: bool) -> str:
        """As `scale`, to the numbers in its plan. If it is lazy, no worker starts until a request comes."""
        if is_lazy:
            self._set_bounds(*self._plan.settings[:2])
            self._publish()
            return ""
        return await self.scale(*self._plan.settings[:2])

    async def scale(self, min_workers: int, max_workers: int) -> str:
        """As under TorchServe, a model grows to its least number of workers, and shrinks only to its most.

        Returns the error of a new worker that failed to load, if one did. A later call may overtake this one.
        """
        if self._is_closed:
            return ""
        servable = self.servable
        self._set_bounds(min_workers, max_workers)
        added = self._grow(servable.settings.min_workers)
        while servable.is_switched_off and self._has_work() and (self.scheduler.workers or not servable.load_error):
            await asyncio.sleep(POLL_SECONDS)
        if self._shrink(0 if servable.is_switched_off else servable.settings.max_workers) or servable.is_switched_off:
            await self._until_left()
        if servable.is_switched_off:
            self.scheduler.refuse_waiting(servable.unavailable())
        errors = [await asyncio.shield(replica.first_error) for replica in added]
        return next(filter(None, errors), "")

    async def close(self) -> None:
        """Waits for no request."""
        self._is_closed = True
        self._shrink(0)
        await self._until_left()
        self.scheduler.refuse_waiting(self._stopped())
        await asyncio.to_thread(self._installation.remove)
        if self._resources.metrics is not None:
            others = [pool.servable for pool in self._resources.workers.values()]
            self._resources.metrics.forget(
                self._plan.name, {one.version for one in others if one.name == self._plan.name}
            )

    def follow_load(self, now: float) -> None:
        """Workers come quickly and go slowly, so that their number does not flap.

        They double while the queue stays behind. The nth goes only when n have not been needed at once for the whole
        of `idle_seconds`, and so the rest were enough all that time.
        """
        scaling, settings, workers = self._resources.scaling, self.servable.settings, self.scheduler.workers
        count, depth = len(self._replicas), self.depth + sum(worker.count_unseen() for worker in workers)
        busy = sum(not worker.is_free for worker in workers)
        self._needed_at.update(dict.fromkeys(range(1, busy + bool(depth) + 1), now))
        if not depth or busy < count:
            self._kept_up_at = now
        if not count or self.servable.is_switched_off or not all(one.first_error.done() for one in self._replicas):
            return
        long_ago = now - scaling.idle_seconds
        needed = max((number for number, when in self._needed_at.items() if when > long_ago), default=0)
        if scaling.autoscale and now - self._kept_up_at > _BEHIND_SECONDS:
            self._grow(min(count + math.ceil(depth / settings.batch_size), 2 * count, settings.max_workers))
        elif needed < count:
            kept = sum(self._is_in_use(replica) for replica in self._replicas)
            if scaling.on_demand and not (needed or kept or any(one.idle_since > long_ago for one in workers)):
                self._shrink(0)
            elif scaling.autoscale:
                self._shrink(max(needed, kept, settings.min_workers))
        if (new_count := len(self._replicas)) != count:
            say(f"{self.servable.title} goes from {count} to {new_count} worker{'s' * (new_count != 1)}")

    def follow_parts(self) -> None:
        if self.scheduler.workers and self._resources.check_parts(self.servable)[0] != self.servable.lacks:
            self._publish()

    def _set_bounds(self, min_workers: int, max_workers: int) -> None:
        self.servable.settings = self.servable.settings.with_workers(
            min_workers, max_workers, self._resources.gpus.count
        )

    def _has_work(self) -> bool:
        return bool(self._replicas) and bool(
            self.depth or any(map(self.scheduler.has_work_for, self.scheduler.workers))
        )

    def _is_in_use(self, replica: _Replica) -> bool:
        worker = replica.worker
        return worker is not None and (self.scheduler.has_work_for(worker) or self.scheduler.holds_state(worker))

    def _grow(self, count: int) -> list[_Replica]:
        self._gpu_ids = self._gpu_ids or self._resources.gpus.for_workers_of(self._plan.archive)
        added = [_Replica(next(self._gpu_ids)) for _ in range(count - len(self._replicas))]
        for replica in added:
            replica.task = asyncio.ensure_future(self._keep_running(replica))
            self._replicas.append(replica)
            self._needed_at[len(self._replicas)] = time.monotonic()
        self._publish()
        return added

    def _shrink(self, count: int) -> bool:
        """Whether any worker has to go. It takes no more work, and ends when it has done the rest."""
        if 0 < count < len(self._replicas):
            self._replicas.sort(key=lambda replica: (not replica.state.is_ready, not self._is_in_use(replica)))
        self._replicas, spare = self._replicas[:count], self._replicas[count:]
        for replica in spare:
            replica.task.cancel()
            self._note_leaving(replica.task)
            if not replica.first_error.done():
                replica.first_error.set_result("")
        if spare or not count:
            self._publish()
        return bool(spare)

    def _note_leaving(self, task: asyncio.Future[None]) -> None:
        self._leaving.add(task)
        task.add_done_callback(self._leaving.discard)

    async def _until_left(self) -> None:
        while self._leaving:
            await asyncio.wait(self._leaving)

    def _rest(self) -> None:
        """After a failed load on demand. Whoever waits for it, or comes in the next seconds, gets the cause."""

        def end() -> None:
            self._is_resting = False
            self._publish()

        self._is_resting, self._failed_wakes = True, min(self._failed_wakes + 1, len(BACK_OFF_SECONDS))
        self._shrink(0)
        self.scheduler.refuse_waiting(self.servable.unavailable())
        asyncio.get_running_loop().call_later(BACK_OFF_SECONDS[self._failed_wakes - 1], end)

    async def _keep_running(self, replica: _Replica) -> None:
        resources, failures = self._resources, 0
        while True:
            worker = Worker(resources.fork_server, self._order(replica), self._rules, self.scheduler)
            resources.workers[worker] = self
            try:
                is_steady = await self._load(replica, worker) and await self._serve(replica, worker)
            finally:
                self._note_leaving(leaving := asyncio.ensure_future(self._retire(worker)))
            await asyncio.wait([leaving], timeout=_HANDOVER_SECONDS)
            failures = 0 if is_steady else min(failures + 1, len(BACK_OFF_SECONDS))
            for _ in range(failures and BACK_OFF_SECONDS[failures - 1]):
                if not (self.servable.takes_requests or self.scheduler.workers):
                    self.scheduler.refuse_waiting(self.servable.unavailable())
                await asyncio.sleep(1)

    async def _load(self, replica: _Replica, worker: Worker) -> bool:
        servable, resources, error, began = self.servable, self._resources, "", time.monotonic()
        # A runtime that fixes its threads as it loads must leave room for the workers that may follow.
        threads = resources.threads(
            servable.settings.max_workers if resources.scaling.autoscale else len(self._replicas)
        )
        try:
            loaded = await worker.load(await self._installation.launch(), threads)
            schema, servable.reads_protobuf, servable.parts = loaded
            await self._installation.check()
            servable.schema = self._plan.archive.schema if schema is None else Schema.from_json(schema)
        except (LoadFailed, ConfigError, OSError) as failure:
            error = real_error([str(failure)])
            servable.report_failed_load(error)
        else:
            if servable.load_error:
                say(f"Loaded {servable.title} after all")
            servable.load_seconds, self._failed_wakes, self._is_resting = time.monotonic() - began, 0, False
            replica.worker = worker
            replica.state = replica.state._replace(is_ready=True, pid=worker.pid, started=_now())
        if not replica.first_error.done():
            replica.first_error.set_result(error)
        if servable.is_on_demand and all(one.first_error.done() and not one.worker for one in self._replicas):
            self._rest()
        self._publish()
        return not error

    async def _serve(self, replica: _Replica, worker: Worker) -> bool:
        """Returns when the worker has died or must go, with whether another may start at once."""
        loaded_at = time.monotonic()
        how = await worker.trouble()
        say(f"[{self._rules.label}] A worker {how}. Another takes its place.")
        self.servable.restarts += 1
        replica.worker, replica.state = None, replica.state._replace(is_ready=False, pid=None)
        self._publish()
        return worker.is_alive or worker.assign_blame(how) or time.monotonic() - loaded_at > _STEADY_SECONDS

    async def _retire(self, worker: Worker) -> None:
        while worker.is_alive and not self._is_closed and self.scheduler.has_work_for(worker):
            await asyncio.sleep(POLL_SECONDS)
        if worker.is_busy and not worker.is_alive:
            worker.assign_blame(await worker.ending())
        await worker.stop(self._stopped)
        del self._resources.workers[worker]
        self.scheduler.dispatch()

    def _publish(self) -> None:
        servable = self.servable
        self.scheduler.workers = ready = [replica.worker for replica in self._replicas if replica.worker]
        servable.workers = [replica.state for replica in self._replicas]
        if servable.is_on_demand and not (ready or self._is_resting or self._is_closed or servable.is_switched_off):
            servable.set_asleep()
        else:
            servable.lacks, is_passing = (
                self._resources.check_parts(servable) if ready and servable.parts else ("", True)
            )
            servable.set_ready(bool(ready) and not servable.is_switched_off and not servable.lacks)
            if not (is_passing or servable.has_loaded):
                servable.report_failed_load(servable.lacks)
        self._on_change()
        asyncio.get_running_loop().call_soon(self.scheduler.dispatch)  # once a dead worker's jobs are back in line

    def _order(self, replica: _Replica) -> LoadOrder:
        plan, properties = self._plan, self._resources.properties
        is_bare = self._is_continuous and "envelope" not in plan.archive.config  # an envelope takes a request but once
        return LoadOrder(
            name=plan.name,
            handler=plan.archive.handler or properties.get("default_service_handler", ""),
            envelope=None if is_bare else properties.get("service_envelope") or None,
            gpu_id=replica.state.gpu_id,
            batch_size=plan.settings.batch_size,
            slots=self.scheduler.slots,
            response_timeout=plan.settings.response_timeout,
            decodes=is_true(properties, "decode_input_request"),
            limits_image_pixels=is_true(properties, "limit_max_image_pixels", True),
            metrics_config=properties.get("metrics_config") or None,
            sends_metrics=self._resources.metrics is not None,
            verbose=self._resources.verbose,
            parts_address=self._resources.parts_address,
        )

    def _stopped(self) -> Refusal:
        return Refusal(503, f"{self.servable} has been stopped", UNAVAILABLE)


def _retries(plan: ModelPlan) -> bool:
    try:
        settings = Settings.read(plan.archive.config.get("envelope"), os.environ)
    except ConfigError:  # which the worker reports
        return False
    return settings.retry_alone


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
