"""The bound on all the bodies that the gateway holds at once: `--max-pending-bytes`."""

from __future__ import annotations

import asyncio

from envelopes._engine.errors import UNAVAILABLE, Refusal

SMALL_BYTES = 1 << 16

_WAIT_SECONDS = 10
_MOST_WAITERS = 256  # each holds the first bytes of its body, which are not counted


class Budget:
    """A sixteenth of the limit is kept for small bodies, so that a few large uploads cannot lock everyone out."""

    def __init__(self, limit: int, largest_body: int) -> None:
        self.held = 0
        self.largest_bodies = limit // largest_body  # how many of them fit
        self._limit = limit
        self._limit_for_large = max(limit - limit // 16, largest_body)
        self._waiters: dict[asyncio.Future[None], int] = {}

    def try_take(self, size: int) -> bool:
        if size and self.held + size > (self._limit if size <= SMALL_BYTES else self._limit_for_large):
            return False
        self.held += size
        return True

    def take_now(self, size: int) -> None:
        if not self.try_take(size):
            raise self._refusal()

    async def take(self, size: int) -> None:
        """Waits a while for room, and then refuses."""
        if self.try_take(size):
            return
        if len(self._waiters) >= _MOST_WAITERS:
            raise self._refusal()
        granted = asyncio.get_running_loop().create_future()
        self._waiters[granted] = size
        try:
            await asyncio.wait([granted], timeout=_WAIT_SECONDS)
        except asyncio.CancelledError:
            if granted.done():
                self.give_back(size)
            raise
        finally:
            self._waiters.pop(granted, None)
        if not granted.done():
            raise self._refusal()

    def charge(self, size: int) -> None:
        """For a reply, which exists whether or not there is room. New bodies then wait for it to leave."""
        self.held += size

    def give_back(self, size: int) -> None:
        self.held -= size
        if self._waiters:
            for granted, wanted in list(self._waiters.items()):
                if self.try_take(wanted):
                    del self._waiters[granted]
                    granted.set_result(None)

    def _refusal(self) -> Refusal:
        message = f"the server holds its limit of {self._limit:,} bytes of bodies (--max-pending-bytes); try again"
        return Refusal(503, message, UNAVAILABLE, headers={"retry-after": "1"})
