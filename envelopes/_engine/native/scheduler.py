"""One model's queue, and the rules by which its requests become batches for its workers."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence

from envelopes._engine.errors import UNAVAILABLE, Refusal, no_worker_text
from envelopes._engine.native.job import OWN_WORKER, Job
from envelopes._engine.native.protocol import LARGE_BODY
from envelopes._engine.native.worker import Worker
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call

_QUICK_SECONDS = 0.001
_LONGEST_GRACE_SECONDS = 0.005
_BATCHES_IN_HAND = 4  # one that runs, one sent ahead, and two that pass
_LEAST_SLOTS = 16
_ASYNC_SLOTS = 1024


class Scheduler:
    """A free worker gets a batch once that is full, or has waited `maxBatchDelay` for more.

    A model's only worker is also sent the next full batch while it runs one, and so never waits for the engine. With
    several workers that could leave a batch behind a slow call while another worker is free, so it is not done. An
    async worker counts as free for as long as it has slots.

    With a handler that takes under a millisecond, the time goes in the messages. Its only worker is sent as many small
    batches as it has slots for. With no delay it is also sent a large request at once, which company would not speed.

    A worker that runs a large request in slices is sent small ones out of their turn, and serves them in between.
    """

    def __init__(self, servable: Servable) -> None:
        assert servable.plan is not None
        self.workers: list[Worker] = []  # those that take new batches
        self.workers_pause = False
        self.awaited = 0  # of the callers whom a worker has just answered, how many have yet to call again
        self._servable, self._config = servable, servable.plan.archive.config
        self._is_async = bool(self._config.get("asyncCommunication"))
        self._uses_tickets = self._config.get("useJobTicket") is True
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._batch_size = servable.settings.batch_size
        # TorchServe takes 0 for its default, so 1 is how an archive asks for no wait at all.
        self._delay = servable.settings.max_batch_delay / 1000 if servable.settings.max_batch_delay > 1 else 0
        self._has_grace = not servable.settings.max_batch_delay and self._batch_size > 1 and not self._is_async
        self.slots = max(
            _BATCHES_IN_HAND * self._batch_size, _ASYNC_SLOTS if self._is_async else _LEAST_SLOTS
        )  # of a worker
        self._is_worth_checking = (
            0 if self._uses_tickets else servable.settings.queue_size - self.slots * (not self._is_async)
        )
        self._patience = servable.settings.client_timeout / 1000

    @property
    def depth(self) -> int:
        return len(self._waiting) + sum(worker.count_waiting() for worker in self.workers)

    def submit(self, call: Call, isolation: int = 0) -> Job:
        waiting = self._waiting
        count = len(waiting)
        if count >= self._is_worth_checking:
            self._check_room()
        job = Job(loop=self._loop)
        job.call, job.queue, job.isolation, job.arrived = call, self, isolation, time.monotonic()
        waiting[job] = None
        if self._patience:
            job.expiry = self._loop.call_later(self._patience, self._expire, job)
        self.awaited -= 1
        if not self.awaited and count and self._has_grace:
            self.dispatch(is_due=True)
        elif not count or count + 1 == self._batch_size or self.workers_pause:  # else it waits for what others wait for
            self.dispatch()
        return job

    def withdraw(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self.dispatch()

    def dispatch(self, is_due: bool = False) -> None:
        waiting, size = self._waiting, self._batch_size
        while waiting:
            first = next(iter(waiting))
            is_full = len(waiting) >= size or first.isolation > 0
            worker = self._worker_for(first, is_full)
            if worker is None:
                if self.workers_pause:
                    self._let_small_ones_pass()
                return
            has_delay = self._delay or (self._has_grace and self.awaited > 0)
            if not (is_full or is_due or (not has_delay and first.arrived < worker.idle_since)):
                if self._timer is None:
                    # Even with no delay, requests that have been read together get the chance to join.
                    self._wake_at(self._due_time(first, worker))
                return
            if self._timer is not None:
                self._timer.cancel()
            self._timer, is_due = None, False
            worker.send(self._take_batch(first))

    def requeue(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            self._waiting[job] = None
            self._waiting.move_to_end(job, last=False)
        self.dispatch()

    def has_work_for(self, worker: Worker) -> bool:
        """Work that no other worker can do, and that somebody waits for."""
        return worker.has_callers

    def holds_state(self, worker: Worker) -> bool:
        """Whether a caller may come back for something that only this worker has."""
        return False

    def refuse_waiting(self, refusal: Refusal) -> None:
        while self._waiting:
            self._waiting.popitem(last=False)[0].fail(Refusal(refusal.status, str(refusal), refusal.kind))

    def _due_time(self, first: Job, worker: Worker) -> float:
        """A worker that comes free also waits for the callers whom it has just answered. Their company can save no
        more than one call, so it waits no longer than a call takes.

        A delay of 0 leaves it a short grace for that. With none, callers would settle into two groups that take turns,
        and each group would pay a call's fixed cost, which for a table's model is most of it.
        """
        if self._has_grace and self.awaited > 0:
            return worker.idle_since + min(_LONGEST_GRACE_SECONDS, worker.call_seconds / 2)
        due = first.arrived + self._delay
        return due if self._is_async else max(due, worker.idle_since + min(self._delay, worker.call_seconds))

    def _wake_at(self, when: float) -> None:
        self._timer = self._loop.call_later(max(when - time.monotonic(), 0), self._on_due)

    def _on_due(self) -> None:
        self._timer = None
        self.dispatch(is_due=True)

    def _worker_for(self, first: Job, is_full: bool) -> Worker | None:
        workers = self.workers
        if len(workers) == 1:
            worker = workers[0]
        elif workers:
            worker = min(workers, key=Worker.reluctance)
        else:
            return None
        if not worker.is_alive:
            return None
        if not worker.batches:
            return worker
        if worker.is_reserved or first.isolation == OWN_WORKER:
            return None if worker.is_busy or not self._is_async else worker  # calls that were given up may never end
        if len(worker.free_slots) < self._batch_size:
            return None
        if self._is_async:
            return worker
        if len(self._servable.workers) > 1:
            return None
        is_quick, is_large = worker.call_seconds < _QUICK_SECONDS, first.call.size > LARGE_BODY
        if len(worker.batches) > 1:
            return (
                worker if is_full and is_quick and not is_large and self._servable.settings.max_workers == 1 else None
            )
        return worker if is_full or (is_quick and is_large and not self._delay) else None

    def _take_batch(self, first: Job) -> list[Job]:
        waiting, jobs = self._waiting, []
        for job in waiting:
            if job.isolation and job is not first:
                break
            jobs.append(job)
            if len(jobs) == self._batch_size or job.isolation:
                break
        for job in jobs:
            del waiting[job]
        return jobs

    def _let_small_ones_pass(self) -> None:
        for worker in self.workers:
            room, jobs = worker.room_in_pause(), list[Job]()
            for job in self._waiting if room else ():
                if len(jobs) == min(self._batch_size, len(worker.free_slots)):
                    break
                if job.call.size < room and not job.isolation:
                    jobs.append(job)
                    room -= job.call.size
            for job in jobs:
                del self._waiting[job]
            if jobs:
                worker.send(jobs)

    def _check_room(self) -> None:
        if self._uses_tickets:  # a request is taken only if a worker is waiting for one
            free = sum(self._is_async or not worker.batches for worker in self.workers)
            free += self._servable.is_on_demand and not self.workers
            if len(self._waiting) >= free * self._batch_size:
                raise self._no_room("has no free worker (useJobTicket)")
        elif self.depth >= self._servable.settings.queue_size:
            raise self._no_room("cannot take more: its queue is full")

    def _no_room(self, why: str) -> Refusal:
        theirs = no_worker_text(self._servable.name)
        return Refusal(503, f"{self._servable} {why}; try again later", UNAVAILABLE, theirs, {"retry-after": "1"})

    def _expire(self, job: Job) -> None:
        """As under TorchServe, a request that has reached the handler runs on."""
        if not job.has_reached_handler:
            timeout = self._servable.settings.client_timeout
            job.fail(Refusal(504, f"the request waited in the queue past the clientTimeoutInMills of {timeout}"))
            self.withdraw(job)
