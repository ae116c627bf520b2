"""Requests a second and latency for the same work on each server, in one run."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Optional

import click
import grpc
import numpy as np
import requests
from tritonclient.grpc import service_pb2

from benchmarks.load import INFER_METHOD, Measurement, grpc_load, http_load, median_round
from benchmarks.servers import SERVERS, started
from benchmarks.workloads import WORKLOADS, Workload

Results = Mapping[str, Mapping[str, Optional[Measurement]]]


@click.command(epilog="\b\n" + "\n".join(f"{name}: {meaning}" for name, meaning in SERVERS.items()))
@click.argument("servers", nargs=-1)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(WORKLOADS))
@click.option("--seconds", default=5, show_default=True, help="Of each of three rounds, after a warm-up of two.")
@click.option("--chart", type=click.Path(path_type=Path), help="Draws the table into this file.")
def main(servers: tuple[str, ...], workloads: tuple[str, ...], seconds: int, chart: Path | None) -> None:
    """Compares SERVERS, by default stock, floor, rows and tensors. NAME=URL is one that already runs."""
    if not shutil.which("wrk"):
        raise click.ClickException("the benchmark needs wrk; install it with your system's package manager")
    for server in servers:
        if server not in SERVERS and "=" not in server:
            raise click.BadParameter(f"{server} is not NAME=URL or one of {', '.join(SERVERS)}")
    print(f"| requests/s (p50, p99 in ms) | {' | '.join(workloads)} |\n|{' --- |' * (len(workloads) + 1)}")
    results = {}
    for server in servers or ("stock", "floor", "rows", "tensors"):
        name, _, url = server.partition("=")
        results[name] = _measure_all(name, url, workloads, seconds)
        print(f"| {name} | {' | '.join(str(results[name][one] or '–') for one in workloads)} |", flush=True)
    _print_ratios(results)
    if chart:
        from benchmarks.chart import draw

        draw(results, chart)


def _measure_all(name: str, url: str, workloads: tuple[str, ...], seconds: int) -> dict[str, Measurement | None]:
    # The stock envelopes speak one protocol each.
    v1 = [one for one in workloads if name == "stock" and WORKLOADS[one].encoding == "instances"]
    measured = {}
    for group in filter(None, ([one for one in workloads if one not in v1], v1)):
        with contextlib.nullcontext(url) if url else started(name, speaks_v1=group is v1) as address:
            measured.update({one: _measure(name, address, WORKLOADS[one], seconds) for one in group})
    return measured


def _measure(name: str, address: str, workload: Workload, seconds: int) -> Measurement | None:
    """None if the server cannot serve the workload; a wrong answer stops the benchmark."""
    if name.endswith("grpc"):
        if workload.encoding == "instances" or workload == WORKLOADS["image-json"]:
            return None
        load = partial(grpc_load, address, _checked_grpc_request(address, workload))
    else:
        body, headers = workload.request()
        response = requests.post(address + workload.path, body, headers=headers, timeout=60)
        if not response.ok:
            return None
        if name != "floor":
            workload.check(response.json().get("predictions") or response.json()["outputs"][0]["data"])
        load = partial(http_load, address + workload.path, body, headers)
    return median_round(load, workload.connections, seconds)


def _checked_grpc_request(address: str, workload: Workload) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=workload.model, raw_input_contents=[workload.array.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=workload.shape)
    serialized: bytes = request.SerializeToString()
    with grpc.insecure_channel(address) as channel:
        response = service_pb2.ModelInferResponse.FromString(channel.unary_unary(INFER_METHOD)(serialized))
    workload.check(np.frombuffer(response.raw_output_contents[0], "float32"))
    return serialized


def _print_ratios(results: Results) -> None:
    for name, ours in results.items():
        for other in results if name in ("rows", "tensors", "gateway") else ():
            if other in ("stock", "floor") or other not in SERVERS:
                pairs = [(key, one, results[other][key]) for key, one in ours.items()]
                ratios = [f"{key} {a.per_second / b.per_second:.2f}" for key, a, b in pairs if a and b]
                print(f"{name} / {other}: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
