"""KServe v2 in protobuf: `ModelInferRequest` and `ModelInferResponse`.

A request is put in the terms of v2's binary form, and read by `v2`. So it has the same rules and errors as over HTTP.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from envelopes._protocols import v2
from envelopes._protocols.layouts import MAX_RAW_BYTES, Codec, Spec, Split, Writer, byte_count
from envelopes._protocols.model import Model
from envelopes._protocols.protobuf import (
    SKIMMED_FROM,
    field,
    field_start,
    last_field,
    messages,
    only_fields,
    parsed,
    read_values,
    without_field,
    write_values,
)
from envelopes._protocols.v2_tensors import BinarySection
from envelopes._tensors.datatypes import MAX_RANK, Array, Misfit
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.limits import check_input_count, check_row_count
from envelopes._tensors.messages import Message, Reply, Request
from envelopes._tensors.raw import Buffer, write_raw
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Outputs, Parameters, Shape, Tensor, trusted_tensor

NAME, STREAM_NAME = "v2_grpc", "v2_grpc_stream"
# Tells the server a reply or a piece that is in protobuf from a handler's own bytes.
MEDIA_TYPE = "application/vnd.envelopes.protobuf"
HEADERS: Mapping[str, str] = {"content-type": MEDIA_TYPE}

_ID, _PARAMETERS, _OUTPUTS, _RAW_OUTPUT, _RAW_INPUT = 3, 4, 5, 6, 7  # the numbers of fields
_ROUTING_FIELDS = frozenset({1, 2, _ID, _PARAMETERS})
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
_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_MOST_CACHED = 1024


class Routing(NamedTuple):
    """All that the server reads of a request."""

    name: str
    version: str
    id: str = ""
    is_raw: bool = False
    sequence_id: str = ""
    sequence_start: bool = False
    sequence_end: bool = False


class Answer:
    """Writes the response to one request, or the pieces of its stream."""

    __slots__ = ("id", "is_raw", "is_streamed", "model", "wanted")
    media_type = MEDIA_TYPE

    def __init__(
        self, model: Model, id: str, wanted: Sequence[v2.WantedOutput], is_raw: bool, is_streamed: bool = False
    ) -> None:
        self.model = model
        self.id = id
        self.wanted = wanted
        self.is_raw = is_raw
        self.is_streamed = is_streamed

    def for_id(self, id: str) -> Answer:
        return Answer(self.model, id, self.wanted, self.is_raw, self.is_streamed)

    def render(self, outputs: Outputs[Tensor]) -> Reply:
        return Reply(self.piece(outputs), HEADERS)

    def piece(self, outputs: Outputs[Tensor]) -> bytes:
        """The protocol allows no mixture, so one output with no typed field, such as FP16, makes them all raw."""
        tensors, model = self._chosen(outputs), self.model
        parts: list[Buffer] = [_names(model.name, model.version), field(_ID, self.id.encode())]
        if outputs.parameters:
            parts.append(_with_parameters(messages().ModelInferResponse(), outputs.parameters).SerializeToString())
        is_raw = self.is_raw or any(tensor.datatype not in _CONTENTS_FIELDS for tensor in tensors)
        for tensor in tensors:
            if is_raw and not tensor.parameters:
                parts.append(_plain_output(tensor.name, tensor.datatype, self._shape(tensor)))
                continue
            output = _with_parameters(_output(tensor.name, tensor.datatype, self._shape(tensor)), tensor.parameters)
            if not is_raw:
                write_values(output.contents, _CONTENTS_FIELDS[tensor.datatype], tensor.numpy())
            parts.append(field(_OUTPUTS, output.SerializeToString()))
        for tensor in tensors if is_raw else ():
            raw = write_raw(tensor)
            parts += field_start(_RAW_OUTPUT, len(raw)), raw
        return b"".join(parts)

    def end(self, notes: Mapping[str, Tensor]) -> bytes:
        return b""

    def _chosen(self, outputs: Outputs[Tensor]) -> list[Tensor]:
        return [v2.wanted_tensor(outputs, one) for one in self.wanted] or list(outputs.values())

    def _shape(self, tensor: Tensor) -> Shape:
        return tensor.shape if tensor.shape and not self.model.settings.stock else (tensor.size,)


class _Contents(BinarySection):
    """A binary section in which each tensor has a buffer of its own."""

    def __init__(self, contents: Sequence[Buffer]) -> None:
        super().__init__(None)
        self._contents = iter(contents)

    def take(self, size: Any) -> memoryview:
        return memoryview(next(self._contents))


def routing(parts: Sequence[Buffer], size: int) -> Routing:
    others: Collection[int] = ()
    if size < SKIMMED_FROM:
        head = b"".join(parts)
    elif found := last_field(parts[0], size, _RAW_INPUT):
        head, others = found[0], (_RAW_INPUT,)
    else:
        head, others = only_fields(parts, _ROUTING_FIELDS)
    request = parsed(messages().ModelInferRequest, head)
    is_raw = _RAW_INPUT in others or bool(request.raw_input_contents)
    if b"sequence_" not in head:
        fields = request.model_name, request.model_version, request.id, is_raw, "", False, False
        return tuple.__new__(Routing, fields)  # twice as quick
    given = _read_parameters({name: request.parameters[name] for name in _SEQUENCE_PARAMETERS})
    sequence_id, start, end = map(given.get, _SEQUENCE_PARAMETERS)
    sequence = str(sequence_id or ""), start is True, end is True  # to Triton, 0 is no id
    return Routing(request.model_name, request.model_version, request.id, is_raw, *sequence)


def parse(message: Message, model: Model, is_streamed: bool = False) -> Request:
    request, raw = _taken_apart(message.body)
    found = read(*_in_binary_form(request, raw, model.settings), model)
    answer = Answer(model, request.id or message.id, found.wanted, bool(raw), is_streamed)
    return Request(found.inputs, found.parameters, answer)


def parse_streamed(message: Message, model: Model) -> Request:
    return parse(message, model, True)


def translate(body: Buffer, limits: Settings) -> tuple[dict[str, Any], list[Buffer]]:
    """The request in v2's binary form: its JSON document, and each input's bytes."""
    return _in_binary_form(*_taken_apart(body), limits)


def read(document: dict[str, Any], contents: Sequence[Buffer], model: Model) -> v2.InferenceRequest:
    return v2.read_for(model, document, _Contents(contents))


def entry(name: str, datatype: str, shape: Sequence[int], raw: Buffer, parameters: Parameters) -> dict[str, Any]:
    """An input as the JSON of v2's binary form describes it."""
    if len(shape) > MAX_RANK:
        raise RequestError(f"input {quote(name)}: its shape has {len(shape)} dimensions, and the most is {MAX_RANK}")
    parameters = {**parameters, "binary_data_size": len(raw)}
    return {"name": name, "datatype": datatype, "shape": list(shape), "parameters": parameters}


