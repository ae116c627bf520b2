"""What the engine and a worker say to each other over their socket.

A frame is an 8-byte length, and then plain values in `marshal`'s form. Both ends run the same Python, and a request's
bytes are only ever a value in it. The engine sends a `Launch`, a `LoadOrder`, and then batches:

    (number, [entry, ...])

Each frame from the worker is a list of events, which are tuples that start with one of the kinds below.
"""

from __future__ import annotations

import marshal
import struct
from typing import Any, NamedTuple

from envelopes._protocols.call import Call

LENGTH = struct.Struct("=Q")

REPLY = 0  # slot, status, headers (None for plain JSON), body, when its first call began, seconds in calls, call size
CHUNK = 1  # slot, status, headers, body
BATCH_DONE = 2  # its number; the worker will not touch its slots again
METRIC = 3  # a line that TorchServe's Python package logged
LOADED = 4  # the schema's JSON, or None where there is no envelope to ask
LOAD_FAILED = 5  # the traceback

POISONED_STATUS = 86  # the exit status of a worker whose device can no longer be used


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
    decodes: bool
    limits_image_pixels: bool
    metrics_config: str | None
    sends_metrics: bool
    verbose: bool


def entry_of(slot: int, call: Call, body: bytes | tuple[int, int]) -> tuple[Any, ...]:
    """A large body is given as its start and end in the shared memory."""
    heading = call.verb, call.dialect, call.route, call.url_path, call.content_type
    return slot, call.id, heading, call.headers, call.fields, body


def framed(message: Any) -> tuple[bytes, bytes]:
    payload = marshal.dumps(message)
    return LENGTH.pack(len(payload)), payload
