"""The servers that the benchmark compares. Each has the models `echo` and `mean`, with one worker each."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.gateway import gateway
from support.rig import archive, torchserve

MODELS = Path(__file__).parent / "models"
BATCHED = {"batchSize": 16, "maxBatchDelay": 1}
SERVERS = {
    "stock": "TorchServe's kservev2 envelope (kserve for instances), unbatched since it fails in a batch",
    "floor": "a handler that parses nothing: the most that any envelope could reach",
    "unchecked": "a handler that calls simdjson and orjson itself, and checks nothing",
    "rows": "this envelope, with the same handlers as stock",
    "tensors": "this envelope, with tensor handlers",
    "native": "envelopes serve over HTTP, with tensor handlers",
    "native-grpc": "the same over gRPC, where every tensor is raw",
    "java": "envelopes serve --engine torchserve over HTTP, with tensor handlers",
    "java-grpc": "the same over gRPC",
}
ROOMY = {"max_request_size": 1 << 28, "max_response_size": 1 << 28, "job_queue_size": 1000}
_UNDECODED = {**ROOMY, "decode_input_request": "false"}


def _models(echo: str, mean: str, echo_config: Any = BATCHED) -> dict[str, Any]:
    return {"echo": {"handler": MODELS / echo, "config": echo_config}, "mean": {"handler": MODELS / mean}}


TENSOR_MODELS = _models("tensor_echo.py", "tensor_mean.py")


@contextlib.contextmanager
def started(name: str, speaks_v1: bool = False, declares_schema: bool = False) -> Iterator[str]:
    """Yields the URL, or the gRPC address."""
    if name.startswith(("native", "java")):
        with tempfile.TemporaryDirectory() as store:
            for model, keywords in TENSOR_MODELS.items():
                config = {**keywords.get("config", {}), "minWorkers": 1, "maxWorkers": 1}
                if declares_schema:  # perf_analyzer makes its requests from it
                    tensors = [{"name": "x", "datatype": "FP32", "shape": [-1] * (2 if model == "echo" else 4)}]
                    config["envelope"] = {"inputs": tensors}
                archive(store, model, keywords["handler"], config)
            with gateway(store, "--engine", "native" if name.startswith("native") else "torchserve") as running:
                yield running.grpc if name.endswith("grpc") else running.url
        return
    rows = ("row_handlers:echo", "row_handlers:mean")
    models, envelope, properties = {
        "stock": (_models(*rows, None), "kserve" if speaks_v1 else "kservev2", ROOMY),
        "floor": (_models("row_handlers:nothing", "row_handlers:nothing"), None, _UNDECODED),
        "unchecked": (_models("unchecked:echo", "unchecked:mean"), None, _UNDECODED),
        "rows": (_models(*rows), "auto", _UNDECODED),
        "tensors": (TENSOR_MODELS, "auto", _UNDECODED),
    }[name]
    with torchserve(models, envelope, model_log="warn", **properties) as server:
        yield server.url