def streamed(response: Buffer, is_last: bool, error: str = "") -> list[Buffer]:
    """The parts of the `ModelStreamInferResponse` that holds a response."""
    mark = _final_mark(is_last)
    start = field_start(2, len(response) + len(mark))
    return [field(1, error.encode()) + start if error else start, response, mark]


def _taken_apart(body: Buffer) -> tuple[Any, list[Buffer]]:
    """The request without its raw contents, and those in memory that is aligned and that a handler may write to."""
    if len(body) < SKIMMED_FROM:
        request = parsed(messages().ModelInferRequest, body)
        raw: list[Buffer] = list(map(bytearray, request.raw_input_contents))
        request.ClearField("raw_input_contents")
        return request, raw
    rest, views = without_field(body, _RAW_INPUT)
    raw = [view if not view.readonly and _is_aligned(view) else bytearray(view) for view in views]
    return parsed(messages().ModelInferRequest, rest), raw


def _is_aligned(view: memoryview) -> bool:
    return np.frombuffer(view, np.uint64, len(view) // 8).flags.aligned and len(view) >= 8


def _in_binary_form(request: Any, raw: list[Buffer], limits: Settings) -> tuple[dict[str, Any], list[Buffer]]:
    inputs = request.inputs
    check_input_count(len(inputs), limits)
    if not raw:
        raw = [_typed_as_raw(tensor, limits) for tensor in inputs]
    elif len(raw) != len(inputs):
        raise RequestError(f"there are {len(inputs)} inputs, but {len(raw)} raw_input_contents")
    else:
        for tensor in inputs:
            if tensor.HasField("contents") and tensor.contents.ListFields():
                raise RequestError(f"input {quote(tensor.name)} has contents, which cannot go with raw_input_contents")
    document: dict[str, Any] = {
        "inputs": [
            entry(tensor.name, tensor.datatype, tensor.shape, buffer, _read_parameters(tensor.parameters))
            for tensor, buffer in zip(inputs, raw)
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
    return document, raw


def _typed_as_raw(tensor: Any, limits: Settings) -> Buffer:
    datatype = tensor.datatype.upper()
    name = _CONTENTS_FIELDS.get(datatype)
    try:
        for filled, _ in tensor.contents.ListFields():
            if name is None:
                raise Misfit(f"datatype {quote(tensor.datatype)} has no typed contents; use raw_input_contents")
            if filled.name != name:
                raise Misfit(f"{datatype} values go in {name}, not in {filled.name}")
        if name is None:
            return b""
        values = getattr(tensor.contents, name)
        if datatype == "BYTES":
            check_row_count(len(values), limits)
        return write_raw(trusted_tensor(tensor.name, read_values(values, datatype), datatype))
    except Misfit as problem:
        raise RequestError(f"input {quote(tensor.name)}: {problem}") from None


def _read_parameters(parameters: Any) -> dict[str, Any]:
    """In order of name, since a protobuf map has none of its own."""
    return {key: value for key in sorted(parameters) for _, value in parameters[key].ListFields()}


def _with_parameters(message: Any, parameters: Parameters) -> Any:
    for key, value in parameters.items():
        value = value.item() if isinstance(value, np.generic) else value
        name = _PARAMETER_FIELDS.get(type(value))
        if type(value) is int and not -(2**63) <= value < 2**63:
            name = "uint64_param" if 0 < value < 2**64 else None
        setattr(message.parameters[key], name or "string_param", value if name else str(value))
    return message


def _output(name: str, datatype: str, shape: Shape) -> Any:
    return messages().ModelInferResponse.InferOutputTensor(name=name, datatype=datatype, shape=shape)


@lru_cache(maxsize=_MOST_CACHED)
def _plain_output(name: str, datatype: str, shape: Shape) -> bytes:
    return field(_OUTPUTS, _output(name, datatype, shape).SerializeToString())


@lru_cache(maxsize=_MOST_CACHED)
def _names(name: str, version: str) -> bytes:
    return bytes(messages().ModelInferResponse(model_name=name, model_version=version).SerializeToString())


@lru_cache(maxsize=2)
def _final_mark(is_last: bool) -> bytes:
    response = _with_parameters(messages().ModelInferResponse(), {"triton_final_response": is_last})
    return bytes(response.SerializeToString())


def _split(body: Any, headers: Mapping[str, str]) -> Split | None:
    size = len(body)
    try:
        if size < SKIMMED_FROM:
            request, raw = _taken_apart(body)
        elif size <= MAX_RAW_BYTES and (found := last_field(body, size, _RAW_INPUT)):
            request, raw = parsed(messages().ModelInferRequest, found[0]), [memoryview(body)[found[1] :]]
        else:
            return None
    except RequestError:
        return None
    id = request.id
    request.ClearField("id")
    return (request.SerializeToString(), id, raw) if raw else None


def _declared(head: bytes) -> list[Spec]:
    inputs = messages().ModelInferRequest.FromString(head).inputs
    return [(one.name, one.datatype, tuple(one.shape)) for one in inputs]


def _writer(answer: Answer, outputs: Sequence[Spec], model: Model) -> Writer:
    names, described = _names(model.name, model.version), b"".join(_plain_output(*spec) for spec in outputs)
    starts = [field_start(_RAW_OUTPUT, byte_count(spec)) for spec in outputs]

    def write(id: str, arrays: list[Array]) -> Reply:
        parts: list[Any] = [names, field(_ID, id.encode()), described]
        for start, array in zip(starts, arrays):
            parts += start, array.view(np.uint8)
        return Reply(b"".join(parts), HEADERS)

    return write


CODEC = Codec(_split, _declared, _writer)
