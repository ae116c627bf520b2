"""Mixed dialects, shapes, bad requests and failing handlers, with every answer checked against its request.

On the native engine, handlers also exit, crash and hang, and callers leave.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import psutil
from support.gateway import gateway
from support.rig import archive, torchserve

from benchmarks.servers import MODELS
from benchmarks.soak_traffic import Caller

ROUTES = ("direct", "torchserve", "native")
_CALLERS = 12
_CONFIG = {"batchSize": 8, "maxBatchDelay": 5, "minWorkers": 1, "maxWorkers": 1}
_RARE_KINDS = ("exiting", "segfaulting", "hanging")


class Outcome(NamedTuple):
    """Each process's figures are read after each fifth of the run."""

    requests: Counter[str]
    megabytes: dict[str, list[float]]
    descriptors: dict[str, list[int]]


def soak(route: str, seconds: float) -> Outcome:
    """Raises if an answer is wrong or lost, or if a process is replaced that should not be."""
    is_native = route == "native"
    with _started(route) as (url, grpc_address, root), ThreadPoolExecutor(_CALLERS) as pool:
        (engine,) = [child for child in root.children() if child.children()]
        watched = {"command": root, "fork server" if is_native else "java": engine}
        if not is_native:
            watched.update((f"worker {one.pid}", one) for one in engine.children() if "--sock-type" in one.cmdline())
        callers = [Caller(seed, url, grpc_address, kills_workers=is_native) for seed in range(_CALLERS)]
        outcome = Outcome(Counter(), defaultdict(list), defaultdict(list))
        firsts = [*(_RARE_KINDS if is_native else ()), *[""] * _CALLERS]  # so that even a short run has each kind
        for _ in range(5):
            for counted in pool.map(_call_until, callers, [time.monotonic() + seconds / 5] * _CALLERS, firsts):
                outcome.requests.update(counted)
            firsts = [""] * _CALLERS
            for name, process in watched.items():
                outcome.megabytes[name].append(round(process.memory_info().rss / 1e6, 1))
                outcome.descriptors[name].append(process.num_fds())
    return outcome


def _call_until(caller: Caller, end: float, first_kind: str) -> Counter[str]:
    counted = Counter([caller.call(first_kind)])
    while time.monotonic() < end:
        counted[caller.call()] += 1
    return counted


@contextlib.contextmanager
def _started(route: str) -> Iterator[tuple[str, str | None, psutil.Process]]:
    config = {**_CONFIG, "responseTimeout": 3} if route == "native" else _CONFIG
    options = ["--extra-files", MODELS / "soak_fates.py"]
    models = {
        name: {"handler": MODELS / f"soak_{name}.py", "config": config, "options": options}
        for name in ("rows", "tensors")
    }
    if route == "direct":
        with torchserve(models, "auto", model_log="warn") as server:
            yield server.url, None, psutil.Process(server.pid)
        return
    with tempfile.TemporaryDirectory() as store:
        for name, keywords in models.items():
            archive(store, name, **keywords)
        with gateway(store, "--engine", route) as running:
            yield running.url, running.grpc, psutil.Process(running.process.pid)


@click.command(help=__doc__)
@click.argument("route", type=click.Choice(ROUTES))
@click.option("--seconds", default=600, show_default=True)
def main(route: str, seconds: int) -> None:
    outcome = soak(route, seconds)
    print(f"{sum(outcome.requests.values()):,} requests, none wrong and none lost: {dict(outcome.requests)}")
    for name, megabytes in outcome.megabytes.items():
        print(f"{name}: {megabytes} MB, {outcome.descriptors[name]} open files")


if __name__ == "__main__":
    main()
