"""Small gRPC requests on each engine, sent by NVIDIA's perf_analyzer, whose own cost is far below grpcio's."""

from __future__ import annotations

import contextlib
import csv
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
from support.rig import free_ports

from benchmarks.load import Measurement, in_turns
from benchmarks.servers import MODELS, started
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row

_CONNECTIONS = 32
_SECONDS = 1


@click.command(help=f"{__doc__} PEERS are NAME=HOST:PORT, and already serve the model echo.")
@click.argument("peers", nargs=-1)
@click.option("--perf-analyzer", default="perf_analyzer", show_default=True, help="The command that runs it.")
def main(peers: tuple[str, ...], perf_analyzer: str) -> None:
    with contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(started(name, declares_schema=True)) for name in ("native-grpc", "java-grpc")
        }
        addresses["grpcio alone"] = stack.enter_context(_bare_server())
        addresses.update(peer.partition("=")[::2] for peer in peers)
        loads = {name: partial(_load, shlex.split(perf_analyzer), address) for name, address in addresses.items()}
        measured = in_turns(loads, _CONNECTIONS, _SECONDS)
    print_heading(LATENCY_CORNER, ["small, over gRPC"])
    for name, measurement in measured.items():
        print_row(name, [measurement])
    print(f"\nnative / java: {measured['native-grpc'].per_second / measured['java-grpc'].per_second:.2f}")


@contextlib.contextmanager
def _bare_server() -> Iterator[str]:
    (port,) = free_ports(1)
    with subprocess.Popen([sys.executable, MODELS / "bare_grpc.py", str(port)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            assert process.stdout.readline()
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _load(command: list[str], address: str, connections: int, seconds: int) -> Measurement:
    """perf_analyzer reports on three windows of `seconds` each."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.csv")
        flags = f"-i grpc -u {address} -m echo --shape x:16 --concurrency-range {connections} -p {seconds}000 -s 999"
        subprocess.run([*command, *flags.split(), "-f", report], check=True, capture_output=True)
        (row,) = csv.DictReader(report.read_text().splitlines())
    return Measurement(
        float(row["Inferences/Second"]), float(row["p50 latency"]) / 1e3, float(row["p99 latency"]) / 1e3
    )


if __name__ == "__main__":
    main()
