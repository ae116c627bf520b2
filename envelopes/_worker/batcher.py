"""Groups a batch's jobs into calls, and keeps each failure to the request that caused it."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Hashable, Sequence
from typing import Any, Callable

from envelopes._core.messages import error_reply
from envelopes._worker.calls import Job
from envelopes._worker.exchange import CallContext, Exchange
from envelopes._worker.faults import FAULTS, logger
from envelopes._worker.outlet import CallerLeft, direct_outlet

# Runs an async handler's result to its end, in a worker that has no event loop.
RunToEnd = Callable[[Awaitable[Any]], Any]

_CALLER_LEFT = error_reply(503, "the caller has gone")


def grouped(jobs: Sequence[Job], max_rows: int) -> list[list[Job]]:
    """The calls to make, in the order of their first jobs."""
    calls: list[list[Job]] = []
    open_calls: dict[Hashable, tuple[list[Job], int]] = {}
    for job in jobs:
        call, rows = open_calls.get(job.key, ([], 0))
        if not call or rows + job.size > max_rows:
            call, rows = [], 0
            calls.append(call)
        call.append(job)
        if job.key is not None:
            open_calls[job.key] = call, rows + job.size
    return calls


class Batcher:
    """Makes the calls of one TorchServe batch."""

    def __init__(self, context: Any, retry_alone: bool, run_to_end: RunToEnd | None) -> None:
        self._outlet = direct_outlet(context)
        self._context = CallContext(context)
        self._retry_alone = retry_alone
        self._run_to_end = run_to_end
        self.failed: list[Exchange] = []
        self.has_ever_streamed = False

    async def call(self, jobs: Sequence[Job]) -> None:
        """Answers every job. Replies are written before the next call, which may reuse the handler's buffers."""
        outlet = self._outlet
        if outlet is not None and not (jobs := [job for job in jobs if not outlet.has_left(job.exchange.processor)]):
            return
        calls = jobs[0].calls
        try:
            parts = await calls.run(jobs, self.invoke, self._may_retry)
        except FAULTS as error:
            if len(jobs) == 1 or not self._may_retry():
                for job in jobs:
                    self._fail(job, error, is_shared=len(jobs) > 1)
                return
            logger.warning("A call for %d requests failed with %s; running each alone", len(jobs), type(error).__name__)
        else:
            for job, part in zip(jobs, parts):
                try:
                    calls.finish(job, part)
                except FAULTS as error:
                    self._fail(job, error, is_shared=False)
                else:
                    self.release(job.exchange)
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
            self.has_ever_streamed |= self._context.has_streamed
            if outlet is not None:
                outlet.end_call(requests, fault)
            del fault  # or this frame and the traceback would keep each other alive

    def release(self, exchange: Exchange) -> None:
        """Lets an answer leave ahead of its batch, where the host can take it."""
        if self._outlet is not None:
            exchange.processor.answer(exchange.body, self._outlet)

    def _may_retry(self) -> bool:
        return self._retry_alone and not self._context.has_streamed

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
