"""TorchServe's context, as a handler sees it during one run."""

from __future__ import annotations

import asyncio
import copy
import inspect
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any

from ts.context import Context

from envelopes._worker.call import CallerLeft, Frontend, WorkerCall

_current: ContextVar[tuple[Any, Any]] = ContextVar("envelopes_run", default=(None, None))  # a handler and its context
_indexed: ContextVar[Any] = ContextVar("envelopes_context", default=None)
_last_indexed: list[Any] = [None]


class Socket:
    """`context.cl_socket`, to which `send_intermediate_predict_response` writes."""

    __slots__ = ("calls", "frontend")

    def __init__(self, frontend: Frontend, calls: Sequence[WorkerCall]) -> None:
        self.frontend = frontend
        self.calls = calls

    def sendall(self, frame: bytes) -> None:
        for call in self.calls:
            call.is_in_stream = True
        self.frontend.send_frame(frame, self.calls)


class _MetricIds(dict[int, str]):
    """TorchServe joins `values()` into each metric's log line, where a call of many rows belongs once."""

    def values(self) -> Any:
        return dict.fromkeys(super().values()).keys()


def index(context: Any, owners: Sequence[WorkerCall], socket: Socket | None) -> None:
    """Puts `owners[i]` behind index i."""
    ids = context.request_ids = dict(enumerate([owner.id for owner in owners]))
    context.request_processor, context.cl_socket = list(owners), socket
    if context.metrics is not None:
        context.metrics.request_ids = _MetricIds(ids)
    _indexed.set(context)
    _last_indexed[0] = None if asyncio._get_running_loop() else context


def current_context() -> Any:
    """That of the run which this code belongs to, if any. In an ordinary worker, any thread belongs to the only one."""
    context = _indexed.get() or _last_indexed[0]
    socket = getattr(context, "cl_socket", None)
    return context if type(socket) is Socket and any(call.reply is None for call in socket.calls) else None


def pause(context: Any) -> None:
    """For a packed model, between the slices of a long run. Other calls may run meanwhile, on the same handler.

    Raises `CallerLeft` once nobody waits for this run.
    """
    socket = getattr(context, "cl_socket", None)
    if type(socket) is Socket:
        owners = context.request_processor
        socket.frontend.let_others_pass(socket.calls)
        index(context, owners, socket)
        if all(map(socket.frontend.has_left, socket.calls)):
            raise CallerLeft


def own_copy(context: Any) -> Any:
    """For a run that overlaps with others."""
    context = copy.copy(context)
    context.metrics = copy.copy(context.metrics)
    return context


class OverlappingContexts:
    """`self.context` of an async handler, which gives each of its overlapping runs that run's own.

    The tasks that a run starts inherit its context, and so does the work that it gives to a pool of threads, even once
    the run has ended. Any other thread can be traced to a run only if it was born during it, with no other run in
    progress. Otherwise it may be one that an earlier run left behind, and gets the context of loading, which knows no
    request.
    """

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._runs = 0
        self._lone_run: tuple[Any, list[threading.Thread]] | None = None  # its context, and the threads older than it
        attributes = getattr(handler, "__dict__", None)
        if attributes is not None and inspect.getattr_static(type(handler), "context", None) in (None, _ATTRIBUTE):
            attributes[_ContextAttribute.OWNER] = self
            type(handler).context = _ATTRIBUTE
        _trace_thread_pools()

    @contextmanager
    def running(self, context: Any) -> Iterator[None]:
        self._lone_run = None if self._runs else (context, threading.enumerate())
        self._runs += 1
        token = _current.set((self._handler, context))
        try:
            yield
        finally:
            self._runs, self._lone_run = self._runs - 1, None
            _current.reset(token)

    def current(self) -> Any:
        handler, context = _current.get()
        if handler is self._handler:
            return context
        context, older_threads = self._lone_run or (None, [])
        return None if threading.current_thread() in older_threads else context


class _ContextAttribute:
    """A handler may also keep something else under this name, which is then left alone."""

    OWNER = "_envelopes_contexts"

    def __get__(self, handler: Any, owner: Any = None) -> Any:
        if handler is None:
            return None
        stored = vars(handler).get("context")
        current = self._current(handler) if stored is None or isinstance(stored, Context) else None
        return stored if current is None else current

    def __set__(self, handler: Any, value: Any) -> None:
        if not isinstance(value, Context) or self._current(handler) is None:
            vars(handler)["context"] = value

    def _current(self, handler: Any) -> Any:
        contexts = vars(handler).get(self.OWNER)
        return contexts and contexts.current()


_ATTRIBUTE = _ContextAttribute()


@cache
def _trace_thread_pools() -> None:
    """Python hands context variables to a thread only in `asyncio.to_thread`. This changes nothing outside a run."""
    untraced = ThreadPoolExecutor.submit

    def submit(pool: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _current.get()[1] is not None:
            function = partial(copy_context().run, function)
        return untraced(pool, function, *arguments, **keywords)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
