"""`envelopes serve` from start to end: an engine, the gateway in front of it, and the signals that stop both."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any, Callable

import uvloop

from envelopes._engine import console
from envelopes._engine.console import say
from envelopes._engine.engine import Engine
from envelopes._engine.errors import LaunchError
from envelopes._engine.native.engine import NativeEngine
from envelopes._engine.plan import Scaling, is_true
from envelopes._engine.torchserve.api import Addresses, TorchServeApi
from envelopes._engine.torchserve.attached import AttachedEngine
from envelopes._engine.torchserve.started import StartedEngine
from envelopes._server.budget import keep_freed_memory
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.drop_in import DropInPlane
from envelopes._server.management.manager import Manager
from envelopes._server.management.restart import Defaults
from envelopes._server.management.watcher import Watcher
from envelopes._server.run.configuration import size_limit
from envelopes._server.run.observers import open_observers
from envelopes._server.run.options import Options
from envelopes._server.run.ports import Gateway
from envelopes._server.run.preparation import Preparation, prepare
from envelopes._server.run.progress import announce, load_first_models

_DRAIN_SECONDS = 25  # within the 30 that Kubernetes gives a pod by default
_LAST_ANSWERS_SECONDS = 3  # after the engine is lost, callers and probes get a 503 rather than a closed port
_BODIES_HELD = 4  # of the largest size, by default
_LEAST_HELD_BY_DROP_IN = 1 << 30  # four of TorchServe's small bodies would refuse callers whom its queue takes
_ENOUGH_FILES = 1 << 16
_YOUNG_OBJECTS = 10_000  # at Python's 700, the requests in flight alone set the collector off again and again


def serve(options: Options) -> None:
    logging.getLogger().addHandler(_ToConsole())
    _allow_more_connections()
    keep_freed_memory()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        uvloop.run(_serve(options))
    finally:
        console.flush()


async def open_plane(stack: contextlib.AsyncExitStack, prepared: Preparation) -> tuple[DataPlane, Manager | None]:
    """The engine and all that stands on it, with no port. `run_models` sets it going, and `stack` closes it."""
    options, drop_in = prepared.options, prepared.drop_in
    max_bytes = size_limit(options.max_bytes, prepared.properties)
    max_pending_bytes = options.max_pending_bytes or max(
        _BODIES_HELD * max_bytes, _LEAST_HELD_BY_DROP_IN if drop_in else 0
    )
    if max_pending_bytes < max_bytes:
        raise LaunchError(
            f"--max-pending-bytes must hold one body of {max_bytes:,} bytes; raise it, or lower --max-bytes"
        )
    engine = await _open_engine(stack, prepared, max_bytes)
    limits = Limits(max_bytes, max_pending_bytes, options.stall_timeout, options.keep_alive)
    plane = DropInPlane(engine, limits, drop_in.is_plain) if drop_in else DataPlane(engine, limits)
    plane.metrics.has_machine_series = bool(drop_in) and not is_true(prepared.properties, "disable_system_metrics")
    if prepared.store is None or prepared.state is None:
        return plane, None
    manager = Manager(plane, prepared.store, prepared.state, prepared.properties, options.watch)
    stack.push_async_callback(manager.close)
    for name in prepared.state.models:
        await manager.route(name)
    manager.start_unawaited(Defaults(plane, manager, prepared.first).follow())
    return plane, manager


async def run_models(
    plane: DataPlane, manager: Manager | None, prepared: Preparation, on_loaded: Callable[[], Awaitable[None]]
) -> None:
    """Loads the first models, and follows what `--watch` asks for. Only a failure ends this."""
    options = prepared.options
    if options.model_store and not (prepared.first.plans or prepared.drop_in):
        say("The store holds no archives (.mar), so the server will not be ready; make one with envelopes pack.")
    if manager and options.watch and not options.model:  # at once: a first model may be slow, or hang
        manager.start_unawaited(Watcher(manager, prepared.fingerprints).run())
    await load_first_models(plane.engine, options.watch or options.management_port is not None, options.on_demand)
    while plane.is_starting:
        await asyncio.sleep(0.01)
    await on_loaded()
    if options.watch and options.model:
        await options.model.follow(plane.engine, prepared.properties)
    await asyncio.Future()


async def _serve(options: Options) -> None:
    stop_signals = _catch_signals()
    prepared = prepare(options)
    options = prepared.options
    async with contextlib.AsyncExitStack() as stack:
        observers = open_observers(stack, options)
        # The gateway comes first, so that TorchServe cannot pick one of its ports; and so it is closed last.
        gateway = Gateway(prepared)
        stack.push_async_callback(gateway.close)
        plane, manager = await open_plane(stack, prepared)
        plane.observers += observers
        await gateway.start(plane, manager)
        running = run_models(plane, manager, prepared, partial(announce, gateway, plane.engine))
        await _first_of(running, _outlive(plane.engine), stop_signals.get())
        say("Stopping once the requests in flight are answered; a second Ctrl-C stops at once.")
        delay = options.shutdown_delay
        await _first_of(gateway.drain(delay), asyncio.sleep(delay + _DRAIN_SECONDS), stop_signals.get())


async def _open_engine(stack: contextlib.AsyncExitStack, prepared: Preparation, max_bytes: int) -> Engine:
    """It is closed with `stack`."""
    options = prepared.options
    if prepared.is_native:
        scaling = Scaling(options.autoscale, options.on_demand, options.idle_seconds)
        native = NativeEngine(prepared.first.plans, prepared.properties, max_bytes, options.verbose, scaling)
        stack.push_async_callback(native.close)
        return native
    if options.attach:
        java = AttachedEngine(TorchServeApi(Addresses(*options.attach, options.key_file or Path("key_file.json"))))
    else:
        java = StartedEngine(prepared.first.plans, prepared.properties, max_bytes, options.verbose)
    stack.push_async_callback(java.close)
    await java.attach()
    return java


async def _outlive(engine: Engine) -> None:
    cause = await engine.lost()
    say("TorchServe has stopped.")
    await asyncio.sleep(_LAST_ANSWERS_SECONDS)
    raise LaunchError(cause)


def _catch_signals() -> asyncio.Queue[int]:
    stop_signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
            asyncio.get_running_loop().add_signal_handler(number, stop_signals.put_nowait, number)
    return stop_signals


def _allow_more_connections() -> None:
    """A shell's usual limit is 1,024 open files, which one full queue would use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _first_of(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Ends as the first of them does, by returning or by raising, and cancels the rest."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


class _ToConsole(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
