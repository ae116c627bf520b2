"""The requests that TorchServe holds for one model.

When TorchServe removes a worker, it fails the requests that the worker was running. When it removes a model, it never
answers those in the queue. So whoever changes a model must know of its requests, to wait for them or to take them back.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from envelopes._engine.engine import Outcome
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import ModelKey, TorchServeApi
from envelopes._engine.torchserve.relaying import MarkedStream, relay
from envelopes._protocols.call import Call

_POLL_SECONDS = 0.02
_FIRST_PAUSE_SECONDS = 5


class Traffic:
    def __init__(self, api: TorchServeApi, servable: Servable, key: ModelKey) -> None:
        self._api, self._servable, self._key = api, servable, key
        self._unanswered: dict[asyncio.Future[Outcome], float] = {}  # with when each came
        self._streams: set[MarkedStream] = set()
        self._recalled: set[asyncio.Future[Outcome]] = set()
        self._held = 0  # of the unanswered, those that TorchServe has not been sent
        self._is_open = asyncio.Event()
        self._is_open.set()

    @property
    def count(self) -> int:
        return len(self._unanswered) + len(self._streams)

    @property
    def longest_wait(self) -> float:
        now = time.monotonic()
        return now - next(iter(self._unanswered.values()), now)

    async def relay(self, call: Call) -> Outcome:
        exchange = asyncio.ensure_future(self._exchange(call))
        self._unanswered[exchange] = time.monotonic()
        try:
            return await exchange
        except asyncio.CancelledError:
            if exchange in self._recalled:
                raise self._servable.unavailable() from None
            if exchange.done() and not exchange.cancelled() and not exchange.exception():
                if isinstance(stream := exchange.result(), MarkedStream):  # it began just as its caller left
                    stream.close()
            raise
        finally:
            del self._unanswered[exchange]
            self._recalled.discard(exchange)
            del exchange  # its exception would otherwise keep this frame, and the frame the body

    def recall(self) -> None:
        """Refuses the requests that still wait for an answer."""
        self._recalled |= {exchange for exchange in self._unanswered if exchange.cancel()}

    async def drain(self) -> None:
        """Returns when no request is left, or the model cannot answer those that are."""
        while self.count and not self._servable.load_error:
            await asyncio.sleep(_POLL_SECONDS)
        self.recall()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Inside, TorchServe holds no request, and new ones wait here. A long stream does not hold them up for good."""
        seconds = _FIRST_PAUSE_SECONDS
        try:
            self._is_open.clear()
            deadline = time.monotonic() + seconds
            while self.count > self._held and not self._servable.load_error:
                if time.monotonic() > deadline:
                    self._is_open.set()
                    self._is_open.clear()
                    seconds *= 2
                    deadline = time.monotonic() + seconds
                await asyncio.sleep(_POLL_SECONDS)
            yield
        finally:
            self._is_open.set()

    async def _exchange(self, call: Call) -> Outcome:
        if not self._is_open.is_set():
            self._held += 1
            try:
                await self._is_open.wait()
            finally:
                self._held -= 1
        outcome = await relay(self._api, self._servable, self._key, call)
        if isinstance(outcome, MarkedStream):
            self._streams.add(outcome)
            outcome.on_close = self._streams.discard
        return outcome
