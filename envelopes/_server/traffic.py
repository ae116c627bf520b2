"""Canaries and shadows: how the requests that name no version are shared between a model's versions."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import hashlib
import json
import marshal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envelopes._engine.engine import Engine, Outcome, Stream
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._protocols.v2_grpc import MEDIA_TYPE as PROTOBUF
from envelopes._tensors.messages import Body, Reply

_MOST_COPIES = 256
_MOST_BYTES = 64 << 20
_PIECE_BYTES = 64  # what a piece costs beyond its content
_WRITE_BYTES = 1 << 18


@dataclass
class Tally:
    """Each request is in one of `compared`, `skipped` and `dropped`."""

    compared: int = 0
    differing: int = 0  # of those compared
    errors: int = 0  # of those differing: the shadow failed, where the caller was answered
    largest_difference: float = 0
    skipped: int = 0  # the caller left or got an error, so there was no answer to compare with
    dropped: int = 0  # there was no room, since the shadow was too far behind


class Split:
    def __init__(self, engine: Engine, name: str, weights: Mapping[str, float], shadow: Servable | None) -> None:
        self.weights, self.shadow = dict(sorted(weights.items(), key=lambda one: (-one[1], one[0]))), shadow
        self.tally = Tally()
        self._engine, self._name = engine, name
        self._copies: dict[asyncio.Future[None], _Pair] = {}
        self._held = 0
        self._comparer = _Comparer()

    def pick(self, key: str) -> Servable | None:
        """The same version for the same key, and for "" the one with the largest share.

        A version that is away or has no worker leaves its share to the others.
        """
        lookup = self._engine.catalogue.lookup
        listed = [
            (servable, weight)
            for version, weight in self.weights.items()
            if weight and (servable := lookup(self._name, version)) and servable.version == version
        ]
        ready = [one for one in listed if one[0].is_ready] or [one for one in listed if one[0].takes_requests] or listed
        digest = hashlib.blake2s(key.encode(errors="replace"), digest_size=4).digest()  # keys may count up
        point = int.from_bytes(digest, "big") / 2**32 * sum(weight for _, weight in ready)
        for servable, weight in ready:
            point -= weight
            if point < 0:
                return servable
        return ready[-1][0] if ready else None

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        """As `Engine.infer`, with a copy for the shadow. The caller waits for nothing that happens to that."""
        shadow, body = self.shadow, list(call.body)
        work = self._engine.infer(servable, call)
        if shadow is None or shadow is servable:
            return work
        most_copies = min(_MOST_COPIES, shadow.settings.queue_size // 2 or 1)  # others may call that version by name
        if call.content_type == PROTOBUF and shadow.has_loaded and not shadow.reads_protobuf:
            self.tally.skipped += 1
            return work
        if len(self._copies) >= most_copies or self._held + call.size > _MOST_BYTES:
            self.tally.dropped += 1
            return work
        twin = copy.copy(call)
        twin.id, twin.headers, twin.body, twin.names_version = f"{call.id}-shadow", dict(call.headers), body, True
        twin.deadline, twin.origin = Call.deadline, None
        pair = _Pair(self, call.size)
        pair.task = asyncio.ensure_future(self._follow(pair, shadow, twin))
        pair.task.add_done_callback(self._forget)
        self._copies[pair.task] = pair
        self._held += call.size
        return _Tapped(work, pair.answers[0])

    def charge(self, pair: _Pair, size: int) -> bool:
        """Whether there is room to hold more of its answers. If not, the copy is given up."""
        if pair.task in self._copies and not pair.is_dropped:
            if self._held + size <= _MOST_BYTES:
                self._held, pair.size = self._held + size, pair.size + size
                return True
            pair.is_dropped = pair.task.cancel()
        return False

    def restart_count(self) -> None:
        for task in self._copies:
            task.cancel()
        self.tally = Tally()

    async def close(self) -> None:
        self.shadow = None
        self.restart_count()
        await asyncio.gather(*self._copies, return_exceptions=True)
        await self._comparer.close()

    async def _follow(self, pair: _Pair, shadow: Servable, twin: Call) -> None:
        answer, other = pair.answers
        try:
            if not shadow.takes_requests:
                raise shadow.unavailable()
            other.take(outcome := await self._engine.infer(shadow, twin))
            if isinstance(outcome, Stream):
                with contextlib.closing(outcome):
                    while (piece := await outcome.read()) is not None:
                        other.add(piece)
                    other.take(outcome.last)
            del outcome
        except Refusal as refusal:
            pair.is_dropped |= "retry-after" in refusal.headers  # its queue is full
            other.status = refusal.status
        twin.body = ()
        await answer.ended.wait()
        tally = pair.tally
        if pair.is_dropped:
            return
        if answer.status >= 500 or not answer.status or other.status == answer.status >= 400:
            tally.skipped += 1
            return
        differs, gap = answer.status != other.status, 0.0
        if not differs and answer.pieces != other.pieces:
            found = await self._comparer.compare(twin.dialect, answer, other)
            if found is None:
                pair.is_dropped = True
                return
            differs, gap = found
        tally.compared += 1
        tally.differing += differs
        tally.errors += other.status >= 400 > answer.status
        tally.largest_difference = max(tally.largest_difference, gap)

    def _forget(self, task: asyncio.Future[None]) -> None:
        pair = self._copies.pop(task)
        self._held -= pair.size
        pair.tally.dropped += pair.is_dropped
        for answer in pair.answers:
            answer.pieces = []


class _Pair:
    """The caller's answer and the shadow's."""

    task: asyncio.Future[None]

    def __init__(self, split: Split, size: int) -> None:
        self.split, self.tally, self.size = split, split.tally, size
        self.is_dropped = False
        self.answers = _Answer(self), _Answer(self)


class _Answer:
    def __init__(self, pair: _Pair) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: list[Body] = []
        self.ended = asyncio.Event()
        self._pair = pair

    def take(self, outcome: Outcome) -> None:
        """A stream's start or end, or a whole reply."""
        self.headers = self.headers or {name.lower(): value for name, value in outcome.headers.items()}
        self.status = max(self.status, outcome.status)
        if isinstance(outcome, Reply):
            self.add(outcome.body)
            self.ended.set()

    def add(self, piece: Body) -> None:
        if piece and self._pair.split.charge(self._pair, len(piece) + _PIECE_BYTES):
            self.pieces.append(piece)

    def break_off(self) -> None:
        if not self.ended.is_set():
            self.status = 0
            self.ended.set()


