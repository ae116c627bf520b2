"""Embeds one sentence a request with all-MiniLM-L6-v2, packed by `envelopes pack`, with and without batching."""

from __future__ import annotations

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from support.gateway import gateway
from support.rig import SCRIPTS, torchserve
from tritonclient.grpc import service_pb2

import envelopes
from benchmarks.load import Measurement, grpc_load, http_load, median_round

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXT = "An envelope is pure overhead, so a real model should hardly notice it."
_BATCH_SIZES = (1, 16)
_CONNECTIONS = 32


def main() -> None:
    print(f"| requests/s (p50, p99 in ms) | {' | '.join(f'batchSize {size}' for size in _BATCH_SIZES)} |")
    print(f"|{' --- |' * (len(_BATCH_SIZES) + 1)}")
    with tempfile.TemporaryDirectory() as store:
        for size in _BATCH_SIZES:
            flags = ["--name", f"batch{size}", "--batch-size", str(size), "--workers", "1", "--model-store", store]
            subprocess.run([SCRIPTS / "envelopes", "pack", _MODEL, *flags], check=True, capture_output=True)
        names = [f"batch{size}" for size in _BATCH_SIZES]
        with torchserve({}, store=Path(store), wait=names, model_log="warn") as server:
            _print_row("plain TorchServe", [_over_http(server.url, name) for name in names])
        with gateway(store) as running:
            _print_row("gateway", [_over_http(running.url, name) for name in names])
            _print_row("gateway-grpc", [_over_grpc(running.grpc, name) for name in names])


def _over_http(url: str, model: str) -> Measurement:
    np.testing.assert_allclose(
        np.linalg.norm(envelopes.Client(url).infer(model, {"text": [_TEXT]})["embedding"]), 1, 1e-4
    )
    body = json.dumps({"inputs": [{"name": "text", "shape": [1], "datatype": "BYTES", "data": [_TEXT]}]}).encode()
    return median_round(
        partial(http_load, f"{url}/v2/models/{model}/infer", body, {"Content-Type": "application/json"}), _CONNECTIONS
    )


def _over_grpc(address: str, model: str) -> Measurement:
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name="text", datatype="BYTES", shape=[1]).contents.bytes_contents.append(_TEXT.encode())
    return median_round(partial(grpc_load, address, request.SerializeToString()), _CONNECTIONS)


def _print_row(label: str, measurements: list[Measurement]) -> None:
    print(f"| {label} | {' | '.join(map(str, measurements))} |", flush=True)


if __name__ == "__main__":
    main()
