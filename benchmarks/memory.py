"""A request's peak memory in a real worker, and how that and its time grow with the job. Linux only."""

from __future__ import annotations

import gzip
import json
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import requests
from support.rig import Server, together, torchserve

from benchmarks.servers import MODELS, ROOMY
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import Workload

_MEGABYTE = 1e6
_BATCHES = (16, 160)
# Otherwise glibc serves a request from the memory that the last one freed, and the peak hides.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}

Case = tuple[str, str, bytes, dict[str, str], int]  # label, model, body, headers, callers


def main() -> None:
    mean, echo = {"handler": MODELS / "tensor_mean.py"}, {"handler": MODELS / "tensor_echo.py"}
    batched = {f"mean{size}": {**mean, "config": {"batchSize": size, "maxBatchDelay": 20_000}} for size in _BATCHES}
    models = {"mean": mean, "echo": echo, **batched}
    with torchserve(models, "auto", environment=_RETURN_FREED_MEMORY, decode_input_request="false", **ROOMY) as server:
        print_heading("Request", ["Status", "Sent, MB", "Peak, MB", "Peak / sent", "Worker's CPU, ms"])
        for case in _cases():
            _measure(server, *case)


def _cases() -> Iterator[Case]:
    for encoding in ("binary", "json", "instances"):
        for count in (1, 10, 100) if encoding == "binary" else (1, 10):
            yield (
                f"{encoding}, {count} × 3×224×224",
                "mean",
                *Workload("mean", (count, 3, 224, 224), encoding, 1).request(),
                1,
            )
    for count in (100, 1000):
        inputs = [{"name": f"x{n}", "shape": [256], "datatype": "FP32", "data": [1 / 3] * 256} for n in range(count)]
        yield f"json, {count} inputs, echoed", "echo", json.dumps({"inputs": inputs}).encode(), {}, 1
    for size in _BATCHES:
        yield (
            f"binary, batch of {size}",
            f"mean{size}",
            *Workload("mean", (1, 3, 128, 128), "binary", 1).request(),
            size,
        )
    yield "gzip that inflates to 10 GB", "mean", gzip.compress(bytes(10**7)) * 1000, {"Content-Encoding": "gzip"}, 1


def _measure(server: Server, label: str, model: str, body: bytes, headers: dict[str, str], callers: int) -> None:
    process = Path("/proc", str(server.workers(model)[0]["pid"]))
    send = partial(requests.post, f"{server.url}/predictions/{model}", body, headers=headers, timeout=120)
    together(*[send] * callers)  # loads the code that this kind of request needs
    _evict_last_request(server, model, callers)
    (process / "clear_refs").write_text("5")  # resets the peak
    before, cpu_before = _megabytes(process, "VmRSS"), _cpu_ms(process)
    (status,) = {response.status_code for response in together(*[send] * callers)}
    peak, sent = _megabytes(process, "VmHWM") - before, len(body) * callers / _MEGABYTE
    cpu_ms = _cpu_ms(process) - cpu_before
    print_row(label, [status, f"{sent:.1f}", f"{peak:.1f}", f"{peak / sent:.1f}", f"{cpu_ms:.0f}"])


def _evict_last_request(server: Server, model: str, callers: int) -> None:
    """TorchServe's worker holds a batch until it has read the next."""
    body, headers = Workload("mean", (1, 1, 2000), "json", 1).request()
    together(
        *[partial(requests.post, f"{server.url}/predictions/{model}", body, headers=headers, timeout=120)] * callers
    )
    time.sleep(0.2)


def _megabytes(process: Path, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", (process / "status").read_text())[0]) * 1024 / _MEGABYTE


def _cpu_ms(process: Path) -> float:
    return int((process / "schedstat").read_text().split()[0]) / 1e6


if __name__ == "__main__":
    main()
