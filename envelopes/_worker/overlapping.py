"""Gives each of an async worker's overlapping batches its own `self.context` on the one handler."""

from __future__ import annotations

import inspect
import types
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any

_task_context: ContextVar[Any] = ContextVar("envelopes_context", default=None)
_running: dict[int, list[Any]] = {}  # by the id of a handler, the contexts of its batches in progress


class ContextAttribute:
    """`TensorHandler.context`. Tasks that a call starts inherit its context, and so does `asyncio.to_thread`.

    Other threads cannot be traced to a call. While calls overlap, they get the context of loading, which knows no
    request, rather than one that may be another caller's.
    """

    def __get__(self, handler: Any, owner: Any = None) -> Any:
        if handler is None:
            return None
        running = _running.get(id(handler))
        if running:
            inherited = _task_context.get()
            if any(context is inherited for context in running):
                return inherited
            if len(only := running[:2]) == 1:
                return only[0]
        return vars(handler).get("context")

    def __set__(self, handler: Any, context: Any) -> None:
        if not _running.get(id(handler)):
            vars(handler)["context"] = context


async def with_own_context(batch: Coroutine[Any, Any, Any], handler: Any, context: Any) -> Any:
    if not isinstance(inspect.getattr_static(type(handler), "context", None), ContextAttribute):
        return await _restoring_context(batch, handler)
    running, token = _running.setdefault(id(handler), []), _task_context.set(context)
    running.append(context)
    try:
        return await batch
    finally:
        del running[[id(one) for one in running].index(id(context))]  # contexts compare by value
        _task_context.reset(token)


@types.coroutine
def _restoring_context(batch: Coroutine[Any, Any, Any], handler: Any) -> Generator[Any, Any, Any]:
    """For a handler that stores the context itself, as BaseHandler does: after each wait, it finds what it stored."""
    attributes = getattr(handler, "__dict__", {})
    resume, value = batch.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration as end:
            return end.value
        stored = attributes.get("context")
        try:
            resume, value = batch.send, (yield awaited)
        except BaseException as error:
            resume, value = batch.throw, error
        if stored is not None:
            attributes["context"] = stored
