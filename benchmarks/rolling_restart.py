"""Restarts three replicas in turn behind HAProxy, under load, and counts the requests that are lost.

    python -m benchmarks.rolling_restart [--rounds 3] [--shutdown-delay 5]

It needs `haproxy`, which it runs with deploy/haproxy.cfg. No caller ever tries again, and every answer is checked.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import requests
from support.manual import ROOT
from support.rig import SCRIPTS, archive, free_ports, stop, wait_for

from benchmarks.tables import print_heading, print_row

RIGHT = "right"
_REPLICAS = 3
_CALLERS_OF_A_KIND = 4
_BACK_IN_SECONDS = 2  # for HAProxy's next check to find a replica ready


class Habit(NamedTuple):
    keeps_connection: bool = True
    longest_pause: float = 0  # between requests, which leaves a connection idle
    upload_seconds: float = 0


HABITS = {
    "one connection, no pause": Habit(),
    "one connection, pauses": Habit(longest_pause=0.3),
    "a connection for each request": Habit(keeps_connection=False),
    "slow uploads": Habit(upload_seconds=0.5),
}


class Replica:
    def __init__(self, store: Path, port: int, shutdown_delay: float) -> None:
        self.address = f"127.0.0.1:{port}"
        self._command = [str(SCRIPTS / "envelopes"), "serve", f"--model-store={store}", "--grpc-port=0"]
        self._command += [f"--http-port={port}", f"--shutdown-delay={shutdown_delay}"]
        self._log = store / f"{port}.log"
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def wait_until_ready(self) -> None:
        wait_for(lambda: _is_ready(self.address), 120, self._log.read_text)

    def restart(self) -> None:
        self.process.terminate()
        if status := self.process.wait(120):
            sys.exit(f"a replica ended with status {status}:\n{self._log.read_text()}")
        self.start()
        self.wait_until_ready()


def _is_ready(address: str) -> bool:
    return requests.get(f"http://{address}/v2/health/ready", timeout=10).ok


@contextlib.contextmanager
def balanced_replicas(haproxy: str, shutdown_delay: float) -> Iterator[tuple[str, list[Replica]]]:
    with contextlib.ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive(store, "echo", ROOT / "benchmarks/models/slow_echo.py", {"batchSize": 4, "maxBatchDelay": 1})
        front_port, *ports = free_ports(1 + _REPLICAS)
        replicas = [Replica(store, port, shutdown_delay) for port in ports]
        stack.callback(lambda: [stop(replica.process) for replica in replicas])
        for replica in replicas:
            replica.wait_until_ready()
        address = f"127.0.0.1:{front_port}"
        variables = {f"REPLICA_{number}": replica.address for number, replica in enumerate(replicas, 1)}
        command = [haproxy, "-q", "-f", str(ROOT / "deploy/haproxy.cfg")]
        stack.callback(stop, subprocess.Popen(command, env={**os.environ, **variables, "LISTEN": address}))
        wait_for(lambda: _is_ready(address))
        yield address, replicas


def call_until(done: threading.Event, address: str, habit: Habit, seed: int) -> Counter[str]:
    chance, outcomes = random.Random(seed), Counter[str]()
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        while not done.wait(chance.uniform(0, habit.longest_pause)):
            try:
                outcome = _call(connection, habit, chance.getrandbits(62))
            except (OSError, http.client.HTTPException) as error:
                outcome = type(error).__name__
            outcomes[outcome] += 1
            if outcome != RIGHT or not habit.keeps_connection:
                connection.close()  # the next request opens it again
    return outcomes


def _call(connection: http.client.HTTPConnection, habit: Habit, number: int) -> str:
    body = json.dumps({"inputs": [{"name": "x", "shape": [1], "datatype": "INT64", "data": [number]}]}).encode()
    sent = _slowly(body, habit.upload_seconds) if habit.upload_seconds else body
    connection.request("POST", "/v2/models/echo/infer", sent, {"Content-Length": str(len(body))})
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        return f"status {response.status}"
    return RIGHT if json.loads(answer)["outputs"][0]["data"] == [number] else "wrong answer"


def _slowly(body: bytes, seconds: float) -> Iterator[bytes]:
    yield body[:10]
    time.sleep(seconds)
    yield body[10:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="how often each replica is restarted")
    parser.add_argument("--shutdown-delay", type=float, default=5)
    options = parser.parse_args()
    haproxy = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy") or sys.exit("install haproxy first")
    done = threading.Event()
    kinds = [*HABITS] * _CALLERS_OF_A_KIND
    with balanced_replicas(haproxy, options.shutdown_delay) as (address, replicas):  # noqa: SIM117
        with ThreadPoolExecutor(len(kinds)) as pool:
            callers = [pool.submit(call_until, done, address, HABITS[kind], seed) for seed, kind in enumerate(kinds)]
            try:
                for replica in replicas * options.rounds:
                    time.sleep(_BACK_IN_SECONDS)
                    replica.restart()
            finally:
                done.set()
    outcomes = {kind: Counter[str]() for kind in HABITS}
    for kind, caller in zip(kinds, callers):
        outcomes[kind] += caller.result()
    outcomes["all"] = total = sum(outcomes.values(), Counter[str]())
    print_heading(f"{_REPLICAS * options.rounds} restarts", ["answered", "lost"])
    for kind, counts in outcomes.items():
        lost = ", ".join(f"{count} ({how})" for how, count in counts.items() if how != RIGHT)
        print_row(kind, [f"{counts[RIGHT]:,}", lost or 0])
    sys.exit(total.keys() != {RIGHT})


if __name__ == "__main__":
    main()
