"""`envelopes serve` from start to end: an engine, the gateway in front of it, and the signals that stop both."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

from envelopes._archive.store import kserve_layout
from envelopes._engines import console
from envelopes._engines.console import say
from envelopes._engines.engine import Engine
from envelopes._engines.errors import LaunchError
from envelopes._engines.plan import ModelPlan
from envelopes._gateway.data_plane import DataPlane
from envelopes._gateway.gateway import Gateway
from envelopes._serve.access import check_inference, inference_access
from envelopes._serve.engines import open_engine
from envelopes._serve.first_models import first_models
from envelopes._serve.observers import open_observers
from envelopes._serve.options import Options
from envelopes._serve.progress import announce, load_first_models
from envelopes._serve.properties import read_properties, size_limit, with_defaults

_DRAIN_SECONDS = 25  # within the 30 that Kubernetes gives a pod by default
_LAST_ANSWERS_SECONDS = 3  # after the engine is lost, callers and probes get a 503 rather than a closed port
_BODIES_HELD = 4  # of the largest size, by default
_ENOUGH_FILES = 1 << 16


def serve(options: Options) -> None:
    logging.getLogger().addHandler(_ToConsole())
    _allow_more_connections()
    try:
        uvloop.run(_serve(options))
    finally:
        console.flush()


async def _serve(options: Options) -> None:
    stop_signals = _catch_signals()
    plans, properties = _models_and_properties(options)
    max_bytes = size_limit(options.max_bytes, properties)
    max_pending_bytes = options.max_pending_bytes or _BODIES_HELD * max_bytes
    if max_pending_bytes < max_bytes:
        raise LaunchError(
            f"--max-pending-bytes must hold one body of {max_bytes:,} bytes; raise it, or lower --max-bytes"
        )
    access = inference_access(options)
    async with contextlib.AsyncExitStack() as stack:
        observers = open_observers(stack, options)
        # The gateway comes first, so that TorchServe cannot pick one of its ports; and so it is closed last.
        gateway = await stack.enter_async_context(
            Gateway(options.host, options.http_port, options.grpc_port, max_bytes, access)
        )
        check_inference(gateway.inference)
        engine = await open_engine(stack, options, plans, properties, max_bytes)
        plane = DataPlane(engine, max_bytes, max_pending_bytes)
        plane.observers += observers
        await gateway.start(plane)
        if options.model_store and not plans:
            say("The store holds no archives (.mar), so the server will not be ready; make one with envelopes pack.")
        await _first_of(_work(gateway, engine, options, properties), _outlive(engine), stop_signals.get())
        say("Stopping once the requests in flight are answered; a second Ctrl-C stops at once.")
        await _first_of(_wind_down(gateway, options.shutdown_delay), stop_signals.get())


def _models_and_properties(options: Options) -> tuple[list[ModelPlan], dict[str, str]]:
    if options.model_store is None:
        return [], {}
    store, kserve_config = kserve_layout(options.model_store)
    properties = with_defaults(read_properties(kserve_config, options.ts_config))
    if options.model:
        properties = {**options.model.properties, **properties}
    return first_models(store, properties), properties


async def _work(gateway: Gateway, engine: Engine, options: Options, properties: dict[str, str]) -> None:
    await load_first_models(engine)
    await announce(gateway, engine)
    if options.watch and options.model:
        await options.model.follow(engine, properties)
    await asyncio.Future()  # only a failure ends this


async def _wind_down(gateway: Gateway, delay: float) -> None:
    """Closing a port resets the connections that wait to be accepted, so a balancer must turn away before that."""
    gateway.give_notice()
    await asyncio.sleep(delay)
    await _first_of(gateway.drain(), asyncio.sleep(_DRAIN_SECONDS))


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
