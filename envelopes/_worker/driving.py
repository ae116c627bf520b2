"""Runs the service, which is one coroutine, in an async worker and in an ordinary one."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable
from functools import cache
from typing import Any

from envelopes._worker.calls import HandleFunction
from envelopes._worker.overlapping import with_own_context
from envelopes._worker.service import Service


def entry_point(service: Service, handle_fn: HandleFunction, context: Any) -> HandleFunction:
    is_async_worker = (context.model_yaml_config or {}).get("asyncCommunication")
    if is_async_worker or (inspect.iscoroutinefunction(handle_fn) and asyncio._get_running_loop() is not None):
        handler = getattr(handle_fn, "__self__", None)
        return lambda rows, context: with_own_context(service.serve(rows, context, None), handler, context)

    def serve(rows: Any, context: Any) -> Any:
        # With `_run_to_end` nothing suspends, so one step runs the coroutine through, with no event loop.
        try:
            service.serve(rows, context, _run_to_end).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a synchronous batch was suspended")

    return serve


def _run_to_end(awaitable: Awaitable[Any]) -> Any:
    return _loop().run_until_complete(awaitable)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the worker's life, since a handler's clients and locks stay bound to the first that they see."""
    return asyncio.new_event_loop()
