"""TensorFlow's TensorProto, to and from our tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from envelopes._engine.errors import too_large
from envelopes._schema.renderings import TENSORFLOW_TYPES
from envelopes._server.grpc.tfserving_protos import DATA_TYPES
from envelopes._server.grpc.typed_values import read_values, write_values
from envelopes._tensors.datatypes import DTYPES, MAX_RANK, Array, Misfit
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.raw import read_raw
from envelopes._tensors.tensor import Shape, Tensor, trusted_tensor

_DATATYPES = {DATA_TYPES[name]: datatype for datatype, name in TENSORFLOW_TYPES.items()}
_HALVES = ("FP16", "BF16")  # their field holds bit patterns
_VALUE_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32", "UINT8", "UINT16"), "int_val"),
    **dict.fromkeys(_HALVES, "half_val"),
    **{"BOOL": "bool_val", "INT64": "int64_val", "UINT32": "uint32_val", "UINT64": "uint64_val"},
    **{"FP32": "float_val", "FP64": "double_val", "BYTES": "string_val"},
}
# TensorFlow lets a short list of values stand for a tensor that repeats the last. Past this many repeats in a
# request it is refused, since memory must follow the bytes sent.
_MOST_REPEATS = 1 << 20


def read_inputs(protos: Mapping[str, Any], max_bytes: int) -> list[Tensor]:
    """In order of name, since a protobuf map has none of its own."""
    tensors, repeats_left = [], _MOST_REPEATS
    for name in sorted(protos):
        try:
            datatype, shape, array = _read_proto(protos[name])
            repeats = math.prod(shape) - array.size
            if repeats < 0 or (repeats and (protos[name].tensor_content or not array.size or repeats > repeats_left)):
                raise Misfit(f"its shape {quote(list(shape))} does not go with its {array.size:,} values")
            if repeats:
                repeats_left -= repeats
                if datatype == "BYTES" and repeats * len(array[-1]) > min(_MOST_REPEATS, max_bytes):
                    raise too_large(min(_MOST_REPEATS, max_bytes))
                array = np.concatenate([array, array[-1:].repeat(repeats)])
            tensors.append(trusted_tensor(name, array.reshape(shape), datatype))
        except ValueError as problem:  # a Misfit, or numpy's objection to an empty shape with vast sizes
            raise RequestError(f"input {quote(name)}: {problem}") from None
    return tensors


def write_output(proto: Any, tensor: Tensor, shape: Shape) -> None:
    """In the typed fields, as TF-Serving answers by default: its clients read `float_val` whatever they sent."""
    if tensor.datatype not in DTYPES:
        raise RequestError(f"output {quote(tensor.name)} is {tensor.datatype}, which TensorFlow lacks; use ModelInfer")
    proto.dtype = DATA_TYPES[TENSORFLOW_TYPES[tensor.datatype]]
    proto.tensor_shape.SetInParent()
    for size in shape:
        proto.tensor_shape.dim.add(size=size)
    array = tensor.numpy().view(np.uint16) if tensor.datatype in _HALVES else tensor.numpy()
    write_values(getattr(proto, _VALUE_FIELDS[tensor.datatype]), array)


def _read_proto(proto: Any) -> tuple[str, Shape, Array]:
    datatype = _DATATYPES.get(proto.dtype)
    if datatype is None:
        raise Misfit(f"its dtype, number {proto.dtype}, is not one of {', '.join(TENSORFLOW_TYPES.values())}")
    shape = tuple(dimension.size for dimension in proto.tensor_shape.dim)
    if proto.tensor_shape.unknown_rank or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Misfit(f"its shape must be known, with at most {MAX_RANK} dimensions, not {quote(list(shape))}")
    if content := proto.tensor_content:
        if datatype == "BYTES":
            raise Misfit("DT_STRING values go in string_val, not in tensor_content")
        return datatype, shape, read_raw(content, datatype, 0)
    values = getattr(proto, _VALUE_FIELDS[datatype])
    if datatype in _HALVES:
        return datatype, shape, read_values(values, "UINT16").view(DTYPES[datatype])
    return datatype, shape, read_values(values, datatype)
