"""Picks a dialect for each request."""

from __future__ import annotations

from typing import Any

from envelopes._codecs.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._codecs.v2_tensors import NO_BINARY
from envelopes._core.compression import is_zlib
from envelopes._core.errors import LimitError, RequestError
from envelopes._core.messages import JSON, Message, Reply, Request
from envelopes._core.tensor import Outputs, Tensor
from envelopes._core.values import is_list
from envelopes._dialects import oip, sagemaker, tfserving
from envelopes._dialects.json_bodies import UNLABELLED, is_json_type, json_message, lazy_document
from envelopes._dialects.model import Model
from envelopes._dialects.sagemaker_inputs import TABLE_TYPES, is_readable, looks_like_json

# A worker is not told the route, so the gateway names the route's dialect in this header.
DIALECT_HEADER = "envelopes-dialect"
SCHEMA_QUERY = "schema"  # as that header's value, with `describe: True`, asks for the model's schema

PARSERS = {"oip": oip.parse, "tfserving": tfserving.parse, "sagemaker": sagemaker.parse}
_RENDERERS = {
    oip.ReplyOptions: oip.render,
    tfserving.ReplyOptions: tfserving.render,
    sagemaker.ReplyOptions: sagemaker.render,
}


def parse(message: Message, model: Model, preferred: str = "") -> Request | None:
    """None if the request is in no dialect and goes to a row handler as it is.

    `preferred` takes whatever is not plainly in another dialect, and so words the error for a faulty request.
    """
    headers = message.headers
    if headers.get(DIALECT_HEADER) in PARSERS:
        return PARSERS[headers[DIALECT_HEADER]](message, model)
    media_type = message.media_type
    if JSON_LENGTH_HEADER in headers or media_type == SAGEMAKER_BINARY:
        return oip.parse(message, model)
    if media_type != JSON and not is_json_type(media_type) and not (media_type in UNLABELLED and _may_be_json(message)):
        return _parse_by_type(message, model, preferred)
    try:
        inflated = json_message(message, model)
        document = lazy_document(inflated)
    except LimitError:
        raise
    except RequestError:
        return _parse_by_type(message, model, preferred)
    if oip.is_request(document):
        return oip.from_frame(document, NO_BINARY, inflated, model)
    if type(document) is dict and "instances" in document and "instances" not in model.takes.by_name:
        return tfserving.from_document(document, inflated, model)
    return _parse_other_json(document, inflated, model, preferred)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    return _RENDERERS[type(request.reply_options)](outputs, request, model)


def _may_be_json(message: Message) -> bool:
    return looks_like_json(message) or is_zlib(message.body)


def _is_on_protocol_route(message: Message) -> bool:
    """TorchServe's /v1 and /v2 routes add an `explain` header; /predictions adds `url_path` as well."""
    return "explain" in message.headers and "url_path" not in message.headers


def _parse_by_type(message: Message, model: Model, preferred: str) -> Request | None:
    media_type = message.media_type
    if model.takes_rows and not model.takes.specs:
        return None
    expects_json = preferred in ("oip", "tfserving") or (not preferred and _is_on_protocol_route(message))
    takes_one_text = [spec.datatype for spec in model.takes.specs] == ["BYTES"] or model.takes.translator
    if expects_json and media_type in UNLABELLED and not takes_one_text:
        if _is_on_protocol_route(message) or _may_be_json(message):
            return oip.parse(message, model)  # which says what is wrong with the JSON
    if model.takes_rows and not is_json_type(media_type):
        # An image for a handler that decodes images itself, whatever tensor its schema describes.
        if not is_readable(media_type, model) or (media_type not in TABLE_TYPES and not takes_one_text):
            return None
    return sagemaker.parse(message, model)


def _parse_other_json(document: Any, message: Message, model: Model, preferred: str) -> Request | None:
    takes = model.takes
    if model.takes_rows and not takes.specs:
        return None
    on_protocol_route = _is_on_protocol_route(message)
    if takes.is_document or takes.translator or message.media_type == takes.media_type == "text/plain":
        if takes.is_document or not on_protocol_route:
            return sagemaker.parse(message, model)
    names_the_inputs = type(document) is dict and takes.specs and document.keys() == takes.by_name.keys()
    if not on_protocol_route and (is_list(document) or names_the_inputs):
        return sagemaker.from_document(document, message, model)
    has_inputs = type(document) is dict and "inputs" in document and "inputs" not in takes.by_name
    if preferred == "oip" and not (has_inputs and _is_columnar(document["inputs"])):
        return oip.from_frame(document, NO_BINARY, message, model)
    if has_inputs or preferred == "tfserving" or (on_protocol_route and not preferred):
        return tfserving.from_document(document, message, model)
    return sagemaker.from_document(document, message, model)


def _is_columnar(inputs: Any) -> bool:
    """Whether `inputs` is TF-Serving's beyond doubt, rather than a faulty v2 list of tensors."""
    if type(inputs) is dict:
        return bool(inputs) and not {"name", "datatype"} & inputs.keys()
    shape = getattr(inputs, "shape", ())
    return len(shape) > 1 or (type(inputs) is list and bool(inputs) and type(inputs[0]) is list)
