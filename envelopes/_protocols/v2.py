"""KServe v2 inference requests and responses, for servers and for clients."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import read_frame, write_frame
from envelopes._protocols.v2_tensors import (
    ENTRY_KEYS,
    NO_BINARY,
    UNLIMITED,
    BinarySection,
    read_parameters,
    read_tensor,
    refuse_shared_memory,
    write_tensor,
)
from envelopes._tensors.datatypes import DTYPES, FLOATS, Misfit, bytes_array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.json_writer import write_json_with_nan
from envelopes._tensors.limits import check_input_count
from envelopes._tensors.messages import EMPTY, JSON_HEADERS, Message
from envelopes._tensors.raw import Buffer
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Outputs, Parameters, Tensor, trusted_tensor


class WantedOutput(NamedTuple):
    name: str
    binary: bool
    classification: int = 0


class InferenceRequest(NamedTuple):
    id: str | None
    inputs: dict[str, Tensor]
    extra_keys: Mapping[str, Mapping[str, Any]]  # by input
    parameters: Parameters
    wanted: Sequence[WantedOutput]  # empty: all of them
    binary_output: bool


class InferenceResponse(NamedTuple):
    id: str | None
    model_name: str
    model_version: str | None
    outputs: Outputs[Tensor]


def read_request(
    document: Any, binary: BinarySection, limits: Settings, opaque: Collection[str] = ()
) -> InferenceRequest:
    entries = document.get("inputs") if type(document) is dict else None
    if type(entries) is not list or not entries:
        raise RequestError('a v2 request is a JSON object whose "inputs" is a list of one or more tensors')
    if len(entries) > 1:
        check_input_count(len(entries), limits)
    request_id = document.get("id")
    if request_id is not None and type(request_id) is not str:
        raise RequestError(f"id must be a string, not {quote(detached(request_id))}")
    parameters: Any = NO_PARAMETERS
    binary_output = False
    wanted: Sequence[WantedOutput] = ()
    if len(document) > 1:
        try:
            if document.get("parameters") is not None:
                parameters = read_parameters(document["parameters"])
                binary_output = _switch(parameters, "binary_data_output", False)
            if document.get("outputs") is not None:
                wanted = _read_wanted(document["outputs"], binary_output)
        except Misfit as problem:
            raise RequestError(str(problem)) from None
    inputs = _read_tensors(entries, "input", binary, limits, opaque)
    extra_keys: Any = EMPTY
    for entry in entries:
        if not ENTRY_KEYS.issuperset(entry):
            extra_keys = {one["name"]: _extra_keys(one) for one in entries}
            break
    return InferenceRequest(request_id or None, inputs, extra_keys, parameters, wanted, binary_output)


def read_for(model: Model, document: Any, binary: BinarySection) -> InferenceRequest:
    """A request states its datatypes, so they must be the schema's. A table's are only pandas' choice."""
    specs = model.takes.specs
    found = read_request(document, binary, model.settings, [spec.datatype for spec in specs if spec.is_opaque])
    for spec in () if model.takes.follows_pandas else specs:
        tensor = found.inputs.get(spec.name)
        if tensor is not None and tensor.datatype != spec.datatype:
            raise RequestError(f"input {quote(spec.name)} is {tensor.datatype}; the model expects {spec}")
    return found


def wanted_tensor(outputs: Outputs[Tensor], wanted: WantedOutput) -> Tensor:
    if wanted.name not in outputs:
        raise RequestError(f"output {quote(wanted.name)} is unknown; the model gave {quote(list(outputs))}")
    tensor = outputs[wanted.name]
    return _top_classes(tensor, wanted.classification) if wanted.classification else tensor


def write_response(
    head: dict[str, Any],
    outputs: Iterable[tuple[Tensor, bool]],
    parameters: Parameters = NO_PARAMETERS,
    *,
    stock: bool = False,
    sagemaker: bool = False,
    nan_literals: bool = False,
) -> tuple[bytes, Mapping[str, str]]:
    """`head` has the id and the model's name and version, and is added to.

    Each output comes with whether to send it in binary.
    """
    binary: list[Buffer] = []
    entries = []
    for tensor, is_binary in outputs:
        entry = write_tensor(tensor, binary if is_binary else None, stock)
        if stock or not tensor.shape:
            entry["shape"] = [tensor.size]
        entries.append(entry)
    if parameters:
        head["parameters"] = dict(parameters)
    head["outputs"] = entries
    if nan_literals and not binary:
        return write_json_with_nan(head), JSON_HEADERS
    return write_frame(head, binary, sagemaker)


