"""ModelInfer's messages, to and from the binary form of v2 that the worker speaks. Raw tensors are not decoded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envelopes._protocols.v2 import InferenceResponse
from envelopes._protocols.v2_framing import write_frame
from envelopes._server.grpc.typed_values import read_values, write_values
from envelopes._server.grpc.v2_protos import messages
from envelopes._tensors.datatypes import Misfit
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.raw import Buffer, write_raw
from envelopes._tensors.tensor import Parameters, trusted_tensor

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def framed(request: Any) -> tuple[bytes, Mapping[str, str]]:
    """The HTTP body and its headers. The worker checks the rest, in the same words as over HTTP."""
    contents = input_contents(request)
    document: dict[str, Any] = {
        "inputs": [
            {
                "name": tensor.name,
                "shape": list(tensor.shape),
                "datatype": tensor.datatype,
                "parameters": {**_read_parameters(tensor.parameters), "binary_data_size": len(raw)},
            }
            for tensor, raw in zip(request.inputs, contents)
        ],
        "parameters": {**_read_parameters(request.parameters), "binary_data_output": True},
    }
    # Triton's C++ client sends this with every call. It is no model's business, and a stream's end is always sent.
    document["parameters"].pop("triton_enable_empty_final_response", None)
    if request.id:
        document["id"] = request.id
    if request.outputs:
        document["outputs"] = [
            {"name": wanted.name, "parameters": {**_read_parameters(wanted.parameters), "binary_data": True}}
            for wanted in request.outputs
        ]
    return write_frame(document, contents)


def input_contents(request: Any) -> list[Buffer]:
    """Each input in the raw layout."""
    raw = list(request.raw_input_contents)
    if not raw:
        return [_typed_as_raw(tensor) for tensor in request.inputs]
    if len(raw) != len(request.inputs):
        raise RequestError(f"there are {len(request.inputs)} inputs, but {len(raw)} raw_input_contents")
    for tensor in request.inputs:
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise RequestError(f"input {quote(tensor.name)} has contents, which cannot go with raw_input_contents")
    return raw


def response_message(response: InferenceResponse, is_raw: bool) -> Any:
    """The protocol allows no mixture, so one output with no typed field, such as FP16, makes them all raw."""
    message = messages.ModelInferResponse(
        model_name=response.model_name, model_version=response.model_version, id=response.id
    )
    _write_parameters(message.parameters, response.outputs.parameters)
    is_raw = is_raw or any(tensor.datatype not in _CONTENTS_FIELDS for tensor in response.outputs.values())
    for tensor in response.outputs.values():
        output = message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if tensor.parameters:
            _write_parameters(output.parameters, tensor.parameters)
        if is_raw:
            message.raw_output_contents.append(bytes(write_raw(tensor)))
        else:
            write_values(getattr(output.contents, _CONTENTS_FIELDS[tensor.datatype]), tensor.numpy())
    return message


def _typed_as_raw(tensor: Any) -> Buffer:
    datatype = tensor.datatype.upper()
    field = _CONTENTS_FIELDS.get(datatype)
    try:
        for filled, _ in tensor.contents.ListFields():
            if field is None:
                raise Misfit(f"datatype {quote(tensor.datatype)} has no typed contents; use raw_input_contents")
            if filled.name != field:
                raise Misfit(f"{datatype} values go in {field}, not in {filled.name}")
        if field is None:
            return b""
        return write_raw(trusted_tensor(tensor.name, read_values(getattr(tensor.contents, field), datatype), datatype))
    except Misfit as problem:
        raise RequestError(f"input {quote(tensor.name)}: {problem}") from None


def _read_parameters(parameters: Any) -> dict[str, Any]:
    if not parameters:
        return {}
    return {key: value for key, one in parameters.items() for _, value in one.ListFields()}


def _write_parameters(field: Any, parameters: Parameters) -> None:
    for key, value in parameters.items():
        name = _PARAMETER_FIELDS.get(type(value))
        if type(value) is int and not -(2**63) <= value < 2**63:
            name = "uint64_param" if 0 < value < 2**64 else None
        setattr(field[key], name or "string_param", value if name else str(value))
