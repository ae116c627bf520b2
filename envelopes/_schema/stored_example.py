"""A schema's example as an archive keeps it: each tensor's raw layout in base64, which is exact and compact."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Any

from envelopes._tensors.datatypes import DTYPES
from envelopes._tensors.raw import read_raw, write_raw
from envelopes._tensors.tensor import Tensor, trusted_tensor
from envelopes._tensors.values import decode_base64


def write_example(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {
            "name": tensor.name,
            "shape": tensor.shape,
            "datatype": tensor.datatype,
            "parameters": dict(tensor.parameters),
            "raw_base64": base64.b64encode(write_raw(tensor)).decode(),
        }
        for tensor in tensors.values()
    ]


def read_example(entries: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Raises ValueError, LookupError or TypeError for damaged entries."""
    return {entry["name"]: _read_tensor(entry) for entry in entries}


def _read_tensor(entry: dict[str, Any]) -> Tensor:
    name, shape, datatype = entry["name"], entry["shape"], entry["datatype"]
    if type(name) is not str or type(datatype) is not str or type(entry["raw_base64"]) is not str:
        raise TypeError("an example's name, datatype and data must be strings")
    raw = decode_base64(entry["raw_base64"])
    if datatype not in DTYPES:
        return Tensor(name, raw, shape, datatype)
    array = read_raw(raw, datatype, math.prod(shape)).reshape(shape)
    return trusted_tensor(name, array, datatype, dict(entry["parameters"]))
