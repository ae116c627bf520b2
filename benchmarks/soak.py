"""Mixed dialects, shapes, bad requests and crashing handlers, with every answer checked against its request."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import psutil
from support.gateway import gateway
from support.rig import archive, torchserve

from benchmarks.servers import MODELS
from benchmarks.soak_traffic import Caller

ROUTES = ("direct", "gateway")
_CALLERS = 12
_CONFIG = {"batchSize": 8, "maxBatchDelay": 5, "minWorkers": 1, "maxWorkers": 1}
_HANDLERS = {"rows": MODELS / "soak_rows.py", "tensors": MODELS / "soak_tensors.py"}


class Outcome(NamedTuple):
    requests: Counter[str]
    megabytes: dict[str, list[float]]  # each process's resident memory after each fifth of the run


def soak(route: str, seconds: float) -> Outcome:
    """Raises if an answer is wrong or lost, or if a process is replaced."""
    with _started(route) as (url, grpc_address, root), ThreadPoolExecutor(_CALLERS) as pool:
        watched = {f"{process.name()} {process.pid}": process for process in _long_lived(root)}
        callers = [Caller(seed, url, grpc_address) for seed in range(_CALLERS)]
        outcome = Outcome(Counter(), {name: [] for name in watched})
        for _ in range(5):
            for counted in pool.map(_call_until, callers, [time.monotonic() + seconds / 5] * _CALLERS):
                outcome.requests.update(counted)
            for name, process in watched.items():
                outcome.megabytes[name].append(round(process.memory_info().rss / 1e6, 1))
    return outcome


def _call_until(caller: Caller, end: float) -> Counter[str]:
    counted: Counter[str] = Counter()
    while time.monotonic() < end:
        counted[caller.call()] += 1
    return counted


def _long_lived(root: psutil.Process) -> list[psutil.Process]:
    """The command, the frontend and the workers."""
    (frontend,) = [child for child in root.children() if child.name() == "java"]
    return [root, frontend, *(child for child in frontend.children() if "--sock-type" in child.cmdline())]


@contextlib.contextmanager
def _started(route: str) -> Iterator[tuple[str, str | None, psutil.Process]]:
    if route == "direct":
        models = {name: {"handler": handler, "config": _CONFIG} for name, handler in _HANDLERS.items()}
        with torchserve(models, "auto", model_log="warn") as server:
            yield server.url, None, psutil.Process(server.pid)
        return
    with tempfile.TemporaryDirectory() as store:
        for name, handler in _HANDLERS.items():
            archive(store, name, handler, _CONFIG)
        with gateway(store) as running:
            yield running.url, running.grpc, psutil.Process(running.process.pid)


@click.command(help=__doc__)
@click.argument("route", type=click.Choice(ROUTES))
@click.option("--seconds", default=600, show_default=True)
def main(route: str, seconds: int) -> None:
    outcome = soak(route, seconds)
    print(f"{sum(outcome.requests.values()):,} requests, none wrong and none lost: {dict(outcome.requests)}")
    for name, megabytes in outcome.megabytes.items():
        print(f"{name}: {megabytes} MB")


if __name__ == "__main__":
    main()
