"""The engine's side of one worker: the batches that it has in hand, their timeouts, and the blame if it dies."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from envelopes._engine.engine import log_failure
from envelopes._engine.errors import Refusal, too_large, worker_died
from envelopes._engine.native.board import CANCEL, GO_ON, IN_CALL, UNSEEN, Board, Lane, new_board_file
from envelopes._engine.native.job import OWN_BATCH, OWN_WORKER, QueuedJob
from envelopes._engine.native.link import Link, Output
from envelopes._engine.native.protocol import (
    BATCH_DONE,
    CHUNK,
    LOAD_FAILED,
    LOADED,
    METRIC,
    POISONED_STATUS,
    REPLY,
    Launch,
    LoadOrder,
    entry_of,
)
from envelopes._engine.native.starter import Process, Starter
from envelopes._protocols.call import DESCRIBE
from envelopes._tensors.messages import JSON_HEADERS, Reply

_LARGEST_BODY_IN_MESSAGE = 32 << 10
_SOCKET_BUFFER_BYTES = 4 << 20
_WATCH_SECONDS = 0.1
_LAST_WORDS_SECONDS = 1


class Scheduler(Protocol):
    def dispatch(self) -> None:
        """The worker can take more."""

    def requeue(self, jobs: Sequence[QueuedJob]) -> None: ...

    def on_metric(self, line: str) -> None: ...


class Rules(NamedTuple):
    response_timeout: int
    is_async: bool
    retries_alone: bool
    max_reply_bytes: int


class _Batch(NamedTuple):
    slots: list[int]
    lane: Lane | None


class LoadFailed(Exception):
    """The text is the worker's traceback, or says how it ended."""


