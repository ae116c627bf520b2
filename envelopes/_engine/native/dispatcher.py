"""One model's queue, and the rules by which its requests become batches for its workers."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Callable

from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.native.job import OWN_WORKER, SHARED, QueuedJob
from envelopes._engine.native.worker import Worker
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call

_TORCHSERVES_FULL_QUEUE = (
    'Model "{}" has no worker to serve inference request. Please use scale workers API to add workers. '
    "If this is a sequence inference, please check if it is closed, or expired; or exceeds maxSequenceJobQueueSize"
)


class Dispatcher:
    """A free worker gets a batch once that is full, or has waited `maxBatchDelay` for more.

    A model's only worker is also sent the next full batch while it runs one, and so never waits for the engine. With
    several workers that could leave a batch behind a slow call while another worker is free, so it is not done. An
    async worker counts as free for as long as it has slots.
    """

    def __init__(
        self, servable: Servable, is_async: bool, uses_tickets: bool, on_metric: Callable[[str], None]
    ) -> None:
        self.workers: list[Worker] = []  # those that take new batches
        self.on_metric = on_metric
        self._servable = servable
        self._is_async = is_async
        self._uses_tickets = uses_tickets
        self._waiting: OrderedDict[QueuedJob, None] = OrderedDict()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None

    @property
    def depth(self) -> int:
        return len(self._waiting) + sum(worker.count_waiting() for worker in self.workers)

    def submit(self, call: Call, isolation: int = SHARED) -> QueuedJob:
        settings, waiting = self._servable.settings, self._waiting
        if self._uses_tickets or len(waiting) + settings.batch_size >= settings.queue_size:
            self._check_room()
        job = QueuedJob(call, self._withdraw)
        job.isolation, waiting[job] = isolation, None
        if settings.client_timeout:
            job.expiry = self._loop.call_later(settings.client_timeout / 1000, self._expire, job)
        if len(waiting) == 1 or len(waiting) >= settings.batch_size:
            self.dispatch()
        return job

    def _withdraw(self, job: QueuedJob) -> None:
        self._waiting.pop(job, None)
        self.dispatch()

    def dispatch(self, is_due: bool = False) -> None:
        waiting, settings = self._waiting, self._servable.settings
        while waiting:
            first = next(iter(waiting))
            is_full = bool(first.isolation) or len(waiting) >= settings.batch_size
            worker = self._worker_for(first, is_full)
            if worker is None:
                return
            if not (is_full or is_due):
                if self._timer is None:
                    since = first.arrived if self._is_async else max(first.arrived, worker.idle_since)
                    # Even with no delay, requests that have been read together get the chance to join.
                    delay = since + settings.max_batch_delay / 1000 - time.monotonic()
                    self._timer = self._loop.call_later(max(delay, 0), self._on_due)
                return
            if self._timer is not None:
                self._timer.cancel()
            self._timer, is_due = None, False
            worker.send(self._take_batch(first, settings.batch_size))

    def requeue(self, jobs: Sequence[QueuedJob]) -> None:
        for job in reversed(jobs):
            self._waiting[job] = None
            self._waiting.move_to_end(job, last=False)
        self.dispatch()

    def refuse_waiting(self, refusal: Callable[[], Refusal]) -> None:
        while self._waiting:
            self._waiting.popitem(last=False)[0].fail(refusal())

    def _on_due(self) -> None:
        self._timer = None
        self.dispatch(is_due=True)

    def _worker_for(self, first: QueuedJob, is_full: bool) -> Worker | None:
        workers = self.workers
        if len(workers) == 1:
            worker = workers[0]
        elif workers:
            worker = min(workers, key=lambda one: (not one.is_alive, one.is_reserved, len(one.batches), one.idle_since))
        else:
            return None
        if not worker.is_alive:
            return None
        if not worker.batches:
            return worker
        if worker.is_reserved or first.isolation == OWN_WORKER:
            return None
        has_slots = len(worker.free_slots) >= self._servable.settings.batch_size
        may_send_ahead = is_full and len(worker.batches) == 1 and self._servable.settings.min_workers == 1
        return worker if has_slots and (self._is_async or may_send_ahead) else None

    def _take_batch(self, first: QueuedJob, size: int) -> list[QueuedJob]:
        jobs: list[QueuedJob] = []
        for job in self._waiting:
            if jobs and (len(jobs) == size or first.isolation or job.isolation):
                break
            jobs.append(job)
        for job in jobs:
            del self._waiting[job]
        return jobs

    def _check_room(self) -> None:
        servable, settings = self._servable, self._servable.settings
        if self._uses_tickets:  # a request is taken only if a worker is waiting for one
            free = sum(self._is_async or not worker.batches for worker in self.workers)
            is_full, why = len(self._waiting) >= free * settings.batch_size, "has no free worker (useJobTicket)"
        else:
            is_full, why = self.depth >= settings.queue_size, "cannot take more: its queue is full"
        if is_full:
            theirs = _TORCHSERVES_FULL_QUEUE.format(servable.name)
            raise Refusal(503, f"{servable} {why}; try again later", UNAVAILABLE, theirs, {"retry-after": "1"})

    def _expire(self, job: QueuedJob) -> None:
        """As under TorchServe, a request that has reached the handler runs on."""
        if not job.has_reached_handler:
            self._waiting.pop(job, None)
            timeout = self._servable.settings.client_timeout
            job.fail(Refusal(504, f"the request waited in the queue past the clientTimeoutInMills of {timeout}"))
            self.dispatch()
