"""A worker's end of its socket."""

from __future__ import annotations

import marshal
import os
import socket
from typing import Any

from envelopes._engine.native.protocol import LENGTH, framed

_JOINED_BELOW = 1 << 16


class Channel:
    """Reads no further than it is asked to. A worker has nothing to live for once the engine has gone."""

    def __init__(self, descriptor: int) -> None:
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
            os._exit(0)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self.socket.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                part = b""
            if not part:
                os._exit(0)
            data += part
        return data
