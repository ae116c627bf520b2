"""A model's tensors as JSON Schema and as examples, in v2's form and in TF-Serving's."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._protocols import json_tensors, v2
from envelopes._schema.made_up import made_up_tensor
from envelopes._schema.schema import Schema, signatures
from envelopes._schema.spec import TensorSpec
from envelopes._server.openapi.parts import BOOLEAN, INTEGER, STRING, Json, array, record, shared
from envelopes._tensors.datatypes import DTYPES, FLOATS, INTEGER_RANGES
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.tensor import Tensor

# Swagger UI writes out every element of an array of fixed length, and stalls on a long one.
MOST_SHOWN = 4096

_SIZE = {**INTEGER, "minimum": 0}
_PARAMETERS = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
SHARED = {
    "Tensor": record(
        {
            "name": STRING,
            "shape": array(_SIZE),
            "datatype": {**STRING, "examples": list(DTYPES)},
            "data": {"type": "array", "description": "As many elements as the shape holds, in row-major order."},
        },
        parameters=_PARAMETERS,
    ),
    "TensorMetadata": record({"name": STRING, "datatype": STRING, "shape": array(INTEGER)}),
}


def v2_request(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Json:
    given = array(shared("Tensor"), minItems=1)
    if inputs:
        given = array({"anyOf": list(map(_v2_tensor, inputs))}, minItems=len(inputs), maxItems=len(inputs))
    wanted = record({"name": {"enum": [spec.name for spec in outputs]} if outputs else STRING})
    return record({"inputs": given}, id=STRING, parameters=_PARAMETERS, outputs=array(wanted))


def v2_response(outputs: Sequence[TensorSpec]) -> Json:
    """A model may give further outputs, and other shapes, than its schema says."""
    declared = [_v2_tensor(spec, is_output=True) for spec in outputs]
    found = array({"anyOf": [*declared, shared("Tensor")]})
    head = {"id": STRING, "model_name": STRING, "model_version": STRING}
    return record({**head, "outputs": found}, parameters=_PARAMETERS)


def tfserving_request(inputs: Sequence[TensorSpec]) -> Json:
    if not inputs:
        return {"anyOf": [record({"instances": array({}, minItems=1)}), record({"inputs": {}})]}
    return record({"inputs": {**record({spec.name: _nested(spec) for spec in inputs}), "additionalProperties": False}})


def _v2_tensor(spec: TensorSpec, is_output: bool = False) -> Json:
    rank = len(spec.shape)
    shape = {**array(_SIZE, minItems=rank, maxItems=rank), "examples": [[abs(size) for size in spec.shape]]}
    if rank and not is_output:
        shape["prefixItems"] = [_SIZE if size < 0 else {"const": size} for size in spec.shape]
    count = math.prod(spec.shape)
    is_counted = -1 not in spec.shape and count <= MOST_SHOWN and not is_output
    data = array(_element(spec.datatype), **({"minItems": count, "maxItems": count} if is_counted else {}))
    fields = {"name": {"const": spec.name}, "shape": shape, "datatype": {"const": spec.datatype}, "data": data}
    return {"title": f"{spec.name} {list(spec.shape)}", **record(fields, parameters=_PARAMETERS)}


def _nested(spec: TensorSpec) -> Json:
    nested = _element(spec.datatype)
    if spec.datatype == "BYTES":
        nested = {"anyOf": [nested, record({"b64": STRING})]}
    is_short = abs(math.prod(spec.shape)) <= MOST_SHOWN
    for size in reversed(spec.shape):
        least = {"minItems": size} if is_short else {}
        nested = array(nested) if size < 0 else array(nested, maxItems=size, **least)
    return nested


def _element(datatype: str) -> Json:
    if datatype in INTEGER_RANGES:
        least, most = INTEGER_RANGES[datatype]
        return {**INTEGER, "minimum": least, "maximum": most}
    if datatype in FLOATS:
        return {"type": ["number", "null"]}  # null stands for NaN
    return BOOLEAN if datatype == "BOOL" else STRING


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
