"""Keeps one model's workers alive: starts them, replaces those that die, and never gives up on a load."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Callable, NamedTuple

from envelopes._engine.console import say
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.native.dispatcher import Dispatcher
from envelopes._engine.native.installation import Installation
from envelopes._engine.native.protocol import LoadOrder
from envelopes._engine.native.starter import Starter
from envelopes._engine.native.worker import LoadFailed, Rules, Worker
from envelopes._engine.plan import ModelPlan, is_true
from envelopes._engine.servable import Servable, WorkerState
from envelopes._engine.tracebacks import real_error
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.settings import Settings

_BACK_OFF_SECONDS = (1, 2, 3, 5, 8, 13)
_STEADY_SECONDS = 10  # a worker that dies sooner, at no work, counts as a failed start
_ASYNC_SLOTS = 1024
_POLL_SECONDS = 0.02

_worker_ids = itertools.count(9000)  # TorchServe's are its workers' ports


class Shared(NamedTuple):
    """What all of an engine's pools have in common."""

    home: Path
    starter: Starter
    properties: Mapping[str, str]
    on_metric: Callable[[str], None] | None
    max_bytes: int
    verbose: bool


class _Seat:
    """The place of one worker, and of those that follow it."""

    def __init__(self, gpu_id: int | None) -> None:
        self.state = WorkerState(str(next(_worker_ids)), _now(), False, None, gpu_id)
        self.worker: Worker | None = None
        self.first_error: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # empty once it has loaded
        self.task: asyncio.Future[None]


class Pool:
    def __init__(self, plan: ModelPlan, shared: Shared) -> None:
        config = plan.archive.config
        self.servable = Servable.planned(plan)
        self._plan, self._shared = plan, shared
        self._rules = Rules(
            plan.settings.response_timeout, bool(config.get("asyncCommunication")), _retries(plan), shared.max_bytes
        )
        self.dispatcher = Dispatcher(
            self.servable, self._rules.is_async, config.get("useJobTicket") is True, shared.on_metric or say
        )
        self.installation = Installation(shared.home, plan, shared.properties)
        self._label = f"{plan.name}_{plan.version}"
        self._seats: list[_Seat] = []
        self._leaving: list[_Seat] = []
        self._wanted = 0  # by the latest call of `scale`, which may overtake an earlier one

    async def scale(self, count: int, gpu_ids: Iterator[int | None]) -> str:
        """Returns the error of a new worker that failed to load, if one did. It is tried again all the same."""
        added = [_Seat(next(gpu_ids)) for _ in range(count - len(self._seats))]
        for seat in added:
            seat.task = asyncio.ensure_future(self._keep_filled(seat))
        self._seats += added
        self._wanted = count
        self._publish()
        await self._serve_queue_before_zero()
        self._seats.sort(key=lambda seat: not seat.state.is_ready)
        self._seats, spare = self._seats[: self._wanted], self._seats[self._wanted :]
        self._leaving += spare
        self._publish()
        await asyncio.gather(*map(self._retire, spare))
        errors = [await asyncio.shield(seat.first_error) for seat in added]
        return next(filter(None, errors), "")

    async def close(self) -> None:
        """Ends every worker at once."""
        seats, self._seats, self._leaving = [*self._seats, *self._leaving], [], []
        for seat in seats:
            seat.task.cancel()
        await asyncio.gather(*(seat.task for seat in seats), return_exceptions=True)
        self.dispatcher.refuse_waiting(self._stopped)
        self._publish()
        await asyncio.to_thread(self.installation.remove)

    async def _serve_queue_before_zero(self) -> None:
        while self._wanted == 0 and self._has_work() and (self.dispatcher.workers or not self.servable.load_error):
            await asyncio.sleep(_POLL_SECONDS)
        if self._wanted == 0:
            self.dispatcher.refuse_waiting(self.servable.unavailable)

    def _has_work(self) -> bool:
        return bool(self.dispatcher.depth) or any(seat.worker and seat.worker.batches for seat in self._seats)

    async def _retire(self, seat: _Seat) -> None:
        while seat.worker and seat.worker.batches:
            await asyncio.sleep(_POLL_SECONDS)
        seat.task.cancel()
        await asyncio.gather(seat.task, return_exceptions=True)
        if not seat.first_error.done():
            seat.first_error.set_result("")
        self._leaving = [one for one in self._leaving if one is not seat]

    async def _keep_filled(self, seat: _Seat) -> None:
        failures = 0
        while True:
            worker = seat.worker = Worker(self._shared.starter, self._order(seat), self._rules, self.dispatcher)
            try:
                is_steady = await self._load(seat, worker) and await self._serve(seat, worker)
            finally:
                worker.close(self._stopped())
                seat.worker = None
            failures = 0 if is_steady else failures + 1
            if failures:
                await self._back_off(_BACK_OFF_SECONDS[min(failures, len(_BACK_OFF_SECONDS)) - 1])

    async def _load(self, seat: _Seat, worker: Worker) -> bool:
        error = ""
        try:
            launch = await self.installation.launch()
            schema = await worker.load(launch, self._label, self._plan.settings.startup_timeout)
            self.servable.schema = self._plan.archive.schema if schema is None else Schema.from_json(schema)
        except (LoadFailed, ConfigError, OSError) as failure:
            error = real_error([str(failure)])
            self.servable.report_failed_load(error)
        else:
            if self.servable.load_error:
                say(f"Loaded {self.servable.title} after all")
            seat.state = seat.state._replace(is_ready=True, pid=worker.pid, started=_now())
            self._publish()
        if not seat.first_error.done():
            seat.first_error.set_result(error)
        return not error

    async def _serve(self, seat: _Seat, worker: Worker) -> bool:
        """Returns when the worker has died, with whether another may start at once."""
        loaded_at = time.monotonic()
        how = await worker.ending()
        say(f"[{self._label}] A worker {how}. Another takes its place.")
        self.servable.restarts += 1
        seat.state = seat.state._replace(is_ready=False, pid=None)
        self._publish()
        return worker.assign_blame(how) or time.monotonic() - loaded_at > _STEADY_SECONDS

    async def _back_off(self, seconds: int) -> None:
        for _ in range(seconds):
            if not (self.servable.takes_requests or self.dispatcher.workers):
                self.dispatcher.refuse_waiting(self.servable.unavailable)
            await asyncio.sleep(1)

    def _publish(self) -> None:
        ready = [seat.worker for seat in self._seats if seat.worker and seat.state.is_ready]
        self.dispatcher.workers = ready
        self.servable.workers = [seat.state for seat in self._seats]
        self.servable.set_ready(bool(ready) and not self.servable.is_switched_off)
        asyncio.get_running_loop().call_soon(self.dispatcher.dispatch)  # once a dead worker's jobs are back in line

    def _order(self, seat: _Seat) -> LoadOrder:
        plan, properties = self._plan, self._shared.properties
        batch_size = plan.settings.batch_size
        return LoadOrder(
            name=plan.name,
            handler=plan.archive.handler or properties.get("default_service_handler", ""),
            envelope=properties.get("service_envelope") or None,
            gpu_id=seat.state.gpu_id,
            batch_size=batch_size,
            slots=max(2 * batch_size, _ASYNC_SLOTS if self._rules.is_async else 0),
            decodes=is_true(properties, "decode_input_request"),
            limits_image_pixels=is_true(properties, "limit_max_image_pixels", True),
            metrics_config=properties.get("metrics_config") or None,
            sends_metrics=self._shared.on_metric is not None,
            verbose=self._shared.verbose,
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
