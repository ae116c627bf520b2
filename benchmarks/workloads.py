"""The requests that the benchmarks send, and the answers that they must get."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

IMAGE = (1, 3, 224, 224)


class Workload(NamedTuple):
    model: str  # echo returns its input, and mean the mean of its last two axes
    shape: tuple[int, ...]
    encoding: str  # json, binary or instances
    connections: int
    has_parameter: bool = False

    @property
    def array(self) -> Any:
        return np.random.default_rng(0).standard_normal(self.shape, "float32")

    @property
    def path(self) -> str:
        return f"/v1/models/{self.model}:predict" if self.encoding == "instances" else f"/v2/models/{self.model}/infer"

    def request(self) -> tuple[bytes, dict[str, str]]:
        array, as_json = self.array, {"Content-Type": "application/json"}
        described = {"name": "x", "shape": self.shape, "datatype": "FP32"}
        more = {"parameters": {"top_k": 3}} if self.has_parameter else {}
        if self.encoding == "instances":
            return json.dumps({"instances": array.tolist()}).encode(), as_json
        if self.encoding == "json":
            return json.dumps({"inputs": [{**described, "data": array.ravel().tolist()}], **more}).encode(), as_json
        head = json.dumps({"inputs": [{**described, "parameters": {"binary_data_size": array.nbytes}}], **more})
        headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
        return head.encode() + array.tobytes(), headers

    def check(self, values: Any) -> None:
        expected = self.array if self.model == "echo" else self.array.mean(axis=(-2, -1))
        np.testing.assert_allclose(np.ravel(values), expected.ravel(), atol=1e-5)


WORKLOADS = {
    "small-json": Workload("echo", (1, 16), "json", 32),
    "image-json": Workload("mean", IMAGE, "json", 4),
    "echo-json": Workload("echo", (32, 768), "json", 4),
    "image-binary": Workload("mean", IMAGE, "binary", 4),
    "image-instances": Workload("mean", IMAGE, "instances", 4),
}