class Worker:
    def __init__(self, starter: Starter, order: LoadOrder, rules: Rules, scheduler: Scheduler) -> None:
        self.batches: dict[int, _Batch] = {}  # in the order in which they were sent
        self.free_slots = list(range(order.slots))
        self.idle_since = 0.0
        self.is_reserved = False  # for a job that must have the worker to itself
        self.pid: int | None = None
        self._starter, self._order, self._rules, self._scheduler = starter, order, rules, scheduler
        self._loop = asyncio.get_running_loop()
        self._link = Link(self._on_events)
        self._process: Process | None = None
        self._board: Board
        self._jobs: dict[int, QueuedJob] = {}  # by slot
        self._batch_number = 0
        self._loaded: asyncio.Future[tuple[int, Any]] = self._loop.create_future()
        self._busy_since = 0.0
        self._watch: asyncio.TimerHandle | None = None
        self._has_timed_out = False

    async def load(self, launch: Launch, label: str, seconds: int) -> bytes | None:
        """Returns the model's schema."""
        await self._spawn(label)
        assert self._process is not None
        self._link.send(tuple(launch))
        self._link.send(tuple(self._order))
        endings: list[asyncio.Future[Any]] = [self._loaded, self._link.closed, self._process.status]
        if not (await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
            raise LoadFailed(f"Its worker had not loaded it after its startupTimeout of {seconds} s.")
        how = "" if self._loaded.done() else await self.ending()
        if not self._loaded.done():
            raise LoadFailed(f"Its worker ended without an error: it {how}.")
        kind, value = self._loaded.result()
        if kind == LOAD_FAILED:
            raise LoadFailed(value)
        self.idle_since = time.monotonic()
        if value is None:  # nothing says that a handler with no envelope of ours may be run twice
            self._rules = self._rules._replace(retries_alone=False)
        return None if value is None else bytes(value)

    async def ending(self) -> str:
        """Returns when the worker has ended and its last events are read. The text says how it ended."""
        assert self._process is not None
        endings: list[asyncio.Future[Any]] = [self._link.closed, self._process.status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(endings, timeout=_LAST_WORDS_SECONDS)
        self.kill()
        status = await asyncio.shield(self._process.status)
        if self._has_timed_out:
            return f"ran past its responseTimeout of {self._rules.response_timeout} s"
        if status == POISONED_STATUS:
            return "met an error after which its device cannot be used"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for want of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"

    @property
    def is_alive(self) -> bool:
        return not (self._has_timed_out or self._link.closed.done())

    def kill(self) -> None:
        if self._process is not None:
            self._starter.kill(self._process)

    def close(self, refusal: Refusal) -> None:
        self.kill()
        self._link.close()
        if self._watch is not None:
            self._watch.cancel()
        for job in self._take_jobs(list(self._jobs)):
            job.fail(refusal)
        self.batches.clear()
        self.__dict__.pop("_board", None)  # which unmaps it, with no wait for the collector

    def send(self, jobs: Sequence[QueuedJob]) -> None:
        board, lane, slots, entries = self._board, None, [], []
        for job in jobs:
            slot = self.free_slots.pop()
            slots.append(slot)
            board.stages[slot], board.wishes[slot] = UNSEEN, GO_ON
            self._jobs[slot], job.board, job.slot = job, board, slot
            call = job.call
            body: Any = None
            if call.size > _LARGEST_BODY_IN_MESSAGE and (lane := lane or board.take_lane()):
                body = lane.write(call.body, call.size)
            if body is None:
                body = b"".join(call.body)
            entries.append(entry_of(slot, call, body))
        if not self.batches:
            self._busy_since = time.monotonic()
            self.is_reserved = jobs[0].isolation == OWN_WORKER
            self._watch = self._watch or self._loop.call_later(_WATCH_SECONDS, self._check_time)
        self._batch_number += 1
        self.batches[self._batch_number] = _Batch(slots, lane)
        self._link.send((self._batch_number, entries))

    def count_waiting(self) -> int:
        """The jobs that were sent ahead, behind the batch that is running."""
        ahead = [] if self._rules.is_async else list(self.batches.values())[1:]
        return sum(slot in self._jobs and not self._jobs[slot].is_over for batch in ahead for slot in batch.slots)

    def assign_blame(self, how: str) -> bool:
        """After a death, fails the culprit and sends the others back to the queue. False if it died at no work."""
        stages = self._board.stages
        suspects = [slot for slot in self._jobs if stages[slot] == IN_CALL]
        suspects = suspects or [slot for slot in self._jobs if stages[slot] != UNSEEN]
        bystanders = self._take_jobs([slot for slot in self._jobs if slot not in suspects])
        if self._has_timed_out:
            message = f"the model's worker {how}, and is replaced"
        else:
            message = f"the model's worker died, and is replaced: it {how}"
        self._scheduler.requeue([*self._retried(suspects, OWN_WORKER, message), *bystanders])
        return bool(suspects)

    async def _spawn(self, label: str) -> None:
        with contextlib.ExitStack() as theirs:
            board_file = new_board_file(self._order.slots)
            theirs.callback(os.close, board_file)
            self._board = Board(board_file, self._order.slots)
            ends = socket.socketpair()
            theirs.enter_context(ends[1])
            for end in ends:
                with contextlib.suppress(OSError):  # macOS refuses a size past its limit, where Linux trims it
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            await self._loop.create_unix_connection(lambda: self._link, sock=ends[0])
            reading, writing = os.pipe()
            theirs.callback(os.close, writing)
            await self._loop.connect_read_pipe(lambda: Output(label, self._order.verbose), os.fdopen(reading, "rb", 0))
            self._process = await self._starter.start([ends[1].fileno(), writing, board_file])
        self.pid = self._process.pid.result()

    def _on_events(self, events: list[Any]) -> None:
        jobs, is_free = self._jobs, False
        for event in events:
            kind = event[0]
            if kind == REPLY:
                _, slot, status, headers, body, began, seconds, call_size = event
                job = jobs.pop(slot, None)
                if job is not None and not job.is_over:
                    if began:
                        call = job.call
                        call.queue_seconds, call.handler_seconds = began - job.arrived, seconds
                        call.handler_began, call.batch_size = began, call_size
                    if len(body) > self._rules.max_reply_bytes and status < 400 and job.call.verb != DESCRIBE:
                        job.fail(too_large(self._rules.max_reply_bytes, "reply"))  # with no envelope to see to it
                        continue
                    job.answer(Reply(body, JSON_HEADERS if headers is None else headers, status))
            elif kind == BATCH_DONE:
                self._end_batch(event[1])
                is_free = True
            elif kind == CHUNK:
                _, slot, status, headers, body = event
                if slot in jobs and not jobs[slot].is_over:
                    jobs[slot].add_chunk(Reply(body, headers, status))
            elif kind == METRIC:
                self._scheduler.on_metric(event[1])
            elif kind in (LOADED, LOAD_FAILED):
                self._loaded.set_result(event)
        if is_free:
            self._scheduler.dispatch()

    def _end_batch(self, number: int) -> None:
        slots, lane = self.batches.pop(number)
        if unanswered := self._jobs.keys() & slots:  # mostly callers who had left
            for job in self._take_jobs(list(unanswered)):
                job.fail(Refusal(500, "the model's handler ended with no answer", "InternalServerException"))
        self.free_slots += slots
        if lane is not None:
            self._board.free_lane(lane)
        if not self.batches:
            self.idle_since, self.is_reserved = time.monotonic(), False

    def _check_time(self) -> None:
        self._watch = None
        if not self.batches:
            return
        board, timeout = self._board, self._rules.response_timeout
        overdue = time.monotonic() - timeout
        if max(board.heartbeat[0], self._busy_since) < overdue:
            self._has_timed_out = True
            self.kill()
            return
        self._watch = self._loop.call_later(_WATCH_SECONDS, self._check_time)
        # An async worker that still runs its event loop needs no killing: one call can be cancelled.
        if self._rules.is_async and board.heartbeat[0] > time.monotonic() - 3 * _WATCH_SECONDS:
            for batch in list(self.batches.values()):
                running = [slot for slot in batch.slots if slot in self._jobs and board.stages[slot] == IN_CALL]
                if running and max(board.call_began[slot] for slot in running) < overdue:
                    jobs = self._retried(running, OWN_BATCH, f"the model ran past its responseTimeout of {timeout} s")
                    for slot in running:
                        board.wishes[slot] = CANCEL
                    self._scheduler.requeue(jobs)

    def _retried(self, slots: list[int], isolation: int, message: str) -> list[QueuedJob]:
        """Of the requests that were running, those that get another try. One that ran alone is the culprit."""
        retried = []
        for job in self._take_jobs(slots):
            if len(slots) > 1 and self._rules.retries_alone and job.stream is None:
                job.isolation = isolation
                retried.append(job)
            else:
                log_failure(job.call, message)
                job.fail(worker_died(message))
        return retried

    def _take_jobs(self, slots: list[int]) -> list[QueuedJob]:
        jobs = [self._jobs.pop(slot) for slot in slots]
        for job in jobs:
            job.board = None
        return [job for job in jobs if not job.is_over]
