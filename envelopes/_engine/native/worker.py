"""The engine's side of one worker: the batches that it has in hand, their timeouts, and the blame if it dies."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import marshal
import math
import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from envelopes._engine.console import say
from envelopes._engine.engine import log_failure
from envelopes._engine.environment import IMPORT_CHATTER
from envelopes._engine.errors import LoadFailed, Refusal, too_large, worker_died
from envelopes._engine.native.fork_server import ForkServer, Process
from envelopes._engine.native.job import OWN_BATCH, OWN_WORKER, Job, Queue
from envelopes._engine.native.protocol import (
    BATCH_DONE,
    CANCEL,
    CHUNK,
    GO_ON,
    IN_CALL,
    LARGE_BODY,
    LENGTH,
    LOAD_FAILED,
    LOADED,
    METRIC,
    PASSING_RATIO,
    PAUSED,
    POISONED_STATUS,
    REPLY,
    UNSEEN,
    WORN_OUT,
    Board,
    Lane,
    Launch,
    LoadOrder,
    enlarge,
    entry_of,
    framed,
    new_board_file,
)
from envelopes._protocols.call import DESCRIBE
from envelopes._tensors.messages import JSON_HEADERS, Reply

CHECK_SECONDS = 0.1

_LONGEST_LINE = 1 << 16
_LAST_WORDS_SECONDS = 1
_CROWDED_SECONDS = 10  # before threads are given back, since a runtime may have to reload for each change
_EXIT_SECONDS = 5  # for a handler's atexit
_SIGNAL_SPREAD_SECONDS = 0.5  # in which a service manager gets round to every process
_STOP_SECONDS = 60  # after which a server that was signalled is taken to be staying


class Rules(NamedTuple):
    label: str
    startup_timeout: int
    response_timeout: int
    is_async: bool
    retries_alone: bool
    max_reply_bytes: int
    on_metric: Callable[[str], None]


class Worker:
    def __init__(self, fork_server: ForkServer, order: LoadOrder, rules: Rules, scheduler: Queue) -> None:
        self.batches: dict[int, tuple[list[int], Lane | None, int]] = {}  # slots, lane and size, as they were sent
        self.free_slots = list(range(order.slots))
        self.is_alive = False  # from its load until it is known to be ending
        self.is_reserved = False  # for a job that must have the worker to itself
        self.idle_since = self._crowded_at = 0.0
        self.activity = 0.0  # how much of the last half second it was at work
        self.call_seconds = math.inf  # that its handler took for the last request
        self.calls_to_parts = 0  # while it waits for them, it needs no core
        self.pid: int | None = None
        self._fork_server, self._order, self._rules, self._scheduler = fork_server, order, rules, scheduler
        self._loop = asyncio.get_running_loop()
        self._link = _Link(self._on_events, self._on_close)
        self._process: Process | None = None
        self._board: Board
        self._jobs: dict[int, Job] = {}  # by slot
        self._batch_number = 0
        self._given_up: set[int] = set()  # batches in which an async call has timed out, and may run on for ever
        self._paused: set[int] = set()  # batches that run in slices
        self._loaded: asyncio.Future[tuple[Any, ...]] = self._loop.create_future()
        self._must_go: asyncio.Future[str] = self._loop.create_future()
        self._busy_since = self._signalled_at = math.inf
        self._has_timed_out = False

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def has_callers(self) -> bool:
        return not all(job.is_over for job in self._jobs.values())

    @property
    def is_free(self) -> bool:
        """Calls that were given up may never end, and do not count."""
        return len(self.batches) == len(self._given_up)

    def room_in_pause(self) -> int:
        """A batch below this size would be served in the worker's next pause."""
        if not self._paused or self.is_reserved or not self.is_alive:
            return 0
        room = min(self.batches[number][2] for number in self._paused) // PASSING_RATIO
        return 0 if any(size < room for _, _, size in self.batches.values()) else room

    def reluctance(self) -> tuple[bool, bool, int, float]:
        """The worker with the least gets the next batch."""
        return not self.is_alive, self.is_reserved, len(self.batches), self.idle_since

    async def load(self, launch: Launch, threads: int) -> tuple[bytes | None, bool, list[tuple[str, str]]]:
        """Returns the model's schema, whether it reads protobuf, and its parts."""
        await self._spawn(threads)
        assert self._process is not None
        self._link.send(tuple(launch))
        self._link.send(tuple(self._order))
        self._busy_since = time.monotonic()
        endings: list[asyncio.Future[Any]] = [self._loaded, self._link.closed, self._process.status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        how = "" if self._loaded.done() else await self.ending()
        if not self._loaded.done():
            raise LoadFailed(f"Its worker ended without an error: it {how}.")
        kind, value, *more = self._loaded.result()
        if kind == LOAD_FAILED:
            raise LoadFailed(value)
        self.is_alive, self.idle_since = not self._link.closed.done(), time.monotonic()
        if value is None:  # nothing says that a handler with no envelope of ours may be run twice
            self._rules = self._rules._replace(retries_alone=False)
        return value, more[0], more[1]

    async def trouble(self) -> str:
        """Returns when the worker has ended or, still alive, must be replaced. The text says why."""
        assert self._process is not None
        endings: list[asyncio.Future[Any]] = [self._must_go, self._link.closed, self._process.status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        return self._must_go.result() if self._must_go.done() and self.is_alive else await self.ending()

    async def ending(self) -> str:
        """Returns when the worker has ended and its last events are read. The text says how it ended."""
        assert self._process is not None
        endings: list[asyncio.Future[Any]] = [self._link.closed, self._process.status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        self.is_alive = False
        await asyncio.wait(endings, timeout=_LAST_WORDS_SECONDS)
        self._kill()
        status = await asyncio.shield(self._process.status)
        if self._has_timed_out:
            return f"ran past its responseTimeout of {self._rules.response_timeout} s"
        if status == POISONED_STATUS:
            return "met an error after which its device cannot be used"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for want of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"

    async def stop(self, refusal: Callable[[], Refusal]) -> None:
        """The end of its socket asks a worker to exit. One that is loading or at work for a caller is killed."""
        can_exit = self._loaded.done() and not self.has_callers
        self.is_alive = False
        self._link.close()
        for job in self._take_jobs(list(self._jobs)):
            job.fail(refusal())
        self.batches.clear()
        self._paused.clear()
        self._given_up.clear()
        if self._process is not None:
            await asyncio.wait([self._process.status], timeout=_EXIT_SECONDS * can_exit)
            self._kill()
        self.__dict__.pop("_board", None)  # which unmaps it, with no wait for the collector

    def send(self, jobs: Sequence[Job]) -> None:
        board, held, free_slots = self._board, self._jobs, self.free_slots
        stages, wishes, lane, size, entries = board.stages, board.wishes, None, 0, []
        if not held:
            self.is_reserved = jobs[0].isolation == OWN_WORKER
        if not self.batches:
            self._busy_since = time.monotonic()
        slots = free_slots[-len(jobs) :]
        del free_slots[-len(jobs) :]
        for slot, job in zip(slots, jobs):
            stages[slot], wishes[slot] = UNSEEN, GO_ON
            held[slot], job.board, job.slot = job, board, slot
            call = job.call
            body: Any = None
            size += call.size
            if call.size > LARGE_BODY and (lane := lane or board.take_lane()):
                body = lane.write(call.body, call.size)
            if body is None and job.stream is None:  # a request that continues has none
                body = b"".join(call.body)
            entries.append(entry_of(slot, call, body))
        self._batch_number = number = self._batch_number + 1
        self.batches[number] = slots, lane, size
        self._link.send((number, size, lane.start if lane else 0, entries))

    def jobs_of(self, ids: Sequence[str]) -> list[Job]:
        wanted = set(ids)
        return [job for job in self._jobs.values() if job.call.id in wanted]

    def count_waiting(self) -> int:
        """The jobs that were sent ahead, behind the batch that is running."""
        ahead = [] if self._rules.is_async else list(self.batches.values())[1:]
        return sum(slot in self._jobs and not self._jobs[slot].is_over for slots, _, _ in ahead for slot in slots)

    def count_unseen(self) -> int:
        """The jobs that an async worker has yet to look at, as when its handler keeps its event loop busy."""
        return sum(self._board.stages[slot] == UNSEEN for slot in self._jobs) if self._rules.is_async else 0

    def check(self, now: float, awake_since: float, threads: int) -> None:
        """Time before `awake_since`, when the server came out of a pause, counts against no worker."""
        self.activity += ((self.is_busy and not self.calls_to_parts) - self.activity) / 5
        rules, since = self._rules, max(self._busy_since, awake_since)
        if not self._loaded.done() and now - since > rules.startup_timeout:
            message = f"Its worker had not loaded it after its startupTimeout of {rules.startup_timeout} s."
            self._loaded.set_result((LOAD_FAILED, message))
            self._kill()
        if not self.is_alive:
            return
        board = self._board
        if threads <= board.threads[0] or now - self._crowded_at > _CROWDED_SECONDS:
            board.threads[0], self._crowded_at = threads, now
        if board.signals[0]:
            self._heed_signal(now)
        overdue = now - rules.response_timeout
        if not self.batches or since >= overdue:
            return
        if board.heartbeat[0] < overdue:
            self._has_timed_out, self.is_alive = True, False
            self._kill()
        elif rules.is_async and board.heartbeat[0] > now - 3 * CHECK_SECONDS:  # its event loop runs, so it is spared
            self._give_up_calls(overdue)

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

    async def _spawn(self, threads: int) -> None:
        with contextlib.ExitStack() as theirs:
            board_file = new_board_file(self._order.slots)
            theirs.callback(os.close, board_file)
            self._board = Board(board_file, self._order.slots)
            self._board.threads[0] = threads
            ends = socket.socketpair()
            theirs.enter_context(ends[1])
            for end in ends:
                enlarge(end)
            await self._loop.create_unix_connection(lambda: self._link, sock=ends[0])
            reading, writing = os.pipe()
            theirs.callback(os.close, writing)
            await self._loop.connect_read_pipe(
                lambda: _Output(self._rules.label, self._order.verbose), os.fdopen(reading, "rb", 0)
            )
            self._process = await self._fork_server.start([ends[1].fileno(), writing, board_file])
        self.pid = self._process.pid.result()

    def _on_events(self, events: list[Any]) -> None:
        jobs, is_free = self._jobs, False
        for event in events:
            kind = event[0]
            if kind == REPLY:
                _, slot, status, headers, body, began, self.call_seconds, call_size = event
                job = jobs.pop(slot, None)
                if job is not None and not job.is_over:
                    call = job.call
                    if began and call.queue_seconds is None:
                        call.queue_seconds, call.handler_seconds = began - job.arrived, self.call_seconds
                        call.handler_began, call.batch_size = began, call_size
                    if type(body) is tuple:
                        body = self._board.memory[body[0] : body[1]].tobytes()
                    if len(body) > self._rules.max_reply_bytes and status < 400 and job.call.verb != DESCRIBE:
                        job.fail(too_large(self._rules.max_reply_bytes, "reply"))  # with no envelope to see to it
                        continue
                    job.answer(Reply(body, JSON_HEADERS if headers is None else headers, status))
            elif kind == BATCH_DONE:
                self._end_batch(event[1], event[2])
                is_free = True
            elif kind == CHUNK:
                _, slot, status, headers, body = event
                if slot in jobs and not jobs[slot].is_over:
                    jobs[slot].add_chunk(Reply(body, headers, status))
            elif kind == PAUSED:
                self._paused.add(event[1])
                is_free = self._scheduler.workers_pause = True
            elif kind == WORN_OUT:
                self._ask_to_go("has threads that are stuck past its responseTimeout")
            elif kind == METRIC:
                self._rules.on_metric(event[1])
            elif kind in (LOADED, LOAD_FAILED) and not self._loaded.done():
                self._loaded.set_result(event)
        if is_free:
            self._scheduler.dispatch()

    def _end_batch(self, number: int, replies_end: int) -> None:
        slots, lane, _ = self.batches.pop(number)
        if unanswered := self._jobs.keys() & slots:  # mostly callers who had left
            for job in self._take_jobs(list(unanswered)):
                job.fail(Refusal(500, "the model's handler ended with no answer", "InternalServerException"))
        self.free_slots += slots
        self._given_up.discard(number)
        self._paused.discard(number)
        if lane is not None:
            lane.end = max(lane.end, replies_end)
            self._board.free_lane(lane)
        if not self.batches:
            self.idle_since, self._scheduler.awaited = time.monotonic(), len(slots)
        if not self._jobs:
            self.is_reserved = False

    def _on_close(self) -> None:
        self.is_alive = False

    def _kill(self) -> None:
        if self._process is not None:
            self._fork_server.kill(self._process)

    def _ask_to_go(self, why: str) -> None:
        if not self._must_go.done():
            self._must_go.set_result(why)

    def _heed_signal(self, now: float) -> None:
        """A signal to this worker alone replaces it. If the fork server got one too, the whole server is draining."""
        self._signalled_at = min(self._signalled_at, now)
        if now - self._fork_server.signalled_at < _STOP_SECONDS:
            self._board.signals[0], self._signalled_at = 0, math.inf
        elif now - self._signalled_at > _SIGNAL_SPREAD_SECONDS:
            self._ask_to_go("was told to stop")

    def _give_up_calls(self, overdue: float) -> None:
        """A row handler's call is not cancelled, so its batch keeps its slots. Too many such end the worker."""
        board, message = self._board, f"the model ran past its responseTimeout of {self._rules.response_timeout} s"
        for number, (slots, _, _) in list(self.batches.items()):
            calls: dict[float, list[int]] = {}
            for slot in slots:
                if slot in self._jobs and board.stages[slot] == IN_CALL and board.call_began[slot] < overdue:
                    calls.setdefault(board.call_began[slot], []).append(slot)
            for call in calls.values():
                jobs = self._retried(call, OWN_BATCH, message)
                for slot in call:
                    board.wishes[slot] = CANCEL
                self._given_up.add(number)
                self.is_reserved &= self.is_busy
                self._scheduler.requeue(jobs)
        lost_slots = sum(len(self.batches[number][0]) for number in self._given_up)
        if 2 * lost_slots > self._order.slots:
            self._ask_to_go("is full of calls that ran past their responseTimeout")

    def _retried(self, slots: list[int], isolation: int, message: str) -> list[Job]:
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

    def _take_jobs(self, slots: list[int]) -> list[Job]:
        jobs = [self._jobs.pop(slot) for slot in slots]
        for job in jobs:
            job.board = None
        return [job for job in jobs if not job.is_over]


class _Link(asyncio.Protocol):
    def __init__(self, on_events: Callable[[list[Any]], None], on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_events = on_events
        self._transport: Any = None
        self._parts: list[bytes] = []
        self._missing = 0  # bytes of the frame that those begin

    def send(self, message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(framed(message))

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._parts:
            self._parts.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data, self._parts = b"".join(self._parts), []
        view, start, events = memoryview(data), 0, []
        while start < len(data):
            end = start + LENGTH.size
            if end > len(data) or (end := end + LENGTH.unpack_from(data, start)[0]) > len(data):
                self._parts, self._missing = [data[start:]], end - len(data)
                break
            events += marshal.loads(view[start + LENGTH.size : end])
            start = end
        self._on_events(events)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()
        if not self.closed.done():
            self.closed.set_result(None)


class _Output(asyncio.Protocol):
    """Prints what a worker prints, under its model's name. It is only ever text: nothing is concluded from it."""

    def __init__(self, label: str, verbose: bool) -> None:
        self._label = label
        self._verbose = verbose
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + self._decoder.decode(data)).replace("\r", "\n").split("\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = ""
        shown = [f"[{self._label}] {line}" for line in lines if self._verbose or not IMPORT_CHATTER.match(line)]
        if shown:
            say("\n".join(shown))

    def connection_lost(self, error: Exception | None) -> None:
        if self._unfinished:
            self.data_received(b"\n")
