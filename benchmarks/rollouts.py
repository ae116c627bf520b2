"""Rollouts and rollbacks under load: `python -m benchmarks.rollouts [ROUNDS [ENGINE]]`. A lost request is an error."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from support.gateway import survivors
from support.rig import wait_for
from support.rollouts import managed, pack, said, saying, traffic


class Usage(NamedTuple):
    """Of the server and all its processes."""

    processes: int
    descriptors: int
    megabytes: int  # not shared with any other process
    files: int  # in the engine's temporary folder


class Outcome(NamedTuple):
    answers: dict[str, int]
    seconds: float
    before: Usage  # after one round, which starts the thread pools
    after: Usage


def roll(rounds: int, engine: str, callers: int = 8) -> Outcome:
    """A round registers version 2, makes it the default, goes back to version 1, and unregisters version 2."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        pack(store, saying("one"))
        with managed(store, "--engine", engine) as (server, manage):
            pack(store, saying("two"), "2.0", "m2.mar")

            def run(count: int) -> dict[str, int]:
                with traffic(server.url, callers) as answers:
                    for _ in range(count):
                        manage("POST", "/models?url=m2.mar&initial_workers=1").raise_for_status()
                        for version, expected in (("2.0", "two m 2.0"), ("1.0", "one m 1.0")):
                            manage("PUT", f"/models/m/{version}/set-default").raise_for_status()
                            assert [said(server.url) for _ in range(3)] == [expected] * 3
                        manage("DELETE", "/models/m/2.0").raise_for_status()
                wait_for(lambda: len(server.workers()) == 1, 30, server.output)
                return dict(answers)

            run(1)
            before, started = _usage(server), time.monotonic()
            answers = run(rounds)
            return Outcome(answers, round(time.monotonic() - started, 1), before, _usage(server))


def _usage(server: Any) -> Usage:
    time.sleep(1)  # for the callers' connections to close
    family = survivors([psutil.Process(server.process.pid), *server.family()])
    return Usage(
        len(family),
        sum(one.num_fds() for one in family),
        sum(one.memory_full_info().uss for one in family) >> 20,
        len(list(server.home().rglob("*"))),
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or ("native", "torchserve"):
        print(name, roll(int(sys.argv[1]) if sys.argv[1:] else 50, name), flush=True)
