"""What the batcher asks of each kind of handler."""

from __future__ import annotations

from collections.abc import Awaitable, Hashable, Sequence
from typing import Any, Callable, Protocol

from envelopes._core.errors import ResultError
from envelopes._core.messages import Reply, Request
from envelopes._worker.exchange import Exchange

HandleFunction = Callable[[Any, Any], Any]  # takes the rows and the context
# Calls a function of the context, with the context indexed by the given owners, and awaits its result if need be.
Invoke = Callable[[Callable[[Any], Any], Sequence[Exchange]], Awaitable[Any]]


class WrongCount(ResultError):
    """The results cannot be matched with the rows or requests of the call."""


class Job:
    """A request on its way to the handler. Jobs of equal `key` may share a call; those without a key never do."""

    __slots__ = ("calls", "exchange", "key", "payload", "request", "size")

    def __init__(
        self, calls: Calls, exchange: Exchange, request: Request, payload: Any, size: int, key: Hashable | None
    ) -> None:
        self.calls = calls
        self.exchange = exchange
        self.request = request
        self.payload = payload
        self.size = size
        self.key = key


class Calls(Protocol):
    async def run(self, jobs: Sequence[Job], invoke: Invoke, may_retry: Callable[[], bool]) -> Sequence[Any]:
        """Calls the handler, and gives each job's part of the result. A shared call leaves payloads untouched."""

    def finish(self, job: Job, part: Any) -> None:
        """Answers a job from its part of the result."""

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply: ...
