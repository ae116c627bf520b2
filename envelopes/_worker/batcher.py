"""Answers a batch of calls: reads each, joins those that may share a run, and keeps a failure to its own caller.

This is written once, as coroutines. An async worker awaits them. In an ordinary worker they never suspend, so one
step runs them through, with no event loop.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import time
from collections.abc import Coroutine, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Callable, NamedTuple

from envelopes._protocols.call import DESCRIBE, EXPLAIN, PREDICT
from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._protocols.model import Model
from envelopes._schema.schema import assemble
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_writer import write_json, write_result
from envelopes._tensors.messages import JSON_HEADERS, Reply, error_reply
from envelopes._tensors.results import snapshot
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.call import STREAM_HEADER, CallerLeft, Frontend, Response, WorkerCall
from envelopes._worker.context import OverlappingContexts, Socket, index, own_copy
from envelopes._worker.faults import FAULTS, OutOfTime, fault_reply, logger
from envelopes._worker.handler_calls import HandleFunction, HandlerCalls, NotShareable, WrongCount
from envelopes._worker.reading import Reader
from envelopes._worker.sharing import differing

Work = Coroutine[Any, Any, Any]

CALLER_LEFT = error_reply(503, "the caller has gone")
_MAX_SCHEMA_BYTES = 1 << 16


class Batcher(NamedTuple):
    """A loaded model."""

    model: Model
    reader: Reader
    handler: HandlerCalls
    plain: HandlerCalls  # for calls in no dialect
    describe: HandleFunction
    max_rows: int  # of a joined run
    contexts: OverlappingContexts | None  # in an async worker
    is_built_in: bool  # no subclass of `Envelope` reads or writes messages in its own way

    def serve(self, calls: Sequence[WorkerCall], context: Any, frontend: Frontend) -> Work:
        """Sends a reply to every call whose caller is still there."""
        return Batch(self, context, frontend).serve(calls)


class _Answer(NamedTuple):
    result: Outputs[Tensor] | Reply
    response: Response

    @property
    def outputs(self) -> dict[str, Tensor]:
        """To compare with another answer. A refusal has only its status."""
        status = Tensor("status", str(self.response[0]))
        return {"status": status} if isinstance(self.result, Reply) else {"status": status, **self.result}


@dataclass
class _Check:
    call: WorkerCall
    joined: _Answer
    batch_size: int | None  # of the joined run
    alone: _Answer | BaseException | None = None


class Batch:
    def __init__(self, batcher: Batcher, context: Any, frontend: Frontend) -> None:
        self.frontend = frontend
        self._batcher = batcher
        self._context = context

    async def serve(self, calls: Sequence[WorkerCall]) -> None:
        batcher = self._batcher
        reader, ready = batcher.reader, []
        for call in calls:
            try:
                if call.verb != PREDICT and call.verb != EXPLAIN:
                    reply = await self._description(call) if call.verb == DESCRIBE else _schema_reply(batcher.model)
                    self.frontend.send_reply(call, call.outgoing(reply))
                    continue
                recalled = reader.recall(call)
                if recalled is True:
                    call.handler = batcher.handler
                    ready.append(call)
                    continue
                request = reader.request(call)
                if request is None:
                    call.handler = batcher.plain
                elif type(request.reply_options) is Reply:  # the dialect has answered
                    self.frontend.send_reply(call, call.outgoing(request.reply_options))
                    continue
                else:
                    call.handler, call.request = batcher.handler, request
                call.handler.prepare(call)
                if recalled:
                    reader.remember(recalled, call)
                ready.append(call)
            except FAULTS as error:
                fault = RequestError("the JSON is nested too deeply") if isinstance(error, RecursionError) else error
                call.carry_trace_headers()
                call.has_failed = True
                self.frontend.send_reply(call, call.outgoing(fault_reply(fault, call)))
        groups = _grouped(ready, batcher.max_rows)
        if batcher.max_rows < batcher.model.settings.max_call_rows:  # a packed model's, where order does not matter
            groups.sort(key=lambda group: group[0].row_count)
        await self._together([self._run(group) for group in groups])

    async def invoke(
        self, function: Callable[[Any], Any], calls: Sequence[WorkerCall], owners: Sequence[WorkerCall] = ()
    ) -> Any:
        frontend, contexts, fault = self.frontend, self._batcher.contexts, None
        context = self._context if contexts is None else own_copy(self._context)
        frontend.begin(calls)
        try:
            index(context, owners or calls, Socket(frontend, calls))
            if contexts is None:
                result = function(context)
                if type(result) in (list, dict) or not inspect.isawaitable(result):
                    return result
                return _own_loop().run_until_complete(result)
            for call in calls if self._batcher.handler.may_be_cancelled else ():
                call.task = asyncio.current_task()
            with contexts.running(context):
                result = function(context)
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            fault = error
            raise
        finally:
            frontend.end(calls, fault)
            del fault  # or this frame and the traceback would keep each other alive

    def may_retry(self, call: WorkerCall) -> bool:
        return self._batcher.model.settings.retry_alone and not call.is_in_stream

    async def _together(self, works: list[Work]) -> None:
        if self._batcher.contexts is not None and len(works) > 1:
            await asyncio.gather(*works)
        else:
            for work in works:
                await work

    async def _run(self, calls: Sequence[WorkerCall]) -> None:
        """Replies are written before the next run, which may reuse the handler's buffers."""
        frontend = self.frontend
        if not (calls := [call for call in calls if not frontend.has_left(call)]):
            return
        handler, is_shared = calls[0].handler, len(calls) > 1
        try:
            if is_shared and not handler.sharing.is_on:
                raise NotShareable
            parts = await handler.run(calls, self)
        except NotShareable:
            pass
        except FAULTS as error:
            is_ours = isinstance(error, (OutOfTime, CallerLeft))
            if not is_shared or is_ours or not self.may_retry(calls[0]):
                for call in calls:
                    self._fail(call, error, is_shared and not is_ours)
                return
            logger.warning(
                "A call for %d requests failed with %s; running each alone", len(calls), type(error).__name__
            )
        else:
            may_check = is_shared and handler.may_be_checked and self.may_retry(calls[0])
            if may_check and handler.sharing.is_due_a_check(len(calls)):
                await self._check(calls, parts)
                return
            for call, part in zip(calls, parts):
                try:
                    reply = handler.answer(call, part)
                except FAULTS as error:
                    self._fail(call, error)
                else:
                    frontend.send_reply(call, reply)
            return
        # Out here the traceback is gone, and with it the tensors that may have exhausted memory.
        for call in calls:
            call.set_response()
        await self._together([self._run([call]) for call in calls])

    async def _check(self, calls: Sequence[WorkerCall], parts: Sequence[Any]) -> None:
        """Answers the calls of a joined run once all have also run alone, since any of them may show the cut wrong."""
        rows, sharing = sum(call.row_count for call in calls), calls[0].handler.sharing
        checks: list[_Check] = []
        for call, part in zip(calls, parts):
            try:
                checks.append(_Check(call, _kept(call, part), call.batch_size))
            except FAULTS as error:
                self._fail(call, error)
        await self._together([self._check_one(check, rows) for check in checks])
        for check in checks:
            call, answer = check.call, check.alone
            if sharing.is_on and not call.is_in_stream:  # even past a fault alone, which may come of running it twice
                answer, call.batch_size = check.joined, check.batch_size
            try:
                if not isinstance(answer, _Answer):
                    raise answer or CallerLeft
                call.set_response(answer.response)
                self.frontend.send_reply(call, call.handler.reply(call, answer.result))
            except FAULTS as error:
                self._fail(call, error)

    async def _check_one(self, check: _Check, rows: int) -> None:
        call, started = check.call, time.monotonic()
        sharing, call.is_on_trial = call.handler.sharing, True
        try:
            alone = check.alone = await self._trial(call)
            names = differing(check.joined.outputs, alone.outputs, (rows, call.row_count))
            if names and sharing.is_on and not call.is_in_stream:  # what varies by itself shows nothing
                names -= differing(alone.outputs, (await self._trial(call)).outputs)
            if names:
                sharing.stop(f"a request's {quote(min(names))} was not the same in company as alone")
            sharing.count_check(time.monotonic() - started)
        except FAULTS as error:
            check.alone = error
            if isinstance(error, WrongCount):
                sharing.stop(f"for a request alone, {error}")

    async def _trial(self, call: WorkerCall) -> _Answer:
        call.set_response()
        (part,) = await call.handler.run([call], self)
        return _kept(call, part)

    async def _description(self, call: WorkerCall) -> Reply:
        """The handler's own, else the v2 metadata."""
        model = self._batcher.model
        try:
            (result,) = await self.invoke(partial(self._batcher.describe, [call.row]), [call])
            own: Any = json.loads(result if isinstance(result, (str, bytes, bytearray)) else write_result(result))
        except FAULTS:  # most handlers take the empty row for a request, and fail on it
            own = None
        if not (isinstance(own, dict) and own and call.status < 400):
            own = model.schema.v2_metadata(model.name, [model.version])
        call.set_response()
        return Reply(write_json(own))

    def _fail(self, call: WorkerCall, error: BaseException, is_shared: bool = False) -> None:
        # After a chunk, the headers tell TorchServe that a stream has to be ended.
        if is_shared and not call.is_in_stream:
            call.set_response()
        elif not call.is_in_stream:
            call.get_response_headers().pop(STREAM_HEADER, None)  # of a chunk that never left
        call.has_failed = True
        reply = CALLER_LEFT if isinstance(error, CallerLeft) else call.handler.failure(call, error, is_shared)
        self.frontend.send_reply(call, call.outgoing(reply))


