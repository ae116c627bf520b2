"""A model store on Ray Serve: `serve run envelopes.ray:app model_store=DIR`. This needs the `ray` extra.

Each replica holds the data plane and the engine of `envelopes serve`. Ray places, routes, scales and heals.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
from collections.abc import Mapping
from typing import Any

import click
from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.request_router import FIFOMixin, RequestRouter

from envelopes._cli.serve import options_of
from envelopes._engine import console
from envelopes._engine.errors import LaunchError
from envelopes._server.http.asgi import AsgiApp
from envelopes._server.routes.endpoints import ROUTES
from envelopes._server.run.observers import open_observers
from envelopes._server.run.ports import inference_access
from envelopes._server.run.preparation import prepare
from envelopes._server.run.supervisor import open_plane, run_models

__all__ = ["app"]

# Flags of `envelopes serve`. The others are about ports, which are Ray's.
_PATHS = ("model_store", "ts_config", "api_key_file", "state_file")
_SWITCHES = ("watch", "autoscale", "on_demand", "no_state", "verbose")
_OTHER_FLAGS = ("max_bytes", "max_pending_bytes", "stall_timeout", "idle_seconds", "cors_origin", "access_log")
# Ray's own names.
_OF_DEPLOYMENT = ("num_replicas", "max_replicas_per_node", "max_ongoing_requests", "max_queued_requests")
_OF_ACTOR = ("num_cpus", "num_gpus")
_OF_AUTOSCALING = (
    "min_replicas",
    "max_replicas",
    "target_ongoing_requests",
    "upscale_delay_s",
    "downscale_delay_s",
    "look_back_period_s",
)
# Ray's defaults, 5 and 2, would leave no requests to batch.
_MOST_ONGOING, _TARGET_ONGOING = 128, 16


def app(arguments: Mapping[str, Any]) -> Any:
    """Ray Serve's application builder. Its arguments are texts from the command line, or values from a config file."""
    known = (*_PATHS, *_SWITCHES, *_OTHER_FLAGS, *_OF_DEPLOYMENT, *_OF_ACTOR, *_OF_AUTOSCALING)
    if unknown := sorted(set(arguments) - set(known)):
        raise ValueError(f"envelopes.ray:app does not take {', '.join(unknown)}; it takes {', '.join(known)}")
    if "model_store" not in arguments:
        raise ValueError("name the folder of archives, as in: serve run envelopes.ray:app model_store=DIR")
    words = [word for name, value in arguments.items() for word in _words(name, value)]
    options = {"max_ongoing_requests": _MOST_ONGOING, **_numbers(arguments, _OF_DEPLOYMENT, click.INT)}
    options["ray_actor_options"] = {"num_cpus": 1, **_numbers(arguments, _OF_ACTOR, click.FLOAT)}
    options["request_router_config"] = {"request_router_class": _LeastBusyOfTwo}
    if scaling := _numbers(arguments, _OF_AUTOSCALING, click.FLOAT):
        if "max_replicas" not in scaling or "num_replicas" in options:
            raise ValueError("for replicas that follow the load, give max_replicas, and leave num_replicas out")
        options["autoscaling_config"] = AutoscalingConfig(**{"target_ongoing_requests": _TARGET_ONGOING, **scaling})
    deployment = serve.deployment(serve.ingress()(_Replica), name="envelopes", **options)
    return deployment.bind(words, scaling.get("max_replicas", 1) == 1)


class _LeastBusyOfTwo(FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Ray's own router fills the replicas on the proxy's node to `max_ongoing_requests`, while others stand idle."""

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Ray would spin while every replica is full
        return [random.sample(candidate_replicas, min(len(candidate_replicas), 2))]


class _Replica:
    """Ray sends it requests once `__init__` has returned, and replaces it if that or `check_health` raises."""

    async def __init__(self, words: list[str], may_be_alone: bool) -> None:  # type: ignore[misc]
        self._stack = contextlib.AsyncExitStack()
        try:
            await self._open(words, may_be_alone)
        except BaseException as error:
            await self._stack.aclose()
            if isinstance(error, click.ClickException):
                raise LaunchError(error.format_message()) from None
            raise

    async def _open(self, words: list[str], may_be_alone: bool) -> None:
        stack = self._stack
        stack.callback(console.flush)
        prepared = prepare(options_of([*words, "--engine=native"]))
        observers = open_observers(stack, prepared.options)
        access = inference_access(prepared.options)
        plane, manager = await open_plane(stack, prepared)
        plane.observers += observers
        plane.is_alone = lambda: may_be_alone and serve.get_replica_context().world_size == 1
        self._app = AsgiApp(plane, ROUTES, access)
        loaded: asyncio.Queue[None] = asyncio.Queue()
        self._running = asyncio.ensure_future(run_models(plane, manager, prepared, lambda: loaded.put(None)))
        stack.callback(self._running.cancel)
        while loaded.empty():
            await asyncio.wait([self._running], timeout=0.05)
            await self.check_health()
        if why_not := plane.why_not_ready():  # so that a faulty rollout never replaces the replicas that work
            raise LaunchError(why_not)

    def __serve_build_asgi_app__(self) -> AsgiApp:
        return self._app

    async def check_health(self) -> None:
        if self._running.done():
            self._running.result()

    async def __del__(self) -> None:
        await self._stack.aclose()


def _words(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if name in _SWITCHES:
        return [flag] if _converted(name, value, click.BOOL) else []
    if name in _PATHS:  # a replica's working folder need not be this one
        return [f"{flag}={value and os.path.abspath(os.path.expanduser(value))}"]
    if name == "cors_origin":
        return [f"{flag}={origin}" for origin in (value.split(",") if isinstance(value, str) else value)]
    return [f"{flag}={value}"] if name in _OTHER_FLAGS else []


def _numbers(arguments: Mapping[str, Any], names: tuple[str, ...], kind: Any) -> dict[str, Any]:
    return {name: _converted(name, arguments[name], kind) for name in names if name in arguments}


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return kind.convert(str(value), None, None)
    except click.BadParameter as error:
        raise ValueError(f"{name}: {error.message}") from None
