"""Requests a second and latency for the same work on each server, in one run."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Optional

import click
import grpc
import numpy as np
import requests
from tritonclient.grpc import service_pb2

from benchmarks.load import INFER_METHOD, Load, Measurement, grpc_load, http_load, in_turns
from benchmarks.servers import SERVERS, started
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row
from benchmarks.workloads import WORKLOADS, Workload

Results = Mapping[str, Mapping[str, Optional[Measurement]]]

# The encodings that a server does not have. The KServe peer's models are written for v2.
_NOT_SPOKEN = {
    "stock": ["binary"],
    "triton": ["instances"],
    "mlserver": ["binary", "instances"],
    "kserve": ["instances"],
}


@click.command(epilog="\b\n" + "\n".join(f"{name}: {meaning}" for name, meaning in SERVERS.items()))
@click.argument("servers", nargs=-1)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(WORKLOADS))
@click.option("--seconds", default=2, show_default=True, help="Of each of five rounds, after a warm-up of four.")
@click.option("--chart", type=click.Path(path_type=Path), help="Draws the table into this file.")
@click.option("--parameter", is_flag=True, help="Puts a parameter in each v2 request over HTTP.")
def main(
    servers: tuple[str, ...], workloads: tuple[str, ...], seconds: int, chart: Path | None, parameter: bool
) -> None:
    """Compares SERVERS, by default stock, floor, rows, tensors and native. NAME=URL is one that already runs."""
    if not shutil.which("wrk"):
        raise click.ClickException("the benchmark needs wrk; install it with your system's package manager")
    for server in servers:
        if server not in SERVERS and "=" not in server:
            raise click.BadParameter(f"{server} is not NAME=URL or one of {', '.join(SERVERS)}")
    results = _measure_all(servers or ("stock", "floor", "rows", "tensors", "native"), workloads, seconds, parameter)
    print_heading(LATENCY_CORNER, workloads)
    for name, row in results.items():
        print_row(name, [one or "–" for one in row.values()])
    _print_ratios(results)
    if chart:
        from benchmarks.chart import draw

        draw(results, chart)


def _measure_all(servers: tuple[str, ...], workloads: tuple[str, ...], seconds: int, has_parameter: bool) -> Results:
    urls = dict(server.partition("=")[::2] for server in servers)
    results: dict[str, dict[str, Measurement | None]] = {name: {} for name in urls}
    with contextlib.ExitStack() as stack:

        @cache
        def address(name: str, speaks_v1: bool) -> str:
            return urls[name] or stack.enter_context(started(name, speaks_v1))

        for key in workloads:
            click.echo(f"Measuring {key}", err=True)
            workload = WORKLOADS[key]._replace(has_parameter=has_parameter)
            is_v1 = workload.encoding == "instances"  # the stock envelopes speak one protocol each
            loads = {name: _checked_load(name, address(name, is_v1 and name == "stock"), workload) for name in urls}
            measured = in_turns({name: load for name, load in loads.items() if load}, workload.connections, seconds)
            for name, row in results.items():
                row[key] = measured.get(name)
    return results


def _checked_load(name: str, address: str, workload: Workload) -> Load | None:
    """None if the server lacks the workload's protocol. Any other failure, or a wrong answer, stops the benchmark."""
    if name.endswith("grpc"):
        if workload.encoding == "instances" or (workload.model, workload.encoding) == ("mean", "json"):
            return None
        return partial(grpc_load, address, checked_grpc_request(address, workload))
    if workload.encoding in _NOT_SPOKEN.get(name.lower(), ()):
        return None
    body, headers = workload.request()
    response = requests.post(address + workload.path, body, headers=headers, timeout=60)
    if not response.ok:
        raise click.ClickException(f"{name} answers {workload.path} with {response.status_code}: {response.text[:200]}")
    if name != "floor":
        workload.check(response.json().get("predictions") or response.json()["outputs"][0]["data"])
    return partial(http_load, address + workload.path, body, headers)


def checked_grpc_request(address: str, workload: Workload) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=workload.model, raw_input_contents=[workload.array.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=workload.shape)
    serialized: bytes = request.SerializeToString()
    with grpc.insecure_channel(address) as channel:
        response = service_pb2.ModelInferResponse.FromString(channel.unary_unary(INFER_METHOD)(serialized))
    workload.check(np.frombuffer(response.raw_output_contents[0], "float32"))
    return serialized


def _print_ratios(results: Results) -> None:
    print()
    for name, ours in results.items():
        for other in results if name in ("rows", "tensors", "native") else ():
            if other in ("stock", "floor", "unchecked", "java") or other not in SERVERS:
                pairs = [(key, one, results[other][key]) for key, one in ours.items()]
                ratios = [f"{key} {a.per_second / b.per_second:.2f}" for key, a, b in pairs if a and b]
                print(f"{name} / {other}: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
