"""TorchServe's sequence batching and continuous batching, in which a worker holds state between its calls.

Under `sequenceBatching`, requests with one id go to one worker, in order, and at most one of them joins each batch.
Under `continuousBatching`, a request whose reply says `ts_stream_next: true` stays in its worker's next batch, with an
empty row, and new requests fill the places beside it. A model may use both.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
import uuid
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envelopes._engine.console import say
from envelopes._engine.errors import Refusal, worker_died
from envelopes._engine.native.job import Job
from envelopes._engine.native.scheduler import Scheduler
from envelopes._engine.native.worker import Worker
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_LEAST_SECONDS_HELD = 60
_MOST_REMEMBERED = 10_000
_MOST_INFLATED = 4 << 20
_PARAMETER = re.compile(rb'"sequence_(id|start|end)"\s*:\s*(true|\d{1,20}|"(?:[^"\\]|\\.){1,1000}")')


class SequenceHeaders(NamedTuple):
    id: str
    start: str
    end: str

    @classmethod
    def configured(cls, properties: Mapping[str, str]) -> SequenceHeaders:
        """TorchServe's frontend takes their names from its settings, and its workers from variables."""
        return cls._make(
            properties.get(f"ts_header_key_sequence_{part}")
            or os.environ.get(f"TS_REQUEST_SEQUENCE_{part.upper()}", f"ts_request_sequence_{part}")
            for part in cls._fields
        )

    def variables(self) -> dict[str, str]:
        changed = ((part, name) for part, name in self._asdict().items() if name != f"ts_request_sequence_{part}")
        return {f"TS_REQUEST_SEQUENCE_{part.upper()}": name for part, name in changed}


class _Sequence:
    """It is open, and counts against `maxNumSequence`, until it ends or expires. But a handler may keep its state for
    longer, so its id leads to the same worker for as long as there is room to remember it.
    """

    def __init__(self, is_pinned: bool) -> None:
        self.worker: Worker | None = None  # once it has begun
        self.jobs: list[Job] = []
        self.opened = self.last_used = time.monotonic()
        self.has_ended = False
        self.is_pinned = is_pinned  # its caller named the version

    @property
    def is_lost(self) -> bool:
        return self.worker is not None and not self.worker.is_alive

    def has_jobs(self) -> bool:
        self.jobs = [job for job in self.jobs if not job.is_over]
        return bool(self.jobs)


class _StatefulJob(Job):
    queue: StatefulScheduler
    sequence: _Sequence | None = None
    ends_sequence = False
    worker: Worker

    def answer(self, reply: Reply) -> None:
        self.queue.take_reply(self, reply)


