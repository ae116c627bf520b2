"""Load generators: wrk for HTTP, and grpcio with ready-made bytes for gRPC."""

from __future__ import annotations

import asyncio
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
from numpy.typing import ArrayLike

INFER_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_REPORT = """
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
        errors.status + errors.timeout + errors.connect + errors.read + errors.write)
end
"""


class Measurement(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, per_second: float, latency_seconds: ArrayLike) -> Measurement:
        return cls(per_second, *(1000 * np.percentile(latency_seconds, [50, 99])).tolist())

    def __str__(self) -> str:
        return f"{self.per_second:,.{0 if self.per_second >= 100 else 1}f} ({self.p50_ms:.1f}, {self.p99_ms:.0f})"


Load = Callable[[int, int], Measurement]  # takes the connections and the seconds


def in_turns(
    loads: Mapping[str, Load], connections: int, seconds: int, rounds: int = 5, warm_up_rounds: int = 4
) -> dict[str, Measurement]:
    """Each load's median round. They take turns, so that a machine whose speed drifts favours none of them."""
    for load in loads.values() if warm_up_rounds else ():
        load(connections, warm_up_rounds * seconds)  # for Java's compiler, above all
    measured = [{name: load(connections, seconds) for name, load in loads.items()} for _ in range(rounds)]
    return {name: sorted(one[name] for one in measured)[rounds // 2] for name in loads}


def http_load(
    url: str, body: bytes, headers: Mapping[str, str], connections: int, seconds: int, may_fail: bool = False
) -> Measurement:
    """With `may_fail`, a request that fails is counted like any other, in its server's favour."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "body").write_bytes(body)
        lines = ['wrk.method = "POST"', 'wrk.body = io.open("body", "rb"):read("*a")', _REPORT]
        lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
        Path(scratch, "script.lua").write_text("\n".join(lines))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", "script.lua", url]
        printed = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True).stdout
    *figures, errors = map(float, printed.splitlines()[-1].split())
    time.sleep(1.5 * figures[2] / 1000)  # the server still works on the requests that wrk left behind
    if errors and not may_fail:
        raise RuntimeError(f"{errors:.0f} requests to {url} failed under load")
    return Measurement(*figures)


def grpc_load(address: str, request: bytes, connections: int, seconds: int) -> Measurement:
    latencies: list[float] = []

    async def caller(channel: grpc.aio.Channel, end: float) -> None:
        call = channel.unary_unary(INFER_METHOD)
        while (start := time.perf_counter()) < end:
            await call(request)
            latencies.append(time.perf_counter() - start)

    async def callers() -> float:
        async with grpc.aio.insecure_channel(address) as channel:
            start = time.perf_counter()
            await asyncio.gather(*[caller(channel, start + seconds) for _ in range(connections)])
            return time.perf_counter() - start

    elapsed = asyncio.run(callers())
    return Measurement.of(len(latencies) / elapsed, latencies)
