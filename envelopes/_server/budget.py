"""The bound on the large bodies that the server holds at once, requests and replies: `--max-pending-bytes`.

Only bytes that have come are charged, so announcing a body takes nothing from anyone. Three rules make that fair:

- A small body is not charged, and so always has room. Its model's queue bounds how many there are.
- Each model has a share, and so do the replies. A body may join its share while the others there hold at most twice
  the room that would be left. So one backlog stops near two thirds of the limit, and a second near two
  thirds of the rest.
- An upload is read on only while all the rest of it would fit. So the one that was read last can always finish, and
  half-read uploads never wait for each other in a circle.

A reply exists whether or not there is room, so one that does not fit waits for its reader in a temporary file.
"""

from __future__ import annotations

import asyncio
import ctypes
import mmap
import platform
import tempfile
from collections import Counter

from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._tensors.messages import Body

SMALL_BYTES = 1 << 16
LEAST_BYTES_A_SECOND = 1 << 12  # of an upload for whose room others wait
READERS_PATIENCE = 3  # times a sender's, since TCP tells of a slow reader's progress only now and then

_REPLIES = "/replies"  # no model can have this name
_SHARE_TO_FREE = 2
_DISK_TO_MEMORY = 8
_MOST_WAITERS = 256  # in a share; each holds one read of its body, which is not charged yet
_LOOKS = 4  # at the line, in each `stall_seconds`
_MOST_LOOKS_UNBEGUN = 6 * _LOOKS
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Budget:
    def __init__(self, limit: int, stall_seconds: float) -> None:
        self.limit = limit
        self.stall_seconds = stall_seconds
        self.held = 0
        self.on_disk = 0
        self.moves = 0  # grows whenever a request's bytes come or go
        self.shares: Counter[str] = Counter()
        self.waiters: dict[Hold, tuple[int, int, asyncio.Future[None]]] = {}

    def refusal(self) -> Refusal:
        message = f"there is no room for this body under the limit of {self.limit:,} bytes (--max-pending-bytes)"
        return Refusal(503, f"{message}; try again", UNAVAILABLE, headers={"retry-after": "1"})

    def wake(self) -> None:
        for hold, (size, total, granted) in list(self.waiters.items()):
            if hold.take(size, total):
                del self.waiters[hold]
                granted.set_result(None)


class Hold:
    """One request's part of the budget: first its body, and then its reply. `model` is empty while it is unknown."""

    def __init__(self, budget: Budget, model: str = "") -> None:
        self.size = 0
        self._budget = budget
        self._share = model
        self._on_disk = 0

    def take(self, size: int, total: int) -> bool:
        """Charges the `size` bytes that have come, of at most `total`. False if no more may be read yet."""
        budget = self._budget
        others = budget.shares[self._share] - self.size
        free = budget.limit - budget.held - (total - self.size)
        if others > _SHARE_TO_FREE * free:
            return False
        self._resize(size)
        return True

    async def wait(self, size: int, total: int) -> None:
        """As `take`, but waits for its turn. It gives up once the line stands still, or at length if it has not begun.

        It counts looks rather than time, so that a pause of the whole server is nobody's stall.
        """
        budget = self._budget
        if self.take(size, total):
            return
        if not self.size and sum(one._share == self._share for one in budget.waiters) >= _MOST_WAITERS:
            raise budget.refusal()
        granted = asyncio.get_running_loop().create_future()
        budget.waiters[self] = size, total, granted
        try:
            looks = still = 0
            while not granted.done():
                if still >= _LOOKS or (looks >= _MOST_LOOKS_UNBEGUN and not self.size):
                    raise budget.refusal()
                moves = budget.moves
                await asyncio.wait([granted], timeout=budget.stall_seconds / _LOOKS)
                looks, still = looks + 1, (still + 1) * (budget.moves == moves)
        finally:
            budget.waiters.pop(self, None)

    def assign(self, model: str) -> None:
        """For a body that names its model itself. It has been read, so it cannot wait."""
        if model != self._share:
            size = self.size
            self._resize(0)
            self._share = model
            has_room = not size or self.take(size, size)
            self._budget.wake()
            if not has_room:
                raise self._budget.refusal()

    async def keep(self, reply: Body) -> memoryview:
        """Holds a reply in place of the request. The caller must send what this returns, and let go of `reply`."""
        budget, size = self._budget, len(reply)
        self.release()
        self._share = _REPLIES
        if size <= SMALL_BYTES or self.take(size, size):
            return memoryview(reply)
        if budget.on_disk + size > _DISK_TO_MEMORY * budget.limit:
            raise budget.refusal()
        self._on_disk = size
        budget.on_disk += size
        try:
            return await asyncio.to_thread(_spilled, reply)
        except OSError:
            raise budget.refusal() from None

    def release(self) -> None:
        budget = self._budget
        budget.waiters.pop(self, None)
        budget.on_disk -= self._on_disk
        self._on_disk = 0
        if self.size:
            self._resize(0)
            budget.wake()

    def _resize(self, size: int) -> None:
        budget, share, growth = self._budget, self._share, size - self.size
        self.size = size
        budget.held += growth
        budget.moves += share != _REPLIES
        budget.shares[share] += growth
        if not budget.shares[share]:
            del budget.shares[share]


def _spilled(body: Body) -> memoryview:
    with tempfile.TemporaryFile() as file:
        file.write(body)
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def keep_freed_memory() -> None:
    """By default, each large body is given fresh pages, and clearing those costs more than all the copying."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
