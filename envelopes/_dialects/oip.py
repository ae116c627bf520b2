"""KServe v2, the Open Inference Protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from envelopes._codecs import v2
from envelopes._codecs.classification import top_classes
from envelopes._codecs.v2_framing import SAGEMAKER_BINARY, read_frame
from envelopes._codecs.v2_tensors import BinarySection
from envelopes._core.errors import RequestError, quote
from envelopes._core.media import acceptable
from envelopes._core.messages import JSON, OCTET_STREAM, Message, Reply, Request
from envelopes._core.tensor import Outputs, Tensor
from envelopes._dialects.json_bodies import json_message
from envelopes._dialects.model import Model


class ReplyOptions(NamedTuple):
    id: str
    wanted: Sequence[v2.WantedOutput]
    binary_output: bool
    sagemaker_framing: bool


def parse(message: Message, model: Model) -> Request:
    message = json_message(message, model)
    return from_frame(*read_frame(message), message, model)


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
    if accept not in ("*/*", JSON):
        acceptable(accept, (JSON, OCTET_STREAM, SAGEMAKER_BINARY))
    sagemaker_framing = message.media_type == SAGEMAKER_BINARY or SAGEMAKER_BINARY in accept
    options = ReplyOptions(found.id or message.id, found.wanted, found.binary_output, sagemaker_framing)
    return Request(found.inputs, found.parameters, options, found.extra_keys)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    options: ReplyOptions = request.reply_options
    if options.wanted:
        chosen = [(_wanted_tensor(outputs, wanted), wanted.binary) for wanted in options.wanted]
    else:
        chosen = [(tensor, options.binary_output) for tensor in outputs.values()]
    head = {"id": options.id, "model_name": model.name, "model_version": model.version}
    body, headers = v2.write_response(
        head, chosen, outputs.parameters, stock=model.settings.stock, sagemaker=options.sagemaker_framing
    )
    return Reply(body, headers)


def _wanted_tensor(outputs: Outputs[Tensor], wanted: v2.WantedOutput) -> Tensor:
    if wanted.name not in outputs:
        raise RequestError(f"output {quote(wanted.name)} is unknown; the model gave {quote(list(outputs))}")
    tensor = outputs[wanted.name]
    return top_classes(tensor, wanted.classification) if wanted.classification else tensor
