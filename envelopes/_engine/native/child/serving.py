"""A worker's life: it loads its model, and then serves the calls that the engine sends."""

from __future__ import annotations

import asyncio
import logging
import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures.thread import _WorkItem
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from envelopes._engine.native.child.devices import Threads, is_poisoned
from envelopes._engine.native.child.parts import EngineLink
from envelopes._engine.native.protocol import (
    BATCH_DONE,
    CALLED,
    CALLER_LEFT,
    CANCEL,
    CHUNK,
    HOLD_STREAM,
    IN_CALL,
    LARGE_BODY,
    LOAD_FAILED,
    LOADED,
    METRIC,
    PASSING_RATIO,
    PAUSED,
    POISONED_STATUS,
    REPLY,
    TAKEN,
    WORN_OUT,
    Board,
    Channel,
    Lane,
    LoadOrder,
)
from envelopes._engine.row_fields import fields_of
from envelopes._pipelines.model import Model, parts_of
from envelopes._protocols.call import DESCRIBE, WORKFLOW_ROUTE
from envelopes._tensors.messages import JSON_HEADERS, Reply
from envelopes._worker.batcher import run_through
from envelopes._worker.call import Field, Frontend, WorkerCall
from envelopes._worker.envelope import handler_of
from envelopes._worker.faults import log_fault
from envelopes._worker.host import Host
from envelopes._worker.hosting import host_archive, schema_of

_METRICS_LOGGER = "ts.metrics.caching_metric"
_WATCH_SECONDS = 0.1
_HOLD_SECONDS = 0.002
_MOST_OVERRUNS = 3
_ALIGNMENT = 16


def serve(channel: Channel, board_file: int) -> None:
    order = LoadOrder(*channel.receive())
    engine = _Engine(channel, Board(board_file, order.slots))
    os.close(board_file)
    _set_up_logging(order, engine)
    Model._link = EngineLink(order.parts_address)
    try:
        host = host_archive(
            Path.cwd(),
            order.name,
            order.handler,
            gpu_id=order.gpu_id,
            batch_size=order.batch_size,
            envelope=order.envelope,
            limits_image_pixels=order.limits_image_pixels,
            metrics_config=order.metrics_config,
        )
        schema, parts = schema_of(host), parts_of(handler_of(host.entry_point))
    except Exception:
        engine.send((LOAD_FAILED, traceback.format_exc()))
        return
    engine.host, host.reports_time, _FrameCall.decodes = host, order.sends_metrics, order.decodes
    engine.send((LOADED, schema, host.batcher is not None and host.batcher.is_built_in, parts))
    if host.is_async:
        asyncio.run(engine.serve_many_at_once(order.response_timeout))
    while True:
        run_through(engine.serve(*(engine.backlog.pop(0) if engine.backlog else channel.receive())))


class _FrameCall(WorkerCall):
    slot: int
    lane: Lane | None
    handler_seconds: float = 0.0

    @cached_property
    def form(self) -> list[Field]:
        if self.content is None or (self.route == WORKFLOW_ROUTE and self.fields):
            return [(name, "", bytearray(value)) for name, value in self.fields]
        content = self.content
        return fields_of(self.content_type, self.fields, content if type(content) is bytearray else bytearray(content))


