"""What `LocalModel` needs to run a handler in a process that is not its own."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType

from envelopes._tensors.messages import Reply
from envelopes._worker.call import Frontend, WorkerCall
from envelopes._worker.host import Host

_one_at_a_time = threading.RLock()


class ModelFolder:
    """A worker has its model's folder as the current folder and on the import path.

    Archives use the same few module names, such as `handler` and `model`, and so may the process that loads them. So
    each keeps its modules here between calls.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names = {file.relative_to(path).parts[0].removesuffix(".py") for file in path.rglob("*.py")}
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _one_at_a_time:
            home = os.getcwd()
            os.chdir(self._path)
            sys.path.insert(0, str(self._path))
            hidden = self._swap_in(self._modules)
            try:
                yield
            finally:
                self._modules = self._swap_in(hidden)
                sys.path.remove(str(self._path))
                os.chdir(home)

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken


class Relay(Frontend):
    """Turns the chunks that a handler pushes into ones that a caller pulls.

    The handler has a thread of its own, but runs only while the caller waits in `next_chunk` or `close`.
    """

    def __init__(self, host: Host, call: WorkerCall) -> None:
        self._turns: SimpleQueue[None] = SimpleQueue()
        self._chunks: SimpleQueue[Reply | None] = SimpleQueue()
        self._is_closed = self._is_done = False
        own_host = Host(host.entry_point, copy.copy(host.context), host.batcher)  # other calls may come in between
        threading.Thread(target=self._run, args=(own_host, call), daemon=True).start()

    def next_chunk(self) -> Reply | None:
        """None once the call has its reply."""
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

    def has_left(self, call: WorkerCall) -> bool:
        return self._is_closed

    def send_chunk(self, call: WorkerCall, chunk: Reply) -> None:
        self._chunks.put(chunk)
        self._turns.get()

    def _run(self, host: Host, call: WorkerCall) -> None:
        self._turns.get()
        try:
            host.run([call], self)
        finally:
            self._chunks.put(None)
