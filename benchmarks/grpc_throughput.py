"""Requests a second over gRPC, small and large, on `envelopes serve` and its peers in one run.

The load comes from NVIDIA's perf_analyzer, whose own cost is far below that of a client in Python.
"""

from __future__ import annotations

import csv
import shlex
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.load import Measurement, grpc_load, in_turns
from benchmarks.servers import started
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row
from benchmarks.throughput import checked_grpc_request
from benchmarks.workloads import WORKLOADS, Workload

_WORKLOADS = {"small": WORKLOADS["small-json"], "echo": WORKLOADS["echo-json"], "image": WORKLOADS["image-binary"]}
_OURS = "native-grpc"


@click.command(help=f"{__doc__}\nPEERS are NAME=HOST:PORT, and already serve the models echo and mean.")
@click.argument("peers", nargs=-1)
@click.option("--perf-analyzer", default="perf_analyzer", show_default=True, help="The command that runs it.")
@click.option("--grpcio", is_flag=True, help="Sends the load with grpcio instead.")
@click.option("--rounds", default=3, show_default=True, help="Of about three seconds, for each server and workload.")
def main(peers: tuple[str, ...], perf_analyzer: str, grpcio: bool, rounds: int) -> None:
    results = {}
    with started(_OURS, declares_schema=True) as ours:
        addresses = dict([(_OURS, ours), *(peer.partition("=")[::2] for peer in peers)])
        for key, workload in _WORKLOADS.items():
            click.echo(f"Measuring {key}", err=True)
            loads = {}
            for name, address in addresses.items():
                request = checked_grpc_request(address, workload)
                analyzed = partial(_analyzed, shlex.split(perf_analyzer), address, workload)
                loads[name] = partial(grpc_load, address, request) if grpcio else analyzed
            results[key] = in_turns(loads, workload.connections, 3 if grpcio else 1, rounds, warm_up_rounds=1)
    print_heading(LATENCY_CORNER, list(results))
    for name in addresses:
        print_row(name, [measured[name] for measured in results.values()])
    for name in list(addresses)[1:]:
        ratios = [f"{key} {one[_OURS].per_second / one[name].per_second:.2f}" for key, one in results.items()]
        print(f"\n{_OURS} / {name}: {', '.join(ratios)}")


def _analyzed(command: list[str], address: str, workload: Workload, connections: int, seconds: int) -> Measurement:
    """perf_analyzer reports on three windows of `seconds` each. Where a model batches, it counts rows."""
    rows, shape = (workload.shape[0], workload.shape[1:]) if workload.model == "echo" else (1, workload.shape)
    flags = f"-i grpc -u {address} -m {workload.model} -b {rows} --shape x:{','.join(map(str, shape))}"
    flags += f" --concurrency-range {connections} -p {seconds}000 -s 999"
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.csv")
        subprocess.run([*command, *flags.split(), "-f", report], check=True, capture_output=True)
        (row,) = csv.DictReader(report.read_text().splitlines())
    latencies = float(row["p50 latency"]) / 1e3, float(row["p99 latency"]) / 1e3
    return Measurement(float(row["Inferences/Second"]) / rows, *latencies)


if __name__ == "__main__":
    main()
