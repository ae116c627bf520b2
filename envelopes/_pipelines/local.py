"""What `LocalModel` needs to run a handler, and a pipeline's parts, in a process that is not their own."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import sys
import threading
from collections.abc import AsyncGenerator, Generator, Iterator
from contextvars import ContextVar, copy_context
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any, Callable

from envelopes._pipelines.link import Link, Order, Part, PartError
from envelopes._pipelines.model import Model
from envelopes._schema.schema import Schema, signatures
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import Array
from envelopes._tensors.messages import Message, Reply
from envelopes._tensors.tensor import Outputs
from envelopes._worker.call import Frontend, WorkerCall
from envelopes._worker.host import Host
from envelopes._worker.hosting import schema_of

_one_at_a_time = threading.RLock()
_passed: ContextVar[tuple[Part, ...]] = ContextVar("envelopes_parts", default=())  # those that a call has come through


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
        with contextlib.nullcontext() if _passed.get() else _one_at_a_time:  # a part's caller has it, and waits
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
        threading.Thread(target=copy_context().run, args=(self._run, own_host, call), daemon=True).start()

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


class LocalLink(Link):
    """`find` gives the `LocalModel` of a name and version. `absence` says why there may be none."""

    def __init__(self, find: Callable[[str, str], Any], absence: str) -> None:
        self._find, self._absence = find, absence
        self._turn = threading.RLock()  # a handler may call from several threads

    def infer(self, order: Order) -> Outputs[Array]:
        with contextlib.closing(self._replies(order, False)) as replies:
            return order.answer(*next(replies))

    async def infer_async(self, order: Order) -> Outputs[Array]:
        return self.infer(order)

    def stream(self, order: Order) -> Generator[Any, None, None]:
        with contextlib.closing(self._replies(order, True)) as replies:
            for position, (reply, is_chunk) in enumerate(replies):
                yield from order.pieces(reply, is_chunk, position > 0)

    async def stream_async(self, order: Order) -> AsyncGenerator[Any, None]:
        with contextlib.closing(self.stream(order)) as pieces:
            for piece in pieces:
                yield piece

    def _replies(self, order: Order, is_streamed: bool) -> Generator[tuple[Reply, bool], None, None]:
        if order.part in _passed.get():
            raise PartError(order.part, 500, "the request has been through it already, and models must form no cycle")
        inside = copy_context()
        inside.run(_passed.set, (*_passed.get(), order.part))

        def in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
            with contextlib.nullcontext() if _passed.get() else self._turn:
                return inside.run(function, *arguments)

        def takes(order: Order) -> Signature:
            schema = in_turn(model._run, lambda: schema_of(model._host))
            return signatures(Schema.from_json(schema))[0] if schema else Signature()

        if (model := in_turn(self._find, *order.part)) is None:
            raise PartError(order.part, 503, self._absence)
        replies = model._exchange(Message(*order.request(takes, is_streamed)))
        try:
            while (reply := in_turn(next, replies, None)) is not None:
                yield reply
        finally:
            in_turn(replies.close)


@contextlib.contextmanager
def linked(link: Link | None) -> Iterator[None]:
    before = Model._link
    Model._link = link or before
    try:
        yield
    finally:
        Model._link = before
