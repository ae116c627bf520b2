"""A worker's life: it loads its model, and then runs the batches that the engine sends."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from envelopes._engine.native.board import CANCEL, IN_CALL, TAKEN, Board
from envelopes._engine.native.child.channel import Channel
from envelopes._engine.native.child.reporting import EngineOutlet, TimedRequest
from envelopes._engine.native.protocol import LOAD_FAILED, LOADED, METRIC, LoadOrder
from envelopes._engine.row_fields import fields_of
from envelopes._tensors.errors import RequestError
from envelopes._tensors.messages import error_reply
from envelopes._worker.host import Host
from envelopes._worker.hosting import host_archive, schema_query
from envelopes._worker.outlet import Outlet

_METRICS_LOGGER = "ts.metrics.caching_metric"
_WATCH_SECONDS = 0.1


def serve(channel: Channel, board_file: int) -> None:
    order = LoadOrder(*channel.receive())
    board = Board(board_file, order.slots)
    os.close(board_file)
    outlet = EngineOutlet(channel, board)
    _set_up_logging(order, outlet)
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
        schema = _schema(host)
    except Exception:
        outlet.add((LOAD_FAILED, traceback.format_exc()))
        outlet.flush()
        return
    host.reports_time, outlet.is_async = order.sends_metrics, host.is_async
    outlet.add((LOADED, schema))
    outlet.flush()
    batches = _Batches(host, board, outlet, order.decodes)
    signal.signal(signal.SIGTERM, batches.stop_when_idle)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if host.is_async:
        asyncio.run(batches.run_many_at_once(channel))
    while True:
        batches.run(*channel.receive())


class _Batches:
    def __init__(self, host: Host, board: Board, outlet: EngineOutlet, decodes: bool) -> None:
        self._host = host
        self._board = board
        self._outlet = outlet
        self._decodes = decodes
        self._in_hand = 0
        self._is_stopping = False
        self._running: dict[asyncio.Future[None], list[TimedRequest]] = {}

    def stop_when_idle(self, *signal_details: object) -> None:
        """A service manager such as systemd signals every process at once, and requests in flight must still end."""
        self._is_stopping = True
        if not self._in_hand:
            os._exit(0)

    def run(self, number: int, entries: list[Any]) -> None:
        if requests := self._requests(entries):
            self._host.run(requests, self._outlet)
        self._end(number)

    async def run_many_at_once(self, channel: Channel) -> None:
        """The engine cannot see a hang in one call from the heartbeat here, so it times each, and asks for its end."""
        loop = asyncio.get_running_loop()

        def receive() -> None:
            while True:
                loop.call_soon_threadsafe(self._begin, *channel.receive())

        threading.Thread(target=receive, daemon=True).start()
        board = self._board
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            board.heartbeat[0] = time.monotonic()
            self._outlet.flush()
            for task, requests in self._running.items():
                if any(board.wishes[one.slot] == CANCEL and board.stages[one.slot] == IN_CALL for one in requests):
                    task.cancel()

    def _begin(self, number: int, entries: list[Any]) -> None:
        requests = self._requests(entries)
        batch = self._host.run(requests, self._outlet) if requests else None
        if batch is None:
            self._end(number)
            return

        def end(task: asyncio.Future[None]) -> None:
            del self._running[task]
            self._end(number)

        task = asyncio.ensure_future(batch)
        self._running[task] = requests
        task.add_done_callback(end)

    def _end(self, number: int) -> None:
        self._outlet.end_batch(number)
        self._in_hand -= 1
        if self._is_stopping:
            self.stop_when_idle()

    def _requests(self, entries: list[Any]) -> list[TimedRequest]:
        self._in_hand += 1
        board, requests = self._board, []
        board.heartbeat[0] = time.monotonic()
        memory, stages, wishes = board.memory, board.stages, board.wishes
        for slot, request_id, (verb, dialect, route, url_path, content_type), headers, further, body in entries:
            if dialect:
                headers["envelopes-dialect"] = dialect
            if route == "torchserve":
                headers["url_path"] = url_path
            if verb == "describe":
                headers["describe"], body = "True", None
            elif route in ("protocol", "torchserve"):
                headers["explain"] = str(verb == "explain")
            if wishes[slot]:  # its caller left while the batch waited
                continue
            stages[slot] = TAKEN
            try:
                content = memory[body[0] : body[1]] if type(body) is tuple else body
                fields = [] if content is None else fields_of(content_type, further, bytearray(content))
                if route == "workflow" and further:
                    fields = fields[: len(further)]
            except RequestError as error:
                request = TimedRequest(request_id, headers, [])
                request.slot = slot
                request.settle(error_reply(error.status, str(error)), self._outlet)
            else:
                request = TimedRequest(request_id, headers, fields, self._decodes)
                request.slot = slot
                requests.append(request)
        entries.clear()
        return requests


class _Strict(Outlet):
    def on_escape(self, error: Exception) -> None:
        raise error


def _schema(host: Host) -> bytes | None:
    """Asking also makes the envelope read its settings, so that a wrong one fails the load and not each request."""
    query = schema_query(host)
    if query is not None and (batch := host.run([query], _Strict())):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(batch)
        loop.close()
    return query.reply.body if query and query.reply and query.reply.status == 200 else None


def _set_up_logging(order: LoadOrder, outlet: EngineOutlet) -> None:
    """As in TorchServe's worker, whose package reports a metric by logging it."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno != logging.INFO:
            return True
        if order.sends_metrics:
            outlet.add((METRIC, record.getMessage()))
        return order.verbose

    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    metrics_logger = logging.getLogger(_METRICS_LOGGER)
    metrics_logger.addFilter(divert)
    metrics_logger.setLevel(logging.INFO if order.sends_metrics or order.verbose else logging.WARNING)
