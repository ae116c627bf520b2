"""Embeds one sentence a request with all-MiniLM-L6-v2, packed by `envelopes pack`, with and without batching."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import requests
import torch
from support.gateway import gateway
from support.rig import SCRIPTS, free_ports, stop, torchserve, wait_for
from transformers import AutoModel, AutoTokenizer

import envelopes
from benchmarks.load import Load, Measurement, http_load, in_turns
from benchmarks.servers import MODELS
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXT = "An envelope is pure overhead, so a real model should hardly notice it."
_BATCH_SIZES = (1, 16)
_CONNECTIONS = 32
_SECONDS = 3
_ROUNDS = 9  # the gaps are small beside the drift of a shared machine


def main() -> None:
    names = {f"batch{size}": size for size in _BATCH_SIZES}
    with tempfile.TemporaryDirectory() as store:
        for name, size in names.items():
            flags = ["--name", name, "--batch-size", str(size), "--workers", "1", "--model-store", store]
            subprocess.run([SCRIPTS / "envelopes", "pack", _MODEL, *flags], check=True, capture_output=True)
        with contextlib.ExitStack() as stack:
            plain = stack.enter_context(torchserve({}, store=Path(store), wait=list(names), model_log="warn"))
            running = stack.enter_context(gateway(store))
            litserve = {name: stack.enter_context(_litserve(size)) for name, size in names.items()}
            routes: dict[str, Callable[[str], Load]] = {
                "transformers, with no server": lambda name: _in_process(names[name]),
                "native": partial(_over_http, running.url),
                "plain TorchServe": partial(_over_http, plain.url),
                "LitServe": lambda name: _over_litserve(litserve[name]),
            }
            columns = [
                in_turns({label: route(name) for label, route in routes.items()}, _CONNECTIONS, _SECONDS, _ROUNDS, 1)
                for name in names
            ]
    print_heading(LATENCY_CORNER, [f"`batchSize` {size}" for size in _BATCH_SIZES])
    for label in routes:
        print_row(label, [column[label] for column in columns])


def _in_process(batch_size: int) -> Load:
    """Full batches back to back, so a latency is one call's, with no queue."""
    torch.set_num_threads(1)  # as the workers have
    tokenizer, model = AutoTokenizer.from_pretrained(_MODEL), AutoModel.from_pretrained(_MODEL)

    @torch.inference_mode()
    def load(connections: int, seconds: int) -> Measurement:
        ends = [time.perf_counter()]
        while ends[-1] < ends[0] + seconds:
            tokens = tokenizer([_TEXT] * batch_size, padding=True, truncation=True, return_tensors="pt")
            summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            torch.nn.functional.normalize(summed)
            ends.append(time.perf_counter())
        latencies = np.diff(ends)
        return Measurement.of(batch_size / latencies.mean(), latencies)

    return load


def _over_http(url: str, model: str) -> Load:
    embedding = envelopes.Client(url).infer(model, {"text": [_TEXT]})["embedding"]
    np.testing.assert_allclose(np.linalg.norm(embedding), 1, 1e-4)
    body = json.dumps({"inputs": [{"name": "text", "shape": [1], "datatype": "BYTES", "data": [_TEXT]}]}).encode()
    return partial(http_load, f"{url}/v2/models/{model}/infer", body, {"Content-Type": "application/json"})


@contextlib.contextmanager
def _litserve(batch_size: int) -> Iterator[str]:
    (port,) = free_ports(1)
    command = [sys.executable, MODELS / "litserve_embedder.py", _MODEL, str(batch_size), str(port)]
    process = subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok, 180)
        yield f"http://127.0.0.1:{port}/predict"
    finally:
        stop(process)


def _over_litserve(url: str) -> Load:
    np.testing.assert_allclose(np.linalg.norm(requests.post(url, json={"text": _TEXT}, timeout=60).json()), 1, 1e-4)
    return partial(http_load, url, json.dumps({"text": _TEXT}).encode(), {"Content-Type": "application/json"})


if __name__ == "__main__":
    main()
