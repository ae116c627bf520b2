"""Memory that the engine shares with one worker: a slot for each request in flight, and lanes for large bodies.

Through the slots, each side learns about the other with no message. The worker sees that a caller has gone. The engine
sees how long a call has run and, once a worker has died, which requests it was running. The memory is an anonymous
file, so it takes nothing from /dev/shm and goes with the last process that holds it.
"""

from __future__ import annotations

import mmap
import os
import tempfile

from envelopes._protocols.call import Parts

# How far the worker has got with a request.
UNSEEN, TAKEN, IN_CALL, CALLED = range(4)
# What the engine wants for it.
GO_ON, HOLD_STREAM, CALLER_LEFT, CANCEL = range(4)

_LANES = 4
_LANE_BYTES = 256 << 20  # of addresses; only the pages that are written take memory
_WARM_BYTES = 16 << 20  # of a lane are kept between batches


def new_board_file(slots: int) -> int:
    """Where there are no memory files, as on macOS, there are no lanes either, and bodies go through the socket."""
    if hasattr(os, "memfd_create"):
        descriptor, lanes = os.memfd_create("envelopes-board"), _LANES
    else:
        with tempfile.TemporaryFile() as file:
            descriptor, lanes = os.dup(file.fileno()), 0
    os.ftruncate(descriptor, _slots_bytes(slots) + lanes * _LANE_BYTES)
    return descriptor


class Board:
    """Times are `time.monotonic()`, which all processes share."""

    def __init__(self, descriptor: int, slots: int) -> None:
        self._map = mmap.mmap(descriptor, 0)
        self.memory = memory = memoryview(self._map)
        times = memory[: 8 * (slots + 1)].cast("d")
        self.heartbeat = times[slots:]  # one value: when the worker last made progress
        self.call_began = times[:slots]
        self.stages = memory[times.nbytes : times.nbytes + slots]
        self.wishes = memory[times.nbytes + slots : times.nbytes + 2 * slots]
        self._free_lanes = list(range(_slots_bytes(slots), len(memory), _LANE_BYTES))

    def take_lane(self) -> Lane | None:
        return Lane(self.memory, self._free_lanes.pop()) if self._free_lanes else None

    def free_lane(self, lane: Lane) -> None:
        if lane.end - lane.start > _WARM_BYTES:
            self._map.madvise(mmap.MADV_REMOVE, lane.start + _WARM_BYTES, _LANE_BYTES - _WARM_BYTES)
        self._free_lanes.append(lane.start)


class Lane:
    """Holds the large bodies of one batch."""

    def __init__(self, memory: memoryview, start: int) -> None:
        self._memory = memory
        self.start = self.end = start

    def write(self, parts: Parts, size: int) -> tuple[int, int] | None:
        """Where the body now lies, or None if there is no room."""
        first = position = self.end
        if first + size > self.start + _LANE_BYTES:
            return None
        for part in parts:
            self._memory[position : position + len(part)] = part
            position += len(part)
        self.end = position
        return first, position


def _slots_bytes(slots: int) -> int:
    return -(-(10 * slots + 8) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
