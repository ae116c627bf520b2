"""KServe v2, the Open Inference Protocol."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from envelopes._protocols import v2
from envelopes._protocols.classification import top_classes
from envelopes._protocols.json_bodies import json_message
from envelopes._protocols.model import Model
from envelopes._protocols.streams import STREAM_TYPES, V2_PIECES
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY, raw_frame, read_frame
from envelopes._protocols.v2_tensors import BinarySection
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.media import acceptable
from envelopes._tensors.messages import JSON, OCTET_STREAM, Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor

_REPLY_TYPES = (JSON, OCTET_STREAM, SAGEMAKER_BINARY, *STREAM_TYPES)


class ReplyOptions(NamedTuple):
    id: str
    wanted: Sequence[v2.WantedOutput]
    binary_output: bool
    sagemaker_framing: bool
    stream_type: str = ""  # one of STREAM_TYPES, if the caller asked for a stream


def parse(message: Message, model: Model) -> Request:
    if message.headers.get(JSON_LENGTH_HEADER) == "0":
        return from_frame(*raw_frame(message.body, model.takes.specs), message, model)
    message = json_message(message, model)
    document, binary = read_frame(message)
    return from_frame(document, binary, message, model)


def is_request(document: Any) -> bool:
    """Whether `document` means to be a v2 request, however faulty. TF-Serving's `inputs` holds no such objects."""
    entries = document.get("inputs") if type(document) is dict else None
    if type(entries) is not list or not entries or type(entries[0]) is not dict:
        return False
    return "datatype" in entries[0] or len(entries[0].keys() & {"name", "shape", "data"}) > 1


def from_frame(document: Any, binary: BinarySection, message: Message, model: Model) -> Request:
    specs = model.takes.specs
    opaque = [spec.datatype for spec in specs if spec.is_opaque] if specs else ()
    found = v2.read_request(document, binary, model.settings, opaque)
    for spec in specs:
        tensor = found.inputs.get(spec.name)
        if tensor is not None and tensor.datatype != spec.datatype:
            raise RequestError(f"input {quote(spec.name)} is {tensor.datatype}; the model expects {spec}")
    accept = message.headers.get("accept", "*/*")
    best = JSON if accept in ("*/*", JSON) else acceptable(accept, _REPLY_TYPES)[0]
    if best in STREAM_TYPES:
        is_binary = best == V2_PIECES  # an event is text
        wanted = [one._replace(binary=is_binary) for one in found.wanted]
        options = ReplyOptions(found.id or message.id, wanted, is_binary, False, best)
        return Request(found.inputs, found.parameters, options, found.extra_keys)
    sagemaker_framing = message.media_type == SAGEMAKER_BINARY or SAGEMAKER_BINARY in accept
    options = ReplyOptions(found.id or message.id, found.wanted, found.binary_output, sagemaker_framing)
    return Request(found.inputs, found.parameters, options, found.extra_keys)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    request_id, wanted, binary_output, sagemaker_framing, _ = request.reply_options
    if wanted:
        chosen: Iterable[tuple[Tensor, bool]] = [(_wanted_tensor(outputs, one), one.binary) for one in wanted]
    else:
        chosen = zip(outputs.values(), repeat(binary_output))
    head = {"id": request_id, "model_name": model.name, "model_version": model.version}
    body, headers = v2.write_response(
        head, chosen, outputs.parameters, stock=model.settings.stock, sagemaker=sagemaker_framing
    )
    return Reply(body, headers)


def _wanted_tensor(outputs: Outputs[Tensor], wanted: v2.WantedOutput) -> Tensor:
    if wanted.name not in outputs:
        raise RequestError(f"output {quote(wanted.name)} is unknown; the model gave {quote(list(outputs))}")
    tensor = outputs[wanted.name]
    return top_classes(tensor, wanted.classification) if wanted.classification else tensor
