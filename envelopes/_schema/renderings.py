"""A schema in the words of each protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DTYPES

PLATFORM = "pytorch_torchserve"
TENSORFLOW_TYPES = {
    **{datatype: f"DT_{datatype}" for datatype in DTYPES},
    **{"FP16": "DT_HALF", "BF16": "DT_BFLOAT16", "FP32": "DT_FLOAT", "FP64": "DT_DOUBLE", "BYTES": "DT_STRING"},
}

Specs = Sequence[TensorSpec]


def v2_metadata(inputs: Specs, outputs: Specs, name: str, versions: Sequence[str]) -> dict[str, Any]:
    return {
        "name": name,
        "versions": list(versions),
        "platform": PLATFORM,
        "inputs": [spec.to_json() for spec in inputs],
        "outputs": [spec.to_json() for spec in outputs],
    }


def signature_def(inputs: Specs, outputs: Specs) -> dict[str, Any]:
    def tensor_info(spec: TensorSpec) -> dict[str, Any]:
        dimensions = [{"size": str(size), "name": ""} for size in spec.shape]  # protobuf's JSON quotes an int64
        return {
            "dtype": TENSORFLOW_TYPES.get(spec.datatype, "DT_INVALID"),
            "tensor_shape": {"dim": dimensions, "unknown_rank": False},
            "name": f"{spec.name}:0",
        }

    return {
        "inputs": {spec.name: tensor_info(spec) for spec in inputs},
        "outputs": {spec.name: tensor_info(spec) for spec in outputs},
        "method_name": "tensorflow/serving/predict",
    }


def triton_config(inputs: Specs, outputs: Specs, name: str, max_batch_size: int) -> dict[str, Any]:
    """Triton leaves the batch axis out of `dims`, and has one only if every tensor does."""
    if not all(spec.shape[:1] == (-1,) for spec in (*inputs, *outputs)):
        max_batch_size = 0

    def entry(spec: TensorSpec) -> dict[str, Any]:
        dims = list(spec.shape[1:] if max_batch_size else spec.shape)
        data_type = "TYPE_INVALID" if spec.is_opaque else f"TYPE_{spec.datatype}".replace("BYTES", "STRING")
        described: dict[str, Any] = {"name": spec.name, "data_type": data_type, "dims": dims or [1]}
        return described if dims else {**described, "reshape": {"shape": []}}  # Triton's way to say "scalar"

    return {
        "name": name,
        "platform": PLATFORM,
        "max_batch_size": max_batch_size,
        "input": [entry(spec) for spec in inputs],
        "output": [entry(spec) for spec in outputs],
    }