class _Tapped(asyncio.Future[Outcome]):
    """The engine's future, with its answer noted on the way to the caller."""

    def __init__(self, work: asyncio.Future[Outcome], answer: _Answer) -> None:
        super().__init__()
        self._work, self._answer = work, answer
        work.add_done_callback(self._pass_on)

    def cancel(self, msg: Any = None) -> bool:
        self._work.cancel()
        self._answer.break_off()
        return super().cancel(msg)

    def _pass_on(self, work: asyncio.Future[Outcome]) -> None:
        if work.cancelled():
            self.cancel()
        elif (error := work.exception()) is not None:
            self._answer.break_off()
            if not self.done():
                self.set_exception(error)
        elif not self.done():
            self._answer.take(outcome := work.result())
            self.set_result(outcome if isinstance(outcome, Reply) else _TappedStream(outcome, self._answer))
        elif isinstance(outcome := work.result(), Stream):
            outcome.close()


class _TappedStream(Stream):
    def __init__(self, stream: Stream, answer: _Answer) -> None:
        super().__init__(stream.status, stream.headers)
        self._stream, self._answer = stream, answer

    async def read(self) -> bytes | None:
        piece = await self._stream.read()
        if piece is None:
            self.last = self._stream.last
            self._answer.take(self.last)
        else:
            self._answer.add(piece)
        return piece

    def close(self) -> None:
        self._answer.break_off()
        self._stream.close()


class _Comparer:
    """A process of its own, since reading a large answer in a thread would still hold the interpreter's lock."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._one_at_a_time = asyncio.Lock()

    async def compare(self, dialect: str, *answers: _Answer) -> tuple[bool, float] | None:
        """Whether they differ, and the largest gap between numbers. None if the process has died."""
        async with self._one_at_a_time:
            try:
                if self._process is None:
                    command = sys.executable, "-m", "envelopes._server.comparer"
                    self._process = await asyncio.create_subprocess_exec(
                        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/", start_new_session=True
                    )
                pipe, verdicts = self._process.stdin, self._process.stdout
                assert pipe is not None
                assert verdicts is not None
                pipe.write(marshal.dumps((dialect, [(one.headers, [*map(len, one.pieces)]) for one in answers])))
                for piece in (piece for answer in answers for piece in answer.pieces):
                    for start in range(0, len(piece), _WRITE_BYTES):
                        pipe.write(piece[start : start + _WRITE_BYTES])
                        await pipe.drain()
                differs, gap = json.loads(await verdicts.readline())
                return differs, gap
            except (OSError, ValueError, RuntimeError):
                await self.close()
                return None
            except asyncio.CancelledError:  # its verdict would be taken for that on the next pair
                await self.close()
                raise

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
