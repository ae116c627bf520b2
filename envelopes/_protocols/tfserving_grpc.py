"""TF-Serving's `PredictRequest` and `PredictResponse`. A handler sees the inputs as v2's, in order of name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from envelopes._protocols import v2_grpc
from envelopes._protocols.model import Model
from envelopes._protocols.protobuf import messages, only_fields, parsed, read_values, write_values
from envelopes._schema.renderings import TENSORFLOW_TYPES
from envelopes._tensors.datatypes import DTYPES, MAX_RANK, Array, Misfit
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.limits import check_input_count, check_row_count
from envelopes._tensors.messages import EMPTY, Message, Request
from envelopes._tensors.raw import Buffer, read_raw, write_raw
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Outputs, Shape, Tensor, trusted_tensor

NAME = "tfserving_grpc"

_MODEL_SPEC = 1  # the field's number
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


class Answer(v2_grpc.Answer):
    """The response lacks its `model_spec`, which the server adds."""

    __slots__ = ()

    def piece(self, outputs: Outputs[Tensor]) -> bytes:
        response = messages().PredictResponse()
        for tensor in self._chosen(outputs):
            shape, spec = self._shape(tensor), self.model.gives.by_name.get(tensor.name)
            # v2 gives a scalar the shape [1]; TensorFlow's clients expect what the signature says.
            is_scalar = shape == (1,) and spec is not None and not spec.shape
            write_output(response.outputs[tensor.name], tensor, () if is_scalar else shape)
        return bytes(response.SerializeToString())


def model_spec(parts: Sequence[Buffer]) -> Any:
    """All that the server reads of a request."""
    return parsed(messages().PredictRequest, only_fields(parts, [_MODEL_SPEC])[0]).model_spec


def parse(message: Message, model: Model) -> Request:
    found = v2_grpc.read(*translate(message.body, model.settings), model)
    return Request(found.inputs, found.parameters, Answer(model, message.id, found.wanted, False))


def translate(body: Buffer, limits: Settings) -> tuple[dict[str, Any], list[Buffer]]:
    """As `v2_grpc.translate`."""
    request = parsed(messages().PredictRequest, body)
    if not request.inputs:
        raise RequestError("a PredictRequest needs one or more inputs")
    inputs = read_inputs(request.inputs, limits)
    contents = [write_raw(tensor) for tensor in inputs]
    document: dict[str, Any] = {
        "inputs": [v2_grpc.entry(one.name, one.datatype, one.shape, raw, EMPTY) for one, raw in zip(inputs, contents)],
        "parameters": {"binary_data_output": True},
    }
    if request.output_filter:
        document["outputs"] = [{"name": name, "parameters": {"binary_data": True}} for name in request.output_filter]
    return document, contents


def read_inputs(protos: Mapping[str, Any], limits: Settings) -> list[Tensor]:
    check_input_count(len(protos), limits)
    tensors, repeats_left = [], _MOST_REPEATS
    for name in sorted(protos):
        check_row_count(len(protos[name].string_val), limits)
        try:
            datatype, shape, array, is_whole = _read_proto(protos[name])
            repeats = math.prod(shape) - array.size
            if repeats < 0 or (repeats and (is_whole or not array.size or repeats > repeats_left)):
                raise Misfit(f"its shape {quote(list(shape))} does not go with its {array.size:,} values")
            if repeats:
                repeats_left -= repeats * (max(1, len(array[-1])) if datatype == "BYTES" else 1)
                array = np.concatenate([array, array[-1:].repeat(repeats)])
            tensors.append(trusted_tensor(name, array.reshape(shape), datatype))
        except ValueError as problem:  # a Misfit, or numpy's objection to an empty shape with vast sizes
            raise RequestError(f"input {quote(name)}: {problem}") from None
        if repeats_left < 0:
            raise LimitError(f"the length of the text that input {quote(name)} repeats", None, _MOST_REPEATS)
    return tensors


def write_output(proto: Any, tensor: Tensor, shape: Shape) -> None:
    """In the typed fields, as TF-Serving answers by default: its clients read `float_val` whatever they sent."""
    if tensor.datatype not in DTYPES:
        raise RequestError(f"output {quote(tensor.name)} is {tensor.datatype}, which TensorFlow lacks; use ModelInfer")
    proto.dtype = TENSORFLOW_TYPES[tensor.datatype]
    proto.tensor_shape.SetInParent()
    for size in shape:
        proto.tensor_shape.dim.add(size=size)
    array = tensor.numpy().view(np.uint16) if tensor.datatype in _HALVES else tensor.numpy()
    write_values(proto, _VALUE_FIELDS[tensor.datatype], array)


def _read_proto(proto: Any) -> tuple[str, Shape, Array, bool]:
    """With whether the values are `tensor_content`, which must hold them all."""
    datatype = _datatypes().get(proto.dtype)
    if datatype is None:
        raise Misfit(f"its dtype, number {proto.dtype}, is not one of {', '.join(TENSORFLOW_TYPES.values())}")
    shape = tuple(dimension.size for dimension in proto.tensor_shape.dim[: MAX_RANK + 1])
    if proto.tensor_shape.unknown_rank or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Misfit(f"its shape must be known, with at most {MAX_RANK} dimensions, not {quote(list(shape))}")
    if content := proto.tensor_content:
        if datatype == "BYTES":
            raise Misfit("DT_STRING values go in string_val, not in tensor_content")
        return datatype, shape, read_raw(bytearray(content), datatype, 0), True
    values = getattr(proto, _VALUE_FIELDS[datatype])
    if datatype in _HALVES:
        return datatype, shape, read_values(values, "UINT16").view(DTYPES[datatype]), False
    return datatype, shape, read_values(values, datatype), False


@cache
def _datatypes() -> dict[int, str]:
    numbers = messages().pool.FindEnumTypeByName("tensorflow.DataType").values_by_name
    return {numbers[name].number: datatype for datatype, name in TENSORFLOW_TYPES.items()}
