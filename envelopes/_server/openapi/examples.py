"""A request that a model takes: its own example, or else one made up from its schema."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._protocols import json_tensors, v2
from envelopes._schema.made_up import made_up_tensor
from envelopes._schema.schema import Schema, signatures
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.tensor import Tensor


def example_inputs(schema: Schema, most: int) -> list[Tensor]:
    """Empty if there is none of at most `most` numbers and bytes that JSON can carry. With no schema, a guess."""
    if not schema.inputs:
        return [Tensor("x", np.ones((1, 3), "float32"))]
    if any(spec.is_opaque for spec in schema.inputs):
        return []
    own = list(schema.example.values())
    if own and _size(own) <= most:
        return own
    if sum(abs(math.prod(spec.shape)) for spec in schema.inputs) > most:
        return []
    return [made_up_tensor(spec, signatures(schema)[0]) for spec in schema.inputs]


def v2_example(tensors: Sequence[Tensor]) -> Any:
    return json.loads(v2.write_request(tensors, binary=False)[0])


def tfserving_example(tensors: Sequence[Tensor]) -> Mapping[str, Any]:
    columns = {tensor.name: json_tensors.nested(tensor) for tensor in tensors}
    return {"inputs": json.loads(write_json(columns))}


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(one.size + (sum(map(len, one.numpy().flat)) if one.datatype == "BYTES" else 0) for one in tensors)
