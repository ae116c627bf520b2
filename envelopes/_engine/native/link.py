"""The engine's ends of a worker's socket and of its output."""

from __future__ import annotations

import asyncio
import codecs
import marshal
from typing import Any, Callable

from envelopes._engine.console import say
from envelopes._engine.environment import IMPORT_CHATTER
from envelopes._engine.native.protocol import LENGTH, framed

_LONGEST_LINE = 1 << 16


class Link(asyncio.Protocol):
    def __init__(self, on_events: Callable[[list[Any]], None]) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_events = on_events
        self._transport: Any = None
        self._parts: list[bytes] = []
        self._size = 0
        self._wanted = LENGTH.size

    def send(self, message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(framed(message))

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)
        self._size += len(data)
        if self._size < self._wanted:
            return
        rest = memoryview(b"".join(self._parts))
        frames = []
        while len(rest) >= (wanted := LENGTH.size) and len(rest) >= (wanted := wanted + LENGTH.unpack_from(rest)[0]):
            frames.append(marshal.loads(rest[LENGTH.size : wanted]))
            rest = rest[wanted:]
        self._parts, self._size, self._wanted = [bytes(rest)] if rest else [], len(rest), wanted
        for events in frames:
            self._on_events(events)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


class Output(asyncio.Protocol):
    """Prints what a worker prints, under its model's name. It is only ever text: nothing is concluded from it."""

    def __init__(self, label: str, verbose: bool) -> None:
        self._label = label
        self._verbose = verbose
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + self._decoder.decode(data)).replace("\r", "\n").split("\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = ""
        shown = [f"[{self._label}] {line}" for line in lines if self._verbose or not IMPORT_CHATTER.match(line)]
        if shown:
            say("\n".join(shown))

    def connection_lost(self, error: Exception | None) -> None:
        if self._unfinished:
            self.data_received(b"\n")