def run_through(work: Work) -> None:
    """The work of an ordinary worker."""
    try:
        work.send(None)
    except StopIteration:
        return
    raise AssertionError("a synchronous batch was suspended")


def _grouped(calls: list[WorkerCall], max_rows: int) -> list[list[WorkerCall]]:
    """The runs to make, in the order of their first calls."""
    if len(calls) == 1:
        return [calls]
    groups: list[list[WorkerCall]] = []
    open_groups: dict[Hashable, list[Any]] = {}  # each key's last group, and the count of its rows
    for call in calls:
        found = open_groups.get(call.key)
        if found is not None and found[1] + call.row_count <= max_rows:
            found[0].append(call)
            found[1] += call.row_count
        else:
            groups.append([call])
            if call.key is not None and (found is None or call.row_count < max_rows):
                open_groups[call.key] = [groups[-1], call.row_count]
    return groups


def _kept(call: WorkerCall, part: Any) -> _Answer:
    result = call.handler.result(call, part)
    return _Answer(result if isinstance(result, Reply) else Outputs(snapshot(result), result.parameters), call.response)


def _schema_reply(model: Model) -> Reply:
    """The header tells this from whatever a handler without an envelope would answer. A large example is left out."""
    body = model.schema.to_json()
    if len(body) > min(_MAX_SCHEMA_BYTES, model.settings.max_response_bytes or _MAX_SCHEMA_BYTES):
        body = assemble(model.takes, model.gives, {}).to_json()
    return Reply(body, {**JSON_HEADERS, DIALECT_HEADER: SCHEMA_QUERY})


@cache
def _own_loop() -> asyncio.AbstractEventLoop:
    """For an async handler in an ordinary worker. Its clients and locks stay bound to the first loop that they see."""
    return asyncio.new_event_loop()
