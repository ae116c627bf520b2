"""Groups a batch's jobs into calls, and keeps each failure to the request that caused it."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Hashable, Sequence
from typing import Any, Callable

from envelopes._tensors.messages import error_reply
from envelopes._worker.call_context import CallContext
from envelopes._worker.calls import Job, NotShareable
from envelopes._worker.deadline import Deadline, OutOfTime
from envelopes._worker.exchange import Exchange
from envelopes._worker.faults import FAULTS, logger
from envelopes._worker.outlet import CallerLeft, direct_outlet

# Runs an async handler's result to its end, in a worker that has no event loop.
RunToEnd = Callable[[Awaitable[Any]], Any]

_CALLER_LEFT = error_reply(503, "the caller has gone")


def grouped(jobs: Sequence[Job], max_rows: int) -> list[list[Job]]:
    """The calls to make, in the order of their first jobs."""
    if len(jobs) == 1:
        return [[*jobs]]
    calls: list[list[Job]] = []
    open_calls: dict[Hashable, list[Any]] = {}  # each key's last call, and the count of its rows
    for job in jobs:
        found = open_calls.get(job.key)
        if found is not None and found[1] + job.size <= max_rows:
            found[0].append(job)
            found[1] += job.size
        else:
            calls.append([job])
            if job.key is not None:
                open_calls[job.key] = [calls[-1], job.size]
    return calls


class Batcher:
    """Makes the calls of one TorchServe batch. `timeout` is TorchServe's for all of them, if that is known."""

    def __init__(self, context: Any, retry_alone: bool, run_to_end: RunToEnd | None, timeout: float | None) -> None:
        self._outlet = direct_outlet(context)
        # An outlet times each call by itself.
        self._deadline = Deadline(timeout) if timeout and self._outlet is None else None
        self._context = CallContext(context, self._deadline)
        self._retry_alone = retry_alone
        self._run_to_end = run_to_end
        self.failed: list[Exchange] = []

    @property
    def has_ever_streamed(self) -> bool:
        return self._context.has_ever_streamed

    async def call(self, jobs: Sequence[Job]) -> None:
        """Answers every job. Replies are written before the next call, which may reuse the handler's buffers."""
        outlet = self._outlet
        if outlet is not None and not (jobs := [job for job in jobs if not outlet.has_left(job.exchange.processor)]):
            return
        calls, is_shared = jobs[0].calls, len(jobs) > 1
        self._context.has_streamed = False
        try:
            if is_shared and not calls.sharing.is_on:
                raise NotShareable
            parts = await calls.run(jobs, self)
        except NotShareable:
            pass
        except FAULTS as error:
            is_refusal = isinstance(error, OutOfTime)
            if not is_shared or is_refusal or not self.may_retry():
                for job in jobs:
                    self._fail(job, error, is_shared and not is_refusal)
                return
            logger.warning("A call for %d requests failed with %s; running each alone", len(jobs), type(error).__name__)
        else:
            for job, part in zip(jobs, parts):
                try:
                    calls.finish(job, part)
                except FAULTS as error:
                    self._fail(job, error, is_shared=False)
                else:
                    if outlet is not None:
                        job.exchange.processor.answer(job.exchange.body, outlet)
            return
        # Out here the traceback is gone, and with it the tensors that may have exhausted memory.
        for job in jobs:
            job.exchange.forget_response()
            await self.call([job])

    async def invoke(self, function: Callable[[Any], Any], owners: Sequence[Exchange]) -> Any:
        outlet, fault = self._outlet, None
        if outlet is not None:
            requests = [owner.processor for owner in owners]
            outlet.begin_call(requests)
        elif self._deadline is not None:
            self._deadline.begin_call()
        try:
            result = function(self._context.indexed_by(owners))
            if type(result) in (list, dict) or not inspect.isawaitable(result):
                return result
            return await result if self._run_to_end is None else self._run_to_end(result)
        except BaseException as error:
            fault = error
            raise
        finally:
            self._context.restore()
            if outlet is not None:
                outlet.end_call(requests, fault)
            del fault  # or this frame and the traceback would keep each other alive

    def may_retry(self) -> bool:
        return self._retry_alone and not self._context.has_streamed

    def has_left(self, exchange: Exchange) -> bool:
        return self._outlet is not None and self._outlet.has_left(exchange.processor)

    async def wait_for_reader(self, exchange: Exchange) -> None:
        if self._outlet is not None:
            await self._outlet.wait_for_reader(exchange.processor)

    def release(self, exchange: Exchange) -> None:
        """Lets an answer leave ahead of its batch, where the host can take it."""
        if self._outlet is not None:
            exchange.processor.answer(exchange.body, self._outlet)

    def _fail(self, job: Job, error: BaseException, is_shared: bool) -> None:
        # After a chunk, the headers tell TorchServe that a stream has to be ended.
        if is_shared and not self._context.has_streamed:
            job.exchange.forget_response()
        elif not self._context.has_streamed:
            job.exchange.forget_stream()
        has_left = isinstance(error, CallerLeft)
        job.exchange.answer(_CALLER_LEFT if has_left else job.calls.failure(job, error, is_shared))
        self.failed.append(job.exchange)
        self.release(job.exchange)
