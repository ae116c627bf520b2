"""Says how the first models fare, and where the server can be called."""

from __future__ import annotations

import asyncio
import contextlib
import time

from envelopes._engine.console import say
from envelopes._engine.engine import Engine
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.servable import Servable
from envelopes._server.gateway import Gateway
from envelopes._server.run.example import suggestion

_POLL_SECONDS = 0.02
_REMINDER_SECONDS = 10


async def load_first_models(engine: Engine, can_be_mended: bool) -> None:
    """Returns when each has loaded or failed. The engine goes on trying those that failed.

    With none loaded the server ends, unless its models can be changed as it runs.
    """
    first = [servable for servable in engine.catalogue.servables() if servable.plan]
    if first:
        say(f"Loading {_titles(first)}")
    for servable in first:
        if servable.is_switched_off and not can_be_mended:
            servable.report_failed_load("Its settings give it no worker; raise its minWorkers.")
    await asyncio.gather(engine.start(), _report(engine, first))
    if first and not can_be_mended and all(servable.load_error and not servable.has_loaded for servable in first):
        raise LaunchError("no model could be loaded; mend the error above, and start again")


async def announce(gateway: Gateway, engine: Engine) -> None:
    catalogue = engine.catalogue
    why_not = catalogue.why_not_ready()
    say(f"{'Serving' if why_not else 'Ready'} on {gateway.url} (HTTP) and {gateway.grpc_address} (gRPC)")
    if why_not:
        say(f"The server is not ready: {why_not}")
    loaded = [servable for servable in catalogue.servables() if servable.is_ready and not servable.is_workflow]
    # Fetched now, while the queues are empty, so that no request for metadata has to wait in one.
    await asyncio.gather(*map(engine.schema, loaded), return_exceptions=True)
    if loaded:
        with contextlib.suppress(Refusal):
            servable = catalogue.find(max(loaded, key=lambda one: bool(one.schema)).name)
            say(suggestion(gateway.url, servable, needs_key=gateway.inference.access.keys is not None))


async def _report(engine: Engine, waiting: list[Servable]) -> None:
    started = reminded = time.monotonic()
    while waiting:
        await asyncio.sleep(_POLL_SECONDS)
        now, listed = time.monotonic(), engine.catalogue.servables()
        for servable in waiting:
            if servable.has_loaded:
                say(f"Loaded {servable.title} ({now - started:.1f} s)")
        waiting = [one for one in waiting if one in listed and not one.is_switched_off]
        waiting = [one for one in waiting if not (one.has_loaded or one.load_error)]
        if waiting and now - reminded >= _REMINDER_SECONDS:
            reminded = now
            say(f"Still loading {_titles(waiting)} ({now - started:.0f} s)")


def _titles(servables: list[Servable]) -> str:
    return ", ".join(servable.title for servable in servables)