class _Engine(Frontend):
    """Tells the engine how its calls fare: by the board as runs begin and end, and by events for the rest.

    Replies are held until the next run begins or the batch ends, so that those of one run leave in one message.
    """

    host: Host

    def __init__(self, channel: Channel, board: Board) -> None:
        self.events: list[Any] = []
        self.backlog: list[Any] = []  # batches that were read in a pause, and were too large to pass
        self._channel = channel
        self._board = board
        self._threads = Threads(board)
        self._sending = threading.Lock()  # a handler may stream from a thread of its own
        self._batches: dict[int, tuple[list[_FrameCall], int]] = {}  # those in hand, with their sizes

    async def serve(self, number: int, size: int, lane_start: int, entries: list[Any]) -> None:
        calls: list[_FrameCall] = []
        board, self._batches[number] = self._board, (calls, size)
        board.heartbeat[0] = time.monotonic()
        self._threads.follow()
        memory, stages, wishes = board.memory, board.stages, board.wishes
        lane = Lane(memory, lane_start) if lane_start else None
        for slot, call_id, (verb, dialect, route, url_path, content_type), headers, fields, body in entries:
            if wishes[slot]:  # its caller left while the batch waited
                continue
            stages[slot] = TAKEN
            content = _copied(memory, *body) if type(body) is tuple else body
            call = _FrameCall(call_id, headers, content_type, None if verb == DESCRIBE else content)
            call.slot, call.verb, call.dialect, call.route, call.url_path = slot, verb, dialect, route, url_path
            call.fields, call.lane = fields, lane
            if route == WORKFLOW_ROUTE and not content_type:  # the caller's header is about another body
                call.lowered.pop("content-type", None)
            calls.append(call)
        entries.clear()
        try:
            if calls:
                await self.host.serve(calls, self)
        finally:
            self.send((BATCH_DONE, number, lane.end if lane else 0))
            del self._batches[number]

    async def serve_many_at_once(self, timeout: int) -> None:
        """The engine cannot see a hang in one run from the heartbeat here, so it times each, and asks for its end."""
        loop, board, tasks = asyncio.get_running_loop(), self._board, set()

        def start(*batch: Any) -> None:
            tasks.add(task := loop.create_task(self.serve(*batch)))
            task.add_done_callback(tasks.discard)

        def receive() -> None:
            while True:
                loop.call_soon_threadsafe(start, *self._channel.receive())

        threading.Thread(target=receive, daemon=True).start()
        pooled: dict[FrameType, float] = {}
        has_timed_out = False
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            board.heartbeat[0] = now = time.monotonic()
            self.send()
            for call in [call for calls, _ in self._batches.values() for call in calls]:
                if board.wishes[call.slot] == CANCEL and board.stages[call.slot] == IN_CALL:
                    has_timed_out = True
                    if call.task:
                        call.task.cancel()
            # A thread cannot be cancelled, and a pool may have only one. So the worker must go when three threads are
            # past the timeout, or one is past it three times over.
            pooled = {frame: pooled.get(frame, now) for frame in _pooled_work()}
            if has_timed_out and sum((now - began) // timeout for began in pooled.values()) >= _MOST_OVERRUNS:
                self.send((WORN_OUT,))

    def begin(self, calls: Sequence[_FrameCall]) -> None:
        if self.events:
            self.send()
        board, size = self._board, len(calls)
        board.heartbeat[0] = now = time.monotonic()
        began, stages = board.call_began, board.stages
        for call in calls:
            began[call.slot], stages[call.slot], call.batch_size = now, IN_CALL, size
            call.handler_began = call.handler_began or now

    def end(self, calls: Sequence[_FrameCall], error: BaseException | None) -> None:
        if error is not None and is_poisoned(error):
            log_fault(error, ", ".join(call.id for call in calls))
            os._exit(POISONED_STATUS)
        board = self._board
        board.heartbeat[0] = now = time.monotonic()
        began, stages = board.call_began, board.stages
        for call in calls:
            call.handler_seconds += now - began[call.slot]
            stages[call.slot] = CALLED

    def has_left(self, call: _FrameCall) -> bool:
        return self._board.wishes[call.slot] >= CALLER_LEFT

    def let_others_pass(self, calls: Sequence[_FrameCall]) -> None:
        """One batch at each pause, so that the long run gets on too."""
        if self.host.is_async:
            return
        number, (_, size) = next(reversed(self._batches.items()))
        self.send((PAUSED, number))
        while select.select([self._channel.socket], [], [], 0)[0]:
            self.backlog.append(self._channel.receive())
        if passer := next((batch for batch in self.backlog if batch[1] < size // PASSING_RATIO), None):
            self.backlog.remove(passer)
            self.end(calls, None)
            run_through(self.serve(*passer))
            self.begin(calls)

    def send_chunk(self, call: _FrameCall, chunk: Reply) -> None:
        self.send((CHUNK, call.slot, _status(chunk.status), _headers(chunk.headers), chunk.body))
        while self._is_held(call) and not self.host.is_async:  # there, a wait would hold up every other run
            time.sleep(_HOLD_SECONDS)

    async def wait_for_reader(self, call: _FrameCall) -> None:
        while self._board.wishes[call.slot] == HOLD_STREAM and self._is_held(call):
            await asyncio.sleep(_HOLD_SECONDS)

    def send_reply(self, call: _FrameCall, reply: Reply) -> None:
        if call.reply is not None:  # a handler has ended its stream with an error
            return
        body, headers, status = call.reply = reply
        sent_headers = None if headers is JSON_HEADERS else _headers(headers)
        timings = call.handler_began, call.handler_seconds, call.batch_size
        is_large = len(body) > LARGE_BODY
        sent = (is_large and call.lane and call.lane.write([body], len(body))) or body
        self.events.append((REPLY, call.slot, 200 if status == 200 else _status(status), sent_headers, sent, *timings))
        if is_large:  # it can be on its way while the next is written
            self.send()
        elif len(self.events) == 1 and self.host.is_async and asyncio._get_running_loop() is not None:
            asyncio.get_running_loop().call_soon(self.send)

    def send(self, *more: tuple[Any, ...]) -> None:
        """With the events that were held."""
        with self._sending:
            events = self.events[:]
            del self.events[: len(events)]
            if events or more:
                self._channel.send([*events, *more])

    def _is_held(self, call: _FrameCall) -> bool:
        """Starts the timeout anew, as each chunk does under TorchServe, and as waiting for a slow reader must."""
        board, now = self._board, time.monotonic()
        call.handler_seconds += now - board.call_began[call.slot]
        board.heartbeat[0] = board.call_began[call.slot] = now
        return bool(board.wishes[call.slot] == HOLD_STREAM)


def _copied(memory: memoryview, start: int, end: int) -> bytearray:
    """Its end is aligned, and so a raw tensor that it ends with, which can then be used where it lies."""
    padding = (start - end) % _ALIGNMENT
    body = bytearray(memory[start - padding : end])
    del body[:padding]  # which moves no bytes
    return body


def _pooled_work() -> list[FrameType]:
    """A frame for each function that a thread of any `ThreadPoolExecutor` is running."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return [frame for frame in frames if frame.f_code is _WorkItem.run.__code__]


def _status(status: Any) -> int:
    return int(status) if isinstance(status, int) and 200 <= status <= 599 else 500


def _headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    """Only plain strings can be sent, and a handler with no envelope may have set anything."""
    return {f"{name}".lower(): "".join([f"{value}", ""]) for name, value in headers.items()}


def _set_up_logging(order: LoadOrder, engine: _Engine) -> None:
    """As in TorchServe's worker, whose package reports a metric by logging it."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno != logging.INFO:
            return True
        if order.sends_metrics:
            engine.events.append((METRIC, record.getMessage()))
        return order.verbose

    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    metrics_logger = logging.getLogger(_METRICS_LOGGER)
    metrics_logger.addFilter(divert)
    metrics_logger.setLevel(logging.INFO if order.sends_metrics or order.verbose else logging.WARNING)
