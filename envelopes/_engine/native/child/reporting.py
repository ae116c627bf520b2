"""Tells the engine how a worker's requests fare: by the board as calls begin and end, and by events for the rest."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from envelopes._engine.native.board import CALLED, CALLER_LEFT, HOLD_STREAM, IN_CALL, Board
from envelopes._engine.native.child.channel import Channel
from envelopes._engine.native.child.devices import is_poisoned
from envelopes._engine.native.protocol import BATCH_DONE, CHUNK, POISONED_STATUS, REPLY
from envelopes._tensors.messages import JSON_HEADERS, Reply
from envelopes._worker.faults import log_fault
from envelopes._worker.host import HostedRequest
from envelopes._worker.outlet import Outlet

_PLAIN_JSON = dict(JSON_HEADERS)
_HOLD_SECONDS = 0.002


class TimedRequest(HostedRequest):
    first_call_began = 0.0
    seconds_in_calls = 0.0
    call_size = 0


class EngineOutlet(Outlet):
    """Replies are held only until the next call begins or the batch ends, so that one call's leave in one message."""

    def __init__(self, channel: Channel, board: Board) -> None:
        self.is_async = False
        self._channel = channel
        self._board = board
        self._events: list[Any] = []
        self._sending = threading.Lock()  # a handler may stream from a thread of its own

    def begin_call(self, requests: Sequence[Any]) -> None:
        if self._events:
            self.flush()
        board = self._board
        board.heartbeat[0] = now = time.monotonic()
        distinct = set(requests)
        size, began, stages = len(distinct), board.call_began, board.stages
        for request in distinct:
            began[request.slot], stages[request.slot], request.call_size = now, IN_CALL, size
            if not request.first_call_began:
                request.first_call_began = now

    def end_call(self, requests: Sequence[Any], error: BaseException | None) -> None:
        if error is not None and is_poisoned(error):
            log_fault(error, ", ".join(dict.fromkeys(request.id for request in requests)))
            os._exit(POISONED_STATUS)
        board = self._board
        board.heartbeat[0] = now = time.monotonic()
        began, stages = board.call_began, board.stages
        for request in set(requests):
            request.seconds_in_calls += now - began[request.slot]
            stages[request.slot] = CALLED

    def has_left(self, request: HostedRequest) -> bool:
        return self._board.wishes[request.slot] >= CALLER_LEFT

    def send_chunk(self, request: Any, chunk: Reply) -> None:
        self.add((CHUNK, request.slot, _status(chunk.status), _headers(chunk.headers), chunk.body))
        self.flush()
        while self._is_held(request) and not self.is_async:  # there, a wait would hold up every other call
            time.sleep(_HOLD_SECONDS)

    async def wait_for_reader(self, request: Any) -> None:
        while self._board.wishes[request.slot] == HOLD_STREAM and self._is_held(request):
            await asyncio.sleep(_HOLD_SECONDS)

    def send_reply(self, request: Any, reply: Reply) -> None:
        body, headers, status = reply
        self._events.append(
            (
                REPLY,
                request.slot,
                200 if status == 200 else _status(status),
                None if headers == _PLAIN_JSON else _headers(headers),
                body,
                request.first_call_began,
                request.seconds_in_calls,
                request.call_size,
            )
        )

    def end_batch(self, number: int) -> None:
        self.add((BATCH_DONE, number))
        self.flush()

    def add(self, event: tuple[Any, ...]) -> None:
        self._events.append(event)

    def flush(self) -> None:
        with self._sending:
            events = self._events[:]
            del self._events[: len(events)]
            if events:
                self._channel.send(events)

    def _is_held(self, request: Any) -> bool:
        """Starts the timeout anew, as each chunk does under TorchServe, and as waiting for a slow reader must."""
        board, now = self._board, time.monotonic()
        request.seconds_in_calls += now - board.call_began[request.slot]
        board.heartbeat[0] = board.call_began[request.slot] = now
        return bool(board.wishes[request.slot] == HOLD_STREAM)


def _status(status: Any) -> int:
    return int(status) if isinstance(status, int) and 200 <= status <= 599 else 500


def _headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    """Only plain strings can be sent, and a handler with no envelope may have set anything."""
    return {f"{name}".lower(): "".join([f"{value}", ""]) for name, value in headers.items()}
