"""SageMaker's convention: the body's format is its Content-Type, and the reply's is chosen by Accept."""

from __future__ import annotations

from typing import Any, NamedTuple

from envelopes._protocols import oip
from envelopes._protocols.json_bodies import is_json_type, lazy_document
from envelopes._protocols.model import Model
from envelopes._protocols.sagemaker_inputs import is_whole_body, media_types_in, read_body, read_document, sniffed_type
from envelopes._protocols.sagemaker_outputs import WRITERS, write_outputs
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._protocols.v2_tensors import NO_BINARY
from envelopes._tensors.errors import NotAcceptable
from envelopes._tensors.media import acceptable
from envelopes._tensors.messages import JSON, Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor


class ReplyOptions(NamedTuple):
    media_types: list[str]  # best first; the first that can hold the outputs is used
    is_one_item: bool  # the body was one text, image or document, rather than a batch
    id: str


def parse(message: Message, model: Model) -> Request:
    media_type = message.media_type or sniffed_type(message, model)
    if media_type == SAGEMAKER_BINARY or JSON_LENGTH_HEADER in message.headers:
        return oip.parse(message, model)
    if is_json_type(media_type) and not (model.takes.translator and media_type == model.takes.media_type):
        document = lazy_document(message)
        if oip.is_request(document):  # as Triton on SageMaker takes it
            return oip.from_frame(document, NO_BINARY, message, model)
        return from_document(document, message, model)
    options = reply_options(message, media_type, is_whole_body(media_type, model), model)
    return Request(read_body(message, media_type, model), reply_options=options)


def from_document(document: Any, message: Message, model: Model) -> Request:
    request, is_one_item = read_document(document, model)
    return request._replace(reply_options=reply_options(message, JSON, is_one_item, model))


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    options = request.reply_options
    refusals = []
    for media_type in options.media_types:
        if media_type == SAGEMAKER_BINARY:
            return oip.render(outputs, Request(reply_options=oip.ReplyOptions(options.id, (), True, True)), model)
        try:
            return write_outputs(outputs, media_type, options.is_one_item, model)
        except NotAcceptable as refusal:
            refusals.append(f"{media_type}: {refusal}")
    raise NotAcceptable(f"no type in Accept can hold the outputs ({'; '.join(refusals)})")


def reply_options(message: Message, request_type: str, is_one_item: bool, model: Model) -> ReplyOptions:
    own_type = [model.gives.media_type] if model.gives.media_type else []
    mirrored = [request_type] if request_type in WRITERS else media_types_in(request_type)
    accept = message.headers.get("accept", "")
    offers = dict.fromkeys([*own_type, *mirrored, JSON, *WRITERS, SAGEMAKER_BINARY, *media_types_in(accept)])
    return ReplyOptions(acceptable(accept, list(offers)), is_one_item, message.id)
