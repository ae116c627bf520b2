"""Reads gRPC requests within the budget for bodies."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from envelopes._server.budget import Budget
from envelopes._tensors.errors import RequestError

_PATIENCE_SECONDS = 1


class Intake:
    """gRPC does not tell a message's size until it has read all of it. But it reads only when it is asked to.

    So only a few calls have their turn at once, as many as the budget would hold of the largest message, and a turn
    lasts until the budget has room for what was read. Callers who send nothing must not keep everyone else waiting:
    whenever a second passes in which no message arrives, those who are being read lose their claim to a turn.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._usual_turns = self._turns = budget.largest_bodies
        self._reading: set[object] = set()
        self._waiting_for_room = 0
        self._queue: deque[tuple[object, asyncio.Future[None]]] = deque()
        self._has_progress = False
        self._timer: asyncio.TimerHandle | None = None

    async def read(self, context: Any) -> bytes:
        """The call's one message. Whoever asked gives its size back to the budget."""
        try:
            if self._queue or len(self._reading) + self._waiting_for_room >= self._turns:
                await self._wait_for_turn(context)
            else:
                self._reading.add(context)
            data = await context.read()
        except BaseException:
            self._end_turn(context)
            raise
        self._has_progress, self._turns = True, self._usual_turns
        self._reading.discard(context)
        self._waiting_for_room += 1
        try:
            if not isinstance(data, bytes):
                raise RequestError("the call ended with no request")
            await self._budget.take(len(data))
            return data
        finally:
            del data  # a traceback would keep it
            self._waiting_for_room -= 1
            self._end_turn(context)

    async def _wait_for_turn(self, context: Any) -> None:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._queue.append((context, turn))
        self._timer = self._timer or loop.call_later(_PATIENCE_SECONDS, self._check_progress)
        await turn

    def _end_turn(self, context: Any) -> None:
        self._reading.discard(context)
        while self._queue and len(self._reading) + self._waiting_for_room < self._turns:
            waiter, turn = self._queue.popleft()
            if not turn.done():
                self._reading.add(waiter)
                turn.set_result(None)

    def _check_progress(self) -> None:
        if not self._has_progress and self._reading:
            self._reading.clear()
            self._turns *= 2  # so that a crowd of silent callers is passed in a few seconds
            self._end_turn(None)
        self._has_progress = False
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_PATIENCE_SECONDS, self._check_progress) if self._queue else None
