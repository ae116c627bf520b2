"""One request inside the native engine, from the queue to its answer."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Callable, Protocol

from envelopes._engine.engine import Outcome, Stream
from envelopes._engine.errors import Refusal
from envelopes._engine.native.protocol import CALLER_LEFT, GO_ON, HOLD_STREAM, TAKEN, Board
from envelopes._protocols.call import Call
from envelopes._tensors.messages import Reply

# How much company a job may have. A suspect in a worker's death runs with none, so that its guilt can be told.
SHARED, OWN_BATCH, OWN_WORKER = range(3)

_MOST_BYTES_UNREAD = 4 << 20
_MOST_BYTES_EVER_UNREAD = 64 << 20
_CHUNK_OVERHEAD = 64


class Queue(Protocol):
    """What jobs and workers ask of their model's scheduler."""

    workers_pause: bool
    awaited: int

    def dispatch(self) -> None: ...

    def withdraw(self, job: Job) -> None: ...

    def requeue(self, jobs: Sequence[Job]) -> None: ...


class Job(asyncio.Future[Outcome]):
    """It is its own future, so that its caller's leaving reaches the queue with no task or callback between."""

    call: Call  # its scheduler sets these four, which is quicker than a constructor in Python
    queue: Queue
    isolation: int
    arrived: float

    is_over = False  # answered, failed or abandoned
    has_left = False  # abandoned
    followers: Sequence[Callable[[], None]] = ()  # calls made on its behalf, which must hear of that
    board: Board | None = None  # while a worker has it
    slot = -1
    stream: _JobStream | None = None
    expiry: asyncio.TimerHandle | None = None

    def cancel(self, msg: Any = None) -> bool:
        """Also when it is done: a task that is cancelled before it wakes would never close its stream."""
        if not self.is_over:
            self.abandon()
            self.queue.withdraw(self)
        return super().cancel(msg)

    @property
    def has_reached_handler(self) -> bool:
        return self.stream is not None or (self.board is not None and self.board.stages[self.slot] > TAKEN)

    def answer(self, reply: Reply) -> None:
        self._end()
        if self.stream is not None:
            self.stream.end(reply)
        elif not self.done():
            self.set_result(reply)

    def add_chunk(self, chunk: Reply) -> None:
        if self.stream is None:
            self.stream = _JobStream(chunk, self.wish, self.abandon)
            if not self.done():
                self.set_result(self.stream)
        if self.stream.unread > _MOST_BYTES_EVER_UNREAD:
            self.fail(Refusal(503, "the stream was read too slowly, and is given up"))
        else:
            self.stream.add(chunk.body)

    def fail(self, refusal: Refusal) -> None:
        self.abandon()
        if self.stream is not None:
            self.stream.end(refusal)
        elif not self.done():
            self.set_exception(refusal)

    def abandon(self) -> None:
        """A worker that has the job will skip it, or stop its stream."""
        self.wish(CALLER_LEFT)
        self.has_left = self.has_left or not self.is_over
        self._end()
        for follower in self.followers:
            follower()

    def wish(self, wish: int) -> None:
        if self.board is not None:
            self.board.wishes[self.slot] = wish

    def _end(self) -> None:
        self.is_over, self.board, self.call.body = True, None, ()
        if self.expiry is not None:
            self.expiry.cancel()


class _JobStream(Stream):
    """While its reader lags, the handler is asked to wait. An async row handler cannot, and so may lose its stream."""

    def __init__(self, first: Reply, wish: Callable[[int], None], abandon: Callable[[], None]) -> None:
        super().__init__(first.status, first.headers)
        self._wish, self._abandon = wish, abandon
        self._chunks: deque[bytes] = deque()
        self.unread = 0
        self._ending: Reply | Refusal | None = None
        self._news = asyncio.Event()

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.unread += len(chunk) + _CHUNK_OVERHEAD
        if self.unread > _MOST_BYTES_UNREAD:
            self._wish(HOLD_STREAM)
        self._news.set()

    def end(self, ending: Reply | Refusal) -> None:
        self._ending = ending
        self._news.set()

    async def read(self) -> bytes | None:
        while not self._chunks:
            if isinstance(self._ending, Refusal):
                raise self._ending
            if self._ending is not None:
                self.last = self._ending
                return None
            self._news.clear()
            await self._news.wait()
        chunk = self._chunks.popleft()
        self.unread -= len(chunk) + _CHUNK_OVERHEAD
        if self.unread <= _MOST_BYTES_UNREAD // 2:
            self._wish(GO_ON)
        return chunk

    def close(self) -> None:
        self._chunks.clear()
        self._abandon()
