"""Picks a dialect for each request."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from envelopes._protocols import forms, oip, sagemaker, tfserving, tfserving_grpc, v2_grpc
from envelopes._protocols.call import PROTOCOL_ROUTE, TORCHSERVE_ROUTE
from envelopes._protocols.json_bodies import (
    UNLABELLED,
    is_json_type,
    json_message,
    lazy_document,
    looks_like_json,
    parse_json_with_care,
)
from envelopes._protocols.model import Model
from envelopes._protocols.npy import NPY_MAGIC
from envelopes._protocols.sagemaker import TABLE_TYPES, is_readable
from envelopes._protocols.streams import StreamWriter, V2StreamWriter
from envelopes._protocols.text import completions, embeddings, names, rerank, tokens, transcriptions
from envelopes._protocols.text.answers import StreamableAnswer, TextAnswer
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._protocols.v2_tensors import NO_BINARY
from envelopes._tensors.compression import is_zlib
from envelopes._tensors.errors import LimitError, RequestError
from envelopes._tensors.messages import JSON, Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._tensors.values import is_list

# TorchServe does not tell a worker the route, so a caller, or our server in front of it, names the dialect here.
DIALECT_HEADER = "envelopes-dialect"
SCHEMA_QUERY = "schema"  # as that header's value, with `describe: True`, asks for the model's schema
PLAIN = "plain"  # as that header's value, hands the request to a row handler as with no envelope
ROUTE_HEADER = "envelopes-route"  # our server reaches a version through TorchServe's own route alone
END_MARK_HEADER = "envelopes-end-mark"  # what the worker is to put before the last body of a stream

PARSERS: dict[str, Callable[[Message, Model], Request]] = {
    "oip": oip.parse,
    "tfserving": tfserving.parse,
    "sagemaker": sagemaker.parse,
    names.GENERATE: partial(completions.parse_generate, is_streamed=False),
    names.GENERATE_STREAM: partial(completions.parse_generate, is_streamed=True),
    names.OPENAI_EMBEDDINGS: embeddings.parse_openai,
    names.OPENAI_COMPLETIONS: completions.parse_completion,
    names.OPENAI_CHAT: completions.parse_chat,
    names.OPENAI_TRANSCRIPTIONS: transcriptions.parse,
    names.COHERE_RERANK: rerank.parse_cohere,
    names.TEI_RERANK: rerank.parse_tei,
    names.COHERE_EMBED: embeddings.parse_cohere,
    names.TEI_EMBED: embeddings.parse_tei,
    names.TEI_TOKENIZE: tokens.parse_tokenize,
    names.TEI_INFO: tokens.parse_info,
}
_PROTOBUF_PARSERS: dict[str, Callable[[Message, Model], Request]] = {
    v2_grpc.NAME: v2_grpc.parse,
    v2_grpc.STREAM_NAME: v2_grpc.parse_streamed,
    tfserving_grpc.NAME: tfserving_grpc.parse,
}
# By the dialect that a call names: the codec that keeps layouts, and the class of its reply options.
LAYOUT_CODECS = {
    **dict.fromkeys(("", "oip"), (oip.CODEC, oip.ReplyOptions)),
    **dict.fromkeys((v2_grpc.NAME, v2_grpc.STREAM_NAME), (v2_grpc.CODEC, v2_grpc.Answer)),
}
_RENDERERS = {
    oip.ReplyOptions: oip.render,
    tfserving.ReplyOptions: tfserving.render,
    sagemaker.ReplyOptions: sagemaker.render,
}


def parse(message: Message, model: Model, preferred: str = "") -> Request | None:
    """None if the request is in no dialect and goes to a row handler as it is. `preferred` is the server's dialect."""
    if message.dialect in _PROTOBUF_PARSERS:
        return _PROTOBUF_PARSERS[message.dialect](message, model)
    return parse_json_with_care(lambda one: _parse(one, model, preferred), message, model)


def parse_form(form: forms.Form, message: Message, model: Model) -> Request | None:
    """None if the form is a row handler's own business, or only wraps a body."""
    dialect = message.dialect
    if dialect == names.OPENAI_TRANSCRIPTIONS:
        return transcriptions.parse_form(form, model)
    is_for_other_route = dialect in PARSERS and dialect != "sagemaker"
    if model.takes_rows or is_for_other_route or forms.holds_a_body(form, model):
        return None
    return forms.parse(form, message, model)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    renderer = _RENDERERS.get(type(request.reply_options))
    return renderer(outputs, request, model) if renderer else request.reply_options.render(outputs)


def stream(request: Request, render: Callable[[Outputs[Tensor], Request], Reply]) -> StreamWriter | None:
    """None unless the caller asked for a stream."""
    options = request.reply_options
    if type(options) is oip.ReplyOptions:
        return V2StreamWriter(options.stream_type, lambda one: render(one, request)) if options.stream_type else None
    return options if isinstance(options, (v2_grpc.Answer, StreamableAnswer)) and options.is_streamed else None


def reads_notes(request: Request) -> bool:
    return isinstance(request.reply_options, TextAnswer)


