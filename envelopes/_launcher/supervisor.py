"""`envelopes serve` from start to end: TorchServe, the gateway in front of it, and the signals that stop both."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Coroutine
from pathlib import Path
from typing import Any, Callable, NamedTuple

import uvloop

from envelopes._gateway.catalogue import Catalogue
from envelopes._gateway.errors import Refusal, Unreachable
from envelopes._gateway.gateway import Gateway, ListenError
from envelopes._gateway.service import Service
from envelopes._gateway.torchserve import Addresses, TokenRefused, TorchServe
from envelopes._launcher.configuration import read_properties, size_limit
from envelopes._launcher.console import say
from envelopes._launcher.errors import LaunchError
from envelopes._launcher.example import example_call
from envelopes._launcher.frontend import run_frontend
from envelopes._launcher.loading import Loading
from envelopes._launcher.logs import LogReader
from envelopes._launcher.store import kserve_layout, read_store
from envelopes._schema.schema import Schema

_DRAIN_SECONDS = 25  # within the 30 that Kubernetes gives a pod by default
_LAST_ANSWERS_SECONDS = 3  # after TorchServe dies, callers and probes get a 503 rather than a closed port
_FOLLOW_SECONDS = 2
_MOST_MISSES = 2


class Options(NamedTuple):
    host: str
    http_port: int
    grpc_port: int
    max_bytes: int | None
    verbose: bool


def serve_store(folder: Path, config_file: Path | None, options: Options) -> None:
    uvloop.run(_Supervisor(options).serve_store(folder, config_file))


def serve_attached(addresses: Addresses, options: Options) -> None:
    uvloop.run(_Supervisor(options).serve_attached(addresses))


class _Supervisor:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stop_signals: asyncio.Queue[int]

    async def serve_store(self, folder: Path, config_file: Path | None) -> None:
        self._catch_signals()
        store, kserve_config = kserve_layout(folder)
        own = read_properties(kserve_config, config_file)
        entries, max_bytes = read_store(store, own), size_limit(self._options.max_bytes, own)
        async with contextlib.AsyncExitStack() as stack:
            # The gateway comes first, so that TorchServe cannot pick one of its ports.
            gateway = await stack.enter_async_context(self._gateway(max_bytes))
            process, addresses = await stack.enter_async_context(
                run_frontend(store.absolute(), entries, own, max_bytes, self._options.verbose)
            )
            torchserve = TorchServe(addresses)
            stack.push_async_callback(torchserve.close)
            loading = Loading(torchserve, entries)
            assert process.stdout is not None
            reader = asyncio.ensure_future(LogReader(loading.on_worker_end, self._options.verbose).read(process.stdout))
            stack.callback(reader.cancel)

            async def death() -> str:
                status = await process.wait()
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                return f"TorchServe {how}; run with --verbose for its whole log"

            await self._run(gateway, Service(torchserve, loading.catalogue, max_bytes), loading.run, death())

    async def serve_attached(self, addresses: Addresses) -> None:
        self._catch_signals()
        max_bytes = size_limit(self._options.max_bytes, {})
        async with contextlib.AsyncExitStack() as stack:
            torchserve = TorchServe(addresses)
            stack.push_async_callback(torchserve.close)
            await _check_address(addresses.inference, torchserve.ping)
            await _check_address(addresses.management, torchserve.model_names)
            catalogue = Catalogue(torchserve)
            catalogue.follow()
            gateway = await stack.enter_async_context(self._gateway(max_bytes))
            await self._run(
                gateway, Service(torchserve, catalogue, max_bytes), catalogue.refresh, _follow_until_lost(catalogue)
            )

    def _catch_signals(self) -> None:
        self._stop_signals = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                asyncio.get_running_loop().add_signal_handler(number, self._stop_signals.put_nowait, number)

    def _gateway(self, max_bytes: int) -> Gateway:
        try:
            return Gateway(self._options.host, self._options.http_port, self._options.grpc_port, max_bytes)
        except ListenError as error:
            raise LaunchError(str(error)) from None

    async def _run(
        self, gateway: Gateway, service: Service, load: Callable[[], Awaitable[None]], death: Coroutine[Any, Any, str]
    ) -> None:
        async def work() -> None:
            try:
                await load()
                await _announce(gateway, service.catalogue)
            except Unreachable:
                pass  # `death` says why
            except Refusal as refusal:
                raise LaunchError(f"cannot set TorchServe up: {refusal}; run with --verbose for its log") from None
            await asyncio.Future()  # only a failure ends this

        async def last_answers() -> None:
            cause = await death
            say("TorchServe has stopped.")
            await asyncio.sleep(_LAST_ANSWERS_SECONDS)
            raise LaunchError(cause)

        await gateway.start(service)
        await _first_of(work(), last_answers(), self._stop_signals.get())
        say("Stopping once the requests in flight are answered; a second Ctrl-C stops at once.")
        await _first_of(gateway.drain(), asyncio.sleep(_DRAIN_SECONDS), self._stop_signals.get())


async def _first_of(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Ends as the first of them does, by returning or by raising, and cancels the rest."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


async def _check_address(address: str, ask: Callable[[], Awaitable[object]]) -> None:
    try:
        await ask()
    except TokenRefused as refusal:
        raise LaunchError(str(refusal)) from None
    except Refusal as refusal:
        advice = "start TorchServe, and give its inference address and then its management address"
        raise LaunchError(f"cannot attach to {address} ({refusal}); {advice}") from None


async def _follow_until_lost(catalogue: Catalogue) -> str:
    """Others may change a TorchServe that is not our child, or stop it, and it tells nobody."""
    misses = 0
    while misses < _MOST_MISSES:
        await asyncio.sleep(_FOLLOW_SECONDS)
        await catalogue.refresh()
        misses = misses + 1 if isinstance(catalogue.trouble, Unreachable) else 0
    return "TorchServe no longer answers; start it again, and then this command"


async def _announce(gateway: Gateway, catalogue: Catalogue) -> None:
    why_not = await catalogue.why_not_ready()
    say(f"{'Serving' if why_not else 'Ready'} on {gateway.url} (HTTP) and {gateway.grpc_address} (gRPC)")
    if why_not:
        say(f"The server is not ready: {why_not}")
    loaded = [servable for servable in catalogue.servables() if servable.is_ready and not servable.is_workflow]
    # Fetched now, while the queues are empty, so that no request for metadata has to wait in one.
    await asyncio.gather(*map(catalogue.schema, loaded), return_exceptions=True)
    if loaded:
        with contextlib.suppress(Refusal):
            servable = await catalogue.find(max(loaded, key=lambda one: bool(one.schema)).name)
            say(f"Try:\n    {example_call(gateway.url, servable.name, servable.schema or Schema())}")
