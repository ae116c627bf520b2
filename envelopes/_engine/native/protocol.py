"""What the engine and a worker say to each other, over their socket and through the memory that they share.

A frame is an 8-byte length, and then plain values in `marshal`'s form. Both ends run the same Python, and a request's
bytes are only ever a value in it. The engine sends a `Launch`, a `LoadOrder`, and then batches:

    (number, the size of its bodies, where its lane starts or 0, [entry, ...])

Each frame from the worker is a list of events, which are tuples that start with one of the kinds below.

The shared memory is a `Board`: a slot for each request in flight, and lanes for large bodies. Through the slots, each
side learns about the other with no message. The worker sees that a caller has gone. The engine sees how long a call
has run and, once a worker has died, which requests it was running. The memory is an anonymous file, so it takes nothing
from /dev/shm and goes with the last process that holds it.
"""

from __future__ import annotations

import contextlib
import marshal
import mmap
import os
import signal
import socket
import struct
import sys
import tempfile
from typing import Any, Callable, NamedTuple, NoReturn

from envelopes._protocols.call import Call, Parts

LENGTH = struct.Struct("=Q")

REPLY = 0  # slot, status, headers (None for plain JSON), body, when its first call began, seconds in calls, call size
CHUNK = 1  # slot, status, headers, body
BATCH_DONE = 2  # its number, and the end of the replies in its lane; the worker will not touch its slots again
METRIC = 3  # a line that TorchServe's Python package logged
LOADED = 4  # the schema's JSON, or None where there is no envelope to ask; whether it reads protobuf; its parts
LOAD_FAILED = 5  # the traceback
PAUSED = 6  # a batch's number; it runs in slices, between which the worker serves batches that are much smaller
WORN_OUT = 7  # calls that timed out have left it short of threads

LARGE_BODY = 32 << 10
PASSING_RATIO = 4  # a batch passes one that is more than this many times its size

POISONED_STATUS = 86  # the exit status of a worker whose device can no longer be used

# On the board: how far the worker has got with a request, and what the engine wants for it.
UNSEEN, TAKEN, IN_CALL, CALLED = range(4)
GO_ON, HOLD_STREAM, CALLER_LEFT, CANCEL = range(4)

# A pipeline calls its parts over a socket for that alone. A frame there is these sizes, a head in `marshal`'s form, and
# a body. A request's head is the worker's process id, the part's name and version, the ids of the calls on whose behalf
# it is made, and its headers, or None to ask what the part takes. A reply's is its status, headers and whether it is a
# chunk.
PART_SIZES = struct.Struct("=QQ")

# Between the engine and the fork server.
NOTICE = struct.Struct("=qqq")  # its kind, a worker's ticket, and a value
START, KILL = range(2)  # from the engine
READY, STARTED, ENDED, SIGNALLED = range(4)  # to the engine, with the count of GPUs, a process id, or an exit status

CAN_FORK_TORCH = sys.platform == "linux"  # macOS's own libraries do not survive a fork
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_JOINED_BELOW = 1 << 16
_SOCKET_BUFFER_BYTES = 4 << 20
_LANES = 4
_LANE_BYTES = 256 << 20  # of addresses; only the pages that are written take memory
_WARM_BYTES = 16 << 20  # of a lane are kept between batches


class Launch(NamedTuple):
    folder: str
    import_path: list[str]  # before Python's own entries
    python: str | None  # where the worker must be an interpreter of its own


class LoadOrder(NamedTuple):
    name: str
    handler: str
    envelope: str | None
    gpu_id: int | None
    batch_size: int
    slots: int
    response_timeout: int
    decodes: bool
    limits_image_pixels: bool
    metrics_config: str | None
    sends_metrics: bool
    verbose: bool
    parts_address: str


def entry_of(slot: int, call: Call, body: bytes | tuple[int, int] | None) -> tuple[Any, ...]:
    """A large body is given as its start and end in the shared memory. A request that continues has None."""
    heading = call.verb, call.dialect, call.route, call.url_path, call.content_type
    return slot, call.id, heading, call.headers, call.fields, body


def framed(message: Any) -> tuple[bytes, bytes]:
    payload = marshal.dumps(message)
    return LENGTH.pack(len(payload)), payload


def part_frame(head: tuple[Any, ...], body: bytes) -> list[bytes]:
    text = marshal.dumps(head)
    start = PART_SIZES.pack(len(text), len(body)) + text
    return [start + body] if len(body) < _JOINED_BELOW else [start, body]


def enlarge(end: Any) -> None:
    with contextlib.suppress(OSError):  # macOS refuses a size past its limit, where Linux trims it
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)


class Channel:
    """A worker's end of its socket, which reads no further than it is asked to."""

    def __init__(self, descriptor: int, on_close: Callable[[], NoReturn]) -> None:
        self._on_close = on_close
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)  # whatever default timeout a handler sets

    def receive(self) -> Any:
        return marshal.loads(self._read(LENGTH.unpack(self._read(LENGTH.size))[0]))

    def send(self, events: list[Any]) -> None:
        length, payload = framed(events)
        try:
            for part in [length + payload] if len(payload) < _JOINED_BELOW else [length, payload]:
                self.socket.sendall(part)
        except ConnectionError:
            self._on_close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self.socket.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                part = b""
            if not part:
                self._on_close()
            data += part
        return data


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
        times = memory[: 8 * (slots + 2)].cast("d")
        self.heartbeat = times[:1]  # when the worker last made progress
        self.threads = memory[8:12].cast("I")  # its share of the cores
        self.signals = memory[12:16].cast("I")  # how often it has been told to stop
        self.call_began = times[2:]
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
    """Holds the large bodies of one batch and, once the worker has copied them out, its large replies."""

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
    return -(-(10 * slots + 16) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