def wanted_outputs(request: Request) -> list[str]:
    """The names of the outputs that the reply is made of; empty for all of them."""
    options = request.reply_options
    if isinstance(options, (oip.ReplyOptions, v2_grpc.Answer)):
        return [one.name for one in options.wanted]
    return [options.output] if isinstance(options, TextAnswer) else []


def _parse(message: Message, model: Model, preferred: str) -> Request | None:
    """The first rule that applies decides.

    1. The call names a dialect, or the server has one and the handler takes rows.
    2. The body has v2's binary framing, or is JSON that only v2 or TF-Serving's row form can mean.
    3. A row handler without a schema is offered nothing else.
    4. Other JSON goes by its structure, and any other body by its Content-Type. In doubt, the server's dialect or
       the route's takes it, and so words the error.
    """
    headers, media_type = message.headers, message.media_type
    if message.dialect in PARSERS:
        return PARSERS[message.dialect](message, model)
    if preferred and model.takes_rows:
        return PARSERS[preferred](message, model)
    if JSON_LENGTH_HEADER in headers or media_type == SAGEMAKER_BINARY:
        return oip.parse(message, model)
    inflated, document = _as_json(message, model)
    takes_anything = model.takes_rows and not model.takes.specs
    if inflated is not None:
        if oip.is_request(document):
            return oip.from_frame(document, NO_BINARY, inflated, model)
        if _has_protocol_key(document, "instances", model):
            if not takes_anything or message.route == PROTOCOL_ROUTE or is_list(document["instances"]):
                return tfserving.from_document(document, inflated, model)
    if takes_anything:
        return None
    if inflated is not None and (media_type not in UNLABELLED - {""} or _expects_protocol(message, preferred)):
        return _by_structure(document, inflated, model, preferred)
    return _by_content_type(message, model, preferred)


def _as_json(message: Message, model: Model) -> tuple[Message | None, Any]:
    if message.media_type != JSON and not _may_be_json(message, model):
        return None, None
    try:
        inflated = json_message(message, model)
        return inflated, lazy_document(inflated)
    except LimitError:
        raise
    except RequestError:
        return None, None


def _may_be_json(message: Message, model: Model) -> bool:
    media_type = message.media_type
    if media_type not in UNLABELLED:
        return is_json_type(media_type)
    if media_type and _takes_whole_body(model) and message.route != PROTOCOL_ROUTE:
        return False  # text or bytes for a model that takes just that, whatever they look like
    return looks_like_json(message) or is_zlib(message.body)


def _takes_whole_body(model: Model) -> bool:
    takes = model.takes
    return bool(takes.translator) or ([spec.datatype for spec in takes.specs] == ["BYTES"] and not takes.is_document)


def _expects_protocol(message: Message, preferred: str) -> bool:
    if preferred == "sagemaker" or message.route == TORCHSERVE_ROUTE:
        return False
    return bool(preferred) or message.route == PROTOCOL_ROUTE


def _has_protocol_key(document: Any, key: str, model: Model) -> bool:
    return type(document) is dict and key in document and key not in model.takes.by_name


def _by_structure(document: Any, message: Message, model: Model, preferred: str) -> Request | None:
    takes, is_routed = model.takes, message.route == PROTOCOL_ROUTE
    if takes.is_document or (takes.translator and not is_routed):
        return sagemaker.parse(message, model)
    if _has_protocol_key(document, "inputs", model):
        if model.takes_rows and type(document["inputs"]) is str:
            return None  # Hugging Face's form
        if preferred == "oip" and not _is_columnar(document["inputs"]):
            return oip.from_frame(document, NO_BINARY, message, model)
        return tfserving.from_document(document, message, model)
    is_tensors = is_list(document) or (
        type(document) is dict and bool(document) and document.keys() == takes.by_name.keys()
    )
    if (is_tensors and not is_routed) or preferred == "sagemaker" or not (preferred or is_routed):
        return sagemaker.from_document(document, message, model)
    return PARSERS[preferred or "tfserving"](message, model)


def _by_content_type(message: Message, model: Model, preferred: str) -> Request | None:
    media_type, takes_whole_body = message.media_type, _takes_whole_body(model)
    if media_type in UNLABELLED and _expects_protocol(message, preferred) and not takes_whole_body:
        if message.route == PROTOCOL_ROUTE or looks_like_json(message):
            return oip.parse(message, model)  # which says what is wrong with the JSON
    if model.takes_rows and not is_json_type(media_type) and (media_type or not message.body.startswith(NPY_MAGIC)):
        # An image for a handler that decodes images itself, whatever tensor its schema describes.
        if not is_readable(media_type, model) or (media_type not in TABLE_TYPES and not takes_whole_body):
            return None
    return sagemaker.parse(message, model)


def _is_columnar(inputs: Any) -> bool:
    """Whether `inputs` is TF-Serving's beyond doubt, rather than a faulty v2 list of tensors."""
    if type(inputs) is dict:
        return bool(inputs) and not {"name", "datatype"} & inputs.keys()
    if type(inputs) is list:
        return bool(inputs) and is_list(inputs[0])
    return len(getattr(inputs, "shape", ())) > 1
