"""Turns the chunks that a host pushes into ones that a caller in the same process pulls."""

from __future__ import annotations

import asyncio
import copy
import threading
from queue import SimpleQueue

from envelopes._tensors.messages import Reply
from envelopes._worker.host import Host, HostedRequest
from envelopes._worker.outlet import Outlet


class Relay(Outlet):
    """The handler has a thread of its own, but runs only while the caller waits in `next_chunk` or `close`."""

    def __init__(self, host: Host, request: HostedRequest) -> None:
        self._turns: SimpleQueue[None] = SimpleQueue()
        self._chunks: SimpleQueue[Reply | None] = SimpleQueue()
        self._is_closed = self._is_done = False
        own_host = Host(host.entry_point, copy.copy(host.context), host.is_direct)  # other calls may come in between
        threading.Thread(target=self._run, args=(own_host, request), daemon=True).start()

    def next_chunk(self) -> Reply | None:
        """None once the request has its reply."""
        if self._is_done:
            return None
        self._turns.put(None)
        chunk = self._chunks.get()
        self._is_done = chunk is None
        return chunk

    def close(self) -> None:
        self._is_closed = True
        while self.next_chunk() is not None:
            pass

    def has_left(self, request: HostedRequest) -> bool:
        return self._is_closed

    def send_chunk(self, request: HostedRequest, chunk: Reply) -> None:
        self._chunks.put(chunk)
        self._turns.get()

    def _run(self, host: Host, request: HostedRequest) -> None:
        self._turns.get()
        try:
            if batch := host.run([request], self):
                asyncio.run(batch)
        finally:
            self._chunks.put(None)
