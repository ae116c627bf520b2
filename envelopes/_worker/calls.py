"""What the batcher and each kind of handler ask of one another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Callable, Protocol

from envelopes._tensors.errors import ResultError
from envelopes._tensors.messages import Reply, Request
from envelopes._worker.exchange import Exchange
from envelopes._worker.faults import logger

HandleFunction = Callable[[Any, Any], Any]  # takes the rows and the context


class WrongCount(ResultError):
    """The results cannot be matched with the rows or requests of the call."""


class NotShareable(Exception):
    """A shared call was not made, or its generator not started, so its requests run alone even without retries."""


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


class Sharing:
    """Whether requests may share a call to one handler.

    A shared call's result is cut among its callers by position. A result that is not one for each row can still have
    the right length by chance, and one caller would then get another's data. No single call can reveal that. But a
    handler that gives such results will sooner or later give one of the wrong length, and is not trusted again.
    """

    def __init__(self, is_on: bool, model_name: str) -> None:
        self.is_on = is_on
        self._model_name = model_name

    def check_count(self, results: int, rows: int) -> None:
        """For row handlers. Many answer a bad batch with one error, and shortfalls alone never add up by chance."""
        if results > rows:
            self.stop(f"a call of {rows} row{'s' * (rows != 1)} gave {results} results")

    def stop(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            logger.warning(
                "Requests to %r will no longer share a call in this worker, because %s. "
                "Set envelope.share_calls to false, so that they never do",
                self._model_name,
                reason,
            )


class Caller(Protocol):
    async def invoke(self, function: Callable[[Any], Any], owners: Sequence[Exchange]) -> Any:
        """Calls a function of the context, which is indexed by `owners`, and awaits its result if need be."""

    def may_retry(self) -> bool: ...

    def has_left(self, exchange: Exchange) -> bool: ...

    async def wait_for_reader(self, exchange: Exchange) -> None: ...


class Calls(Protocol):
    sharing: Sharing

    async def run(self, jobs: Sequence[Job], caller: Caller) -> Sequence[Any]:
        """Calls the handler, and gives each job's part of the result. A shared call leaves payloads untouched."""

    def finish(self, job: Job, part: Any) -> None:
        """Answers a job from its part of the result."""

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply: ...