def write_request(
    inputs: Iterable[Tensor],
    *,
    binary: bool,
    request_id: str | None = None,
    parameters: Parameters = NO_PARAMETERS,
    outputs: Iterable[str] = (),
) -> tuple[bytes, Mapping[str, str]]:
    """The body and its headers. With `binary`, the response is asked for in binary too."""
    section: list[Buffer] = []
    document: dict[str, Any] = {"inputs": [write_tensor(tensor, section if binary else None) for tensor in inputs]}
    if request_id:
        document["id"] = request_id
    if binary:
        parameters = {**parameters, "binary_data_output": True}
    if parameters:
        document["parameters"] = dict(parameters)
    # Triton ignores binary_data_output once outputs are listed.
    wanted = [{"name": name, "parameters": {"binary_data": True}} if binary else {"name": name} for name in outputs]
    if wanted:
        document["outputs"] = wanted
    return write_frame(document, section)


def read_response(message: Message) -> InferenceResponse:
    """Raises `RequestError` for a body that is not a v2 response."""
    document, binary = read_frame(message)
    entries = document.get("outputs") if type(document) is dict else None
    if type(entries) is not list:
        raise RequestError('a v2 response is a JSON object whose "outputs" is a list of tensors')
    outputs = Outputs(_read_tensors(entries, "output", binary, UNLIMITED, None), detached(document.get("parameters")))
    return InferenceResponse(document.get("id"), document.get("model_name", ""), document.get("model_version"), outputs)


def _top_classes(tensor: Tensor, count: int) -> Tensor:
    """Triton's extension: each is `score:index`. Axis 0 of several is the batch, and the others are the classes."""
    if tensor.datatype not in DTYPES or tensor.datatype in ("BYTES", "BOOL"):
        raise RequestError(f"output {quote(tensor.name)} is {tensor.datatype}, and classification needs numbers")
    batch = tensor.shape[:1] if len(tensor.shape) > 1 else ()
    scores = tensor.numpy().reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    is_float = tensor.datatype in FLOATS
    if is_float:
        scores = scores.astype(np.float64)
    # Ascending order of the mirrored scores keeps ties in index order, NaN last, and every integer in range.
    ranks = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, :count]
    best = np.take_along_axis(scores, ranks, axis=1)
    template = b"%f:%d" if is_float else b"%d:%d"
    labels = [template % pair for pair in zip(best.ravel().tolist(), ranks.ravel().tolist())]
    return trusted_tensor(tensor.name, bytes_array(labels, (*batch, ranks.shape[1])), "BYTES")


def _read_tensors(
    entries: list[Any], role: str, binary: BinarySection, limits: Settings, opaque: Collection[str] | None
) -> dict[str, Tensor]:
    tensors = {}
    for entry in entries:
        tensor = read_tensor(entry, role, binary, limits, opaque)
        if tensor.name in tensors:
            raise RequestError(f"{role} {quote(tensor.name)} is given twice")
        tensors[tensor.name] = tensor
    if binary is not NO_BINARY and binary.unclaimed:
        raise RequestError(
            f"{binary.unclaimed:,} bytes after the JSON are in no {role}'s binary_data_size; "
            "check those, and Inference-Header-Content-Length"
        )
    return tensors


def _extra_keys(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: detached(value) for key, value in entry.items() if key not in ENTRY_KEYS}


def _read_wanted(entries: Any, binary_output: bool) -> list[WantedOutput]:
    if type(entries) is not list or not all(
        type(entry) is dict and type(entry.get("name")) is str for entry in entries
    ):
        raise Misfit('"outputs" must be a list of objects, each with a name')
    wanted: dict[str, WantedOutput] = {}
    for entry in entries:
        name = entry["name"]
        try:
            if name in wanted:
                raise Misfit("it is asked for twice")
            parameters = {} if entry.get("parameters") is None else read_parameters(entry["parameters"])
            refuse_shared_memory(parameters)
            classes = parameters.get("classification", 0)
            if type(classes) is not int or classes < 0:
                raise Misfit(f"classification must be a count of classes, not {quote(classes)}")
            wanted[name] = WantedOutput(name, _switch(parameters, "binary_data", binary_output), classes)
        except Misfit as problem:
            raise Misfit(f"output {quote(name)}: {problem}") from None
    return list(wanted.values())


def _switch(parameters: dict[str, Any], key: str, default: bool) -> bool:
    value = parameters.pop(key, default)
    if type(value) is not bool:
        raise Misfit(f"parameter {key} must be true or false, not {quote(value)}")
    return value
