"""How the pieces of a streaming tensor handler are framed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Callable, Protocol

from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._tensors.messages import Message, Reply
from envelopes._tensors.tensor import Outputs, Tensor

EVENT_STREAM = "text/event-stream"
# For the gateway's gRPC streams: the length of the JSON in four bytes, then a v2 response with its binary data.
V2_PIECES = "application/vnd.envelopes.v2-pieces"
STREAM_TYPES = (EVENT_STREAM, V2_PIECES)

HEADERS: Mapping[str, Mapping[str, str]] = {
    EVENT_STREAM: {
        "content-type": f"{EVENT_STREAM}; charset=utf-8",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",
    },
    V2_PIECES: {"content-type": V2_PIECES},
}


class StreamWriter(Protocol):
    """Writes one caller's stream."""

    media_type: str

    def piece(self, outputs: Outputs[Tensor]) -> bytes:
        """Empty if the piece tells this caller nothing."""

    def end(self, notes: Mapping[str, Tensor]) -> bytes: ...


class V2StreamWriter:
    """Each piece is a whole v2 response."""

    def __init__(self, media_type: str, render: Callable[[Outputs[Tensor]], Reply]) -> None:
        self.media_type = media_type
        self._render = render

    def piece(self, outputs: Outputs[Tensor]) -> bytes:
        body, headers, _ = self._render(outputs)
        if self.media_type == EVENT_STREAM:
            return event(body)
        return int(headers.get(JSON_LENGTH_HEADER, len(body))).to_bytes(4, "big") + body

    def end(self, notes: Mapping[str, Tensor]) -> bytes:
        return b""


def read_pieces(body: bytes) -> list[Message]:
    """The v2 responses in a whole stream of `V2_PIECES`."""
    pieces, start = [], 0
    while start < len(body):
        length = int.from_bytes(body[start : start + 4], "big")
        end = start + 4 + length
        outputs = json.loads(body[start + 4 : end])["outputs"]
        end += sum(output.get("parameters", {}).get("binary_data_size", 0) for output in outputs)
        pieces.append(Message(bytearray(body[start + 4 : end]), {JSON_LENGTH_HEADER: str(length)}))
        start = end
    return pieces


def event(data: bytes) -> bytes:
    """`data` is one line, as compact JSON is."""
    return b"data: %b\n\n" % data


def as_error_event(error: Reply) -> Reply:
    """A stream's status has gone out with its first piece, so the event repeats it."""
    data = json.dumps({**error.json(), "status": error.status}).encode()
    return Reply(b"event: error\n" + event(data), HEADERS[EVENT_STREAM], error.status)
