"""How much of a request TorchServe's frontend takes, and which of its settings help."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import psutil
from support.rig import Server, torchserve

from benchmarks.load import Measurement, http_load, in_turns
from benchmarks.servers import ROOMY, TENSOR_MODELS
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import WORKLOADS, Workload
from envelopes._engine.torchserve.process import HEAP_FLAGS

_WORKLOADS = ("small-json", "image-json", "echo-json", "image-binary")
_SECONDS = 1
# Each adds to those above it.
_STEPS: dict[str, dict[str, Any]] = {
    "TorchServe's defaults": {"model_log": None},
    "`decode_input_request=false`": {"decode_input_request": "false"},
    "logs at `warn`": {"model_log": "warn"},
    "`prefer_direct_buffer=true`": {"prefer_direct_buffer": "true"},
    "the serial collector": {"vmargs": " ".join(HEAP_FLAGS)},
}


def main() -> None:
    with contextlib.ExitStack() as stack:
        servers, settings = {}, dict(ROOMY)
        for label, step in _STEPS.items():
            settings.update(step)
            servers[label] = stack.enter_context(torchserve(TENSOR_MODELS, "oip", **settings))
        columns, shares = [], []
        for workload in map(WORKLOADS.__getitem__, _WORKLOADS):
            loads = {label: partial(_load, server, workload) for label, server in servers.items()}
            columns.append(in_turns(loads, workload.connections, _SECONDS))
            shares.append(_cpu_ms_a_request(servers["logs at `warn`"], workload))
    print_heading("requests/s", _WORKLOADS)
    for label in _STEPS:
        print_row(label, [f"{column[label].per_second:,.0f}" for column in columns])
    print()
    print_heading("CPU ms a request, with logs at `warn`", _WORKLOADS)
    for label in shares[0]:
        print_row(label, [f"{share[label]:.2f}" for share in shares])


def _load(server: Server, workload: Workload, connections: int, seconds: int) -> Measurement:
    return http_load(server.url + workload.path, *workload.request(), connections, seconds)


def _cpu_ms_a_request(server: Server, workload: Workload) -> dict[str, float]:
    worker = psutil.Process(server.workers(workload.model)[0]["pid"])
    processes = {"frontend": worker.parent(), "worker": worker}
    before = {label: sum(process.cpu_times()[:2]) for label, process in processes.items()}
    count = _load(server, workload, workload.connections, 3 * _SECONDS).per_second * 3 * _SECONDS
    return {label: 1000 * (sum(one.cpu_times()[:2]) - before[label]) / count for label, one in processes.items()}


if __name__ == "__main__":
    main()
