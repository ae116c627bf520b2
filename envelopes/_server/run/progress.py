"""Says how the first models fare, where the server can be called, and a call to paste."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import shlex
import shutil
import tempfile
import time
from pathlib import Path
from urllib.parse import quote as percent_encoded

from envelopes._engine.console import say
from envelopes._engine.engine import Engine
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.v2 import write_request
from envelopes._schema.schema import Schema
from envelopes._server.openapi.tensors import example_inputs
from envelopes._server.run.ports import Gateway

_POLL_SECONDS = 0.02
_REMINDER_SECONDS = 10
_LONGEST_BODY = 600
_LARGEST_EXAMPLE = 5_000_000  # numbers; a larger one would hold up the server while it is written


async def load_first_models(engine: Engine, can_be_mended: bool, on_demand: bool) -> None:
    """Returns when each has loaded or failed. The engine goes on trying those that failed.

    With none loaded the server ends, unless its models can be changed as it runs.
    """
    first = [servable for servable in engine.catalogue.servables() if servable.plan and not on_demand]
    if first:
        say(f"Loading {_titles(first)}")
    for servable in first:
        if servable.is_switched_off and not can_be_mended:
            servable.report_failed_load("Its settings give it no worker; raise its minWorkers.")
    await asyncio.gather(engine.start(), _report(engine, [one for one in first if one.is_required] or first))
    if first and not can_be_mended and all(servable.load_error and not servable.has_loaded for servable in first):
        raise LaunchError("no model could be loaded; mend the error above, and start again")
    if on_demand:
        await asyncio.sleep(_POLL_SECONDS)  # in which the engine lists them as ready
        say(f"Each of {len(engine.catalogue.servables())} models will load on its first request.")


async def announce(gateway: Gateway, engine: Engine) -> None:
    catalogue = engine.catalogue
    why_not = catalogue.why_not_ready()
    say(f"{'Serving' if why_not else 'Ready'} on {gateway.inference.url} (HTTP) and {gateway.grpc_address} (gRPC)")
    if why_not:
        say(f"The server is not ready: {why_not}")
    loaded = [servable for servable in catalogue.servables() if servable.is_ready and not servable.is_workflow]
    # Fetched now, while the queues are empty, so that no request for metadata has to wait in one.
    await asyncio.gather(*map(engine.schema, loaded), return_exceptions=True)
    if loaded:
        with contextlib.suppress(Refusal):
            servable = catalogue.find(max(loaded, key=lambda one: bool(one.schema)).name)
            say(suggestion(gateway.inference.url, servable, needs_key=gateway.inference.access.keys is not None))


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


def suggestion(url: str, servable: Servable, needs_key: bool = False) -> str:
    schema = servable.schema or Schema()
    stored = servable.plan.archive.schema if servable.plan else Schema()
    # A worker leaves a large example out of the schema that it reports.
    call = example_call(url, servable.name, stored if stored.example and stored == schema else schema)
    if needs_key:
        call += ' -H "Authorization: Bearer $ENVELOPES_API_KEY"'
    guess = "" if schema.inputs else "The model declares no inputs, so those are a guess. "
    return f"Try:\n    {call}\n{guess}Every model can be tried in a browser, at {url}/docs"


def example_call(url: str, name: str, schema: Schema) -> str:
    """A body that is too long for a line goes in a file, which lasts as long as this process."""
    address = f"{url}/v2/models/{percent_encoded(name, safe='')}"
    tensors = example_inputs(schema, _LARGEST_EXAMPLE)
    if not tensors:
        return shlex.join(["curl", address])
    body = write_request(tensors, binary=False)[0]
    if len(body) <= _LONGEST_BODY:
        return shlex.join(["curl", f"{address}/infer", "-d", body.decode()])
    file = Path(tempfile.mkdtemp(prefix="envelopes-"), "request.json")
    atexit.register(shutil.rmtree, file.parent, ignore_errors=True)
    file.write_bytes(body)
    return shlex.join(["curl", f"{address}/infer", "-d", f"@{file}"])