class StatefulScheduler(Scheduler):
    """`siblings` are the schedulers of the name's versions, past and present: a sequence stays where it began."""

    def __init__(self, servable: Servable, headers: SequenceHeaders, siblings: list[StatefulScheduler]) -> None:
        super().__init__(servable)
        self._headers, self._siblings = headers, siblings
        self._is_continuous = self._config.get("continuousBatching") is True
        if self._is_continuous and servable.has_sequences:  # room for the request that cancels a stream
            self._batch_size *= 2
        self._idle_seconds = self._setting("sequenceMaxIdleMSec") / 1000
        self._held_seconds = max(self._idle_seconds, _LEAST_SECONDS_HELD)
        self._lifetime = (self._setting("sequenceTimeoutMSec") or math.inf) / 1000
        self._most_open = self._setting("maxNumSequence")
        self._most_waiting = self._setting("maxSequenceJobQueueSize") or math.inf
        self._sequences: OrderedDict[int, _Sequence] = OrderedDict()  # by the hash of an id, which may be long
        self._open: set[_Sequence] = set()
        self._last_used = 0.0
        self._continuing: dict[Worker, list[Job]] = {}

    def submit(self, call: Call, isolation: int = 0) -> Job:
        job = _StatefulJob(loop=self._loop)
        job.call, job.isolation, job.arrived = call, isolation, time.monotonic()
        if not self._servable.has_sequences:
            self._check_room()
            return self._enqueue(job)
        starts, job.ends_sequence = self._place(call)
        if starts or call.names_version:
            return self._join(job, starts)
        self._siblings[:] = [one for one in self._siblings if job.arrived - one._last_used < one._held_seconds]
        found = ((one, one._sequences.get(hash(call.sequence_id))) for one in self._siblings)
        uses = {one: its.last_used for one, its in found if its and not its.is_pinned and one._is_held(its)}
        return max(uses, key=uses.__getitem__, default=self)._join(job, starts)

    def take_reply(self, job: _StatefulJob, reply: Reply) -> None:
        if self._is_continuous and reply.headers.get("ts_stream_next") == "true" and reply.status < 400:
            job.board, job.call.body, job.call.fields, job.call.size = None, (), (), 0
            job.add_chunk(reply)
            self._continuing.setdefault(job.worker, []).append(job)
        else:
            Job.answer(job, reply)
        if job.sequence is not None:
            self._last_used = job.sequence.last_used = time.monotonic()
            job.sequence.has_ended = job.ends_sequence
            for key in reply.headers.get(self._headers.end.lower(), "").split(";"):
                if ended := self._sequences.get(hash(key.strip())):
                    ended.has_ended = True

    def dispatch(self, is_due: bool = False) -> None:
        batches: dict[Worker, list[Job]] = {worker: [] for worker in self.workers if worker.is_alive}
        for worker in [one for one in self._continuing if one.is_free or not one.is_alive]:
            jobs = [job for job in self._continuing.pop(worker) if not job.is_over]
            batches[worker] = jobs if worker.is_alive else self._spared(jobs)
        self._deal(batches)
        due_times = []
        for worker, jobs in batches.items():
            if not jobs:
                continue
            is_ready = len(jobs) == self._batch_size or jobs[0].stream
            if not is_ready and (due := self._due_time(jobs[0], worker)) > time.monotonic():
                due_times.append(due)
                continue
            for job in jobs:
                assert isinstance(job, _StatefulJob)
                self._waiting.pop(job, None)
                job.worker = worker
                if job.sequence is not None:
                    job.sequence.worker = worker
            worker.send(jobs)
        if self._timer is not None:
            self._timer.cancel()
        if due_times:
            self._wake_at(min(due_times))

    def requeue(self, jobs: Sequence[Job]) -> None:
        super().requeue(self._spared(jobs))

    def has_work_for(self, worker: Worker) -> bool:
        return (
            worker.has_callers
            or worker in self._continuing
            or any(one.worker is worker and one.has_jobs() for one in self._open)
        )

    def holds_state(self, worker: Worker) -> bool:
        return any(one.worker is worker and self._is_held(one) for one in reversed(self._sequences.values()))

    def _deal(self, batches: dict[Worker, list[Job]]) -> None:
        """Adds waiting requests to the next batch of each free worker. A new sequence goes where the fewest are."""
        seen: set[_Sequence] = set()
        held = Counter(one.worker for one in self._open)
        for job in list(self._waiting):
            assert isinstance(job, _StatefulJob)
            sequence = job.sequence
            if sequence is None:
                worker = min(self._with_room(batches), key=lambda one: len(batches[one]), default=None)
                if worker is None:
                    return
            elif sequence.is_lost:
                del self._waiting[job]
                job.fail(_lost(job.call.sequence_id))
                continue
            elif sequence in seen:
                continue
            else:
                seen.add(sequence)
                if (worker := sequence.worker) is None:
                    worker = min(
                        (one for one in self.workers if one.is_alive),
                        key=lambda one: (held[one], not one.is_free),
                        default=None,
                    )
                    held[worker] += 1
            if worker is not None and worker.is_free and len(batches.setdefault(worker, [])) < self._batch_size:
                batches[worker].append(job)

    def _with_room(self, batches: Mapping[Worker, list[Job]]) -> list[Worker]:
        return [one for one in self.workers if one.is_alive and one.is_free and len(batches[one]) < self._batch_size]

    def _spared(self, jobs: Sequence[Job]) -> list[Job]:
        """After a worker's death. A request that it had begun cannot go on elsewhere."""
        for job in jobs:
            if job.stream is not None:
                job.fail(worker_died("the model's worker died, and is replaced"))
        return [job for job in jobs if not job.is_over]

    def _enqueue(self, job: _StatefulJob) -> Job:
        job.queue, self._waiting[job] = self, None
        if self._patience:
            job.expiry = self._loop.call_later(self._patience, self._expire, job)
        self.dispatch()
        return job

    def _join(self, job: _StatefulJob, starts: bool) -> Job:
        key = job.call.sequence_id
        sequence = self._sequences.get(hash(key))
        if sequence is not None and sequence.is_lost and self._is_held(sequence) and not starts:
            raise _lost(key)
        if sequence is None or sequence.is_lost or not (sequence.worker in self.workers or self._is_held(sequence)):
            sequence = _Sequence(job.call.names_version)
        self._check_room()
        if not (sequence in self._open and self._is_open(sequence)):
            self._open = set(filter(self._is_open, self._open))
            settings = self._servable.settings
            if len(self._open) >= max(self._most_open, settings.batch_size * settings.max_workers):
                raise self._no_room(f"has {len(self._open)} open sequences already (maxNumSequence)")
            self._open.add(sequence)
            sequence.opened, sequence.is_pinned = job.arrived, job.call.names_version
        if sum(one.stream is None for one in sequence.jobs) > self._most_waiting:
            raise self._no_room(f"holds all that it may of the sequence {quote(key)} (maxSequenceJobQueueSize)")
        job.sequence, sequence.last_used, self._last_used = sequence, job.arrived, job.arrived
        sequence.jobs.append(job)
        self._remember(key, sequence)
        return self._enqueue(job)

    def _remember(self, key: str, sequence: _Sequence) -> None:
        known = self._sequences
        known[hash(key)] = sequence
        known.move_to_end(hash(key))
        if len(known) > _MOST_REMEMBERED + len(self._open):
            del known[next(oldest for oldest, one in known.items() if one not in self._open)]
        if self not in self._siblings:
            self._siblings.append(self)

    def _is_open(self, sequence: _Sequence) -> bool:
        expiry = min(sequence.last_used + self._idle_seconds, sequence.opened + self._lifetime)
        return sequence.has_jobs() or (time.monotonic() < expiry and not (sequence.has_ended or sequence.is_lost))

    def _is_held(self, sequence: _Sequence) -> bool:
        """Whether its caller may count on its state."""
        return sequence.has_jobs() or (
            time.monotonic() - sequence.last_used < self._held_seconds and not sequence.has_ended
        )

    def _place(self, call: Call) -> tuple[bool, bool]:
        """Whether a request starts and ends its sequence. Its id goes on the call, and in TorchServe's header."""
        sent = {name.lower(): value for name, value in call.headers.items()}
        names, parameters = self._headers, _parameters(call, sent)
        key = sent.get(names.id.lower()) or call.sequence_id or str(parameters.get("id") or "")
        starts = call.sequence_start or parameters.get("start") is True or not key
        ends = call.sequence_end or parameters.get("end") is True
        start, end = sent.get(names.start.lower(), "true" * starts), sent.get(names.end.lower(), "true" * ends)
        call.sequence_id = key or f"ts-seq-{uuid.uuid4()}"
        call.headers.update((name, value) for name, value in zip(names, (call.sequence_id, start, end)) if value)
        return starts or start.lower() == "true", ends or end.lower() == "true"

    def _setting(self, key: str) -> int:
        value = self._config.get(key, 0)
        if type(value) is int and value >= 0:
            return value
        say(f"{self._servable.title}: {key} has no effect, since {quote(value)} is not a whole number.")
        return 0


def _lost(key: str) -> Refusal:
    message = f"the worker that held the sequence {quote(key)} has ended, and its state with it; start it again"
    return Refusal(409, message, "ConflictStatusException")


def _parameters(call: Call, sent: Mapping[str, str]) -> dict[str, object]:
    """Triton's, from v2's JSON. It is searched, not parsed; the worker parses it, and refuses an id that differs."""
    if call.dialect != "oip":
        return {}
    text, found = b"".join(call.body), {}
    with contextlib.suppress(ValueError, zlib.error):  # which the worker reports
        if sent.get("content-encoding", "identity") != "identity":
            text = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(text, _MOST_INFLATED)
        for match in _PARAMETER.finditer(text, 0, min(int(sent.get(JSON_LENGTH_HEADER, len(text))), len(text))):
            found[match[1].decode()] = json.loads(match[2])
    return found
