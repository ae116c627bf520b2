"""A v2 body: JSON, followed by raw tensors when a header gives the JSON's length."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._protocols.v2_tensors import NO_BINARY, BinarySection
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.media import media_parameter
from envelopes._tensors.messages import JSON_HEADERS, OCTET_STREAM, Body, Decoded, Message
from envelopes._tensors.raw import Buffer

JSON_LENGTH_HEADER = "inference-header-content-length"
SAGEMAKER_BINARY = "application/vnd.sagemaker-triton.binary+json"

_ALIGNMENT = 8
_SEARCHED_FOR_JSON = 1 << 20
_REALIGNED_IN_PLACE = 1 << 20


def read_frame(message: Message) -> tuple[Any, BinarySection]:
    """The JSON document, possibly with `NumberBlock`s in it, and the binary section."""
    content = message.content
    if isinstance(content, Decoded):
        return content.document, NO_BINARY
    source, length = "Inference-Header-Content-Length", message.headers.get(JSON_LENGTH_HEADER)
    if length is None:
        if message.media_type != SAGEMAKER_BINARY:
            return read_unframed(content), NO_BINARY
        source = "json-header-size in the Content-Type"
        length = media_parameter(message.headers["content-type"], "json-header-size") or ""
    digits = length.strip()
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and 0 < int(digits) <= len(content)):
        raise RequestError(
            f"{source} must be the length of the JSON in this {len(content):,}-byte body, not {quote(length)}"
        )
    try:
        document = read_json(content[: int(digits)], lazy=True)
    except LimitError:
        raise
    except RequestError as error:
        found = _json_length(content)
        if found is None:
            raise RequestError(f"{error} ({source} says that the JSON is the first {digits} bytes)") from None
        raise RequestError(f"{source} is {digits}, but the JSON in this body is {found} bytes long") from None
    return document, BinarySection(_aligned_tail(content, int(digits)))


def read_unframed(body: Body) -> Any:
    """The JSON of a body that no header says has binary data."""
    try:
        return read_json(body, lazy=True)
    except LimitError:
        raise
    except RequestError:
        found = _json_length(body) if b'"binary_data_size"' in body else None
        if found is None:
            raise
    raise RequestError(f"binary data follows the JSON, so send the header Inference-Header-Content-Length: {found}")


def raw_frame(body: Body, specs: Sequence[TensorSpec]) -> tuple[Any, BinarySection]:
    """Triton's raw binary request has no JSON: the body is the model's only input, and the schema says the rest.

    The size of the body gives the one size that the schema leaves open. If it leaves the batch axis open as well, the
    batch is of one. BYTES are one element, with no length before it. The outputs are sent in binary.
    """
    opening = "Inference-Header-Content-Length is 0, so the body is the raw data of one input, but"
    if len(specs) != 1:
        raise RequestError(f"{opening} the model's schema has {len(specs)} inputs")
    (spec,) = specs
    shape = list(spec.shape)
    if spec.datatype == "BYTES":
        shape, body = [1 if size == -1 else size for size in shape], len(body).to_bytes(4, "little") + body
    elif shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if shape.count(-1) > 1 or (spec.datatype == "BYTES" and math.prod(shape) != 1):
        raise RequestError(f"{opening} its size does not tell the shape of {spec}")
    entry = {**spec.to_json(), "shape": shape, "parameters": {"binary_data_size": len(body)}}
    return {"inputs": [entry], "parameters": {"binary_data_output": True}}, BinarySection(memoryview(body))


def write_frame(document: Any, binary: Sequence[Buffer], sagemaker: bool = False) -> tuple[bytes, Mapping[str, str]]:
    text = write_json(document)
    return framed(text, binary, sagemaker) if binary else (text, JSON_HEADERS)


def framed(text: bytes, binary: Sequence[Buffer], sagemaker: bool = False) -> tuple[bytes, Mapping[str, str]]:
    text += b" " * (-len(text) % _ALIGNMENT)  # lets the reader use its first tensor where it lies
    content_type = f"{SAGEMAKER_BINARY};json-header-size={len(text)}" if sagemaker else OCTET_STREAM
    return b"".join([text, *binary]), {"content-type": content_type, JSON_LENGTH_HEADER: str(len(text))}


def _json_length(body: Body) -> int | None:
    """Where the JSON object at the start of `body` ends, if one does."""
    try:
        return json.JSONDecoder().raw_decode(body[:_SEARCHED_FOR_JSON].decode("latin-1"))[1]
    except (ValueError, RecursionError):
        return None


def _aligned_tail(body: Body, start: int) -> memoryview:
    """Slides a large tail back over the JSON's last bytes, which have been read. That saves a copy of the body."""
    view = memoryview(body)
    if view.readonly or len(view) - start < _REALIGNED_IN_PLACE:
        return view[start:]
    shift = (np.frombuffer(body, np.uint8).ctypes.data + start) % _ALIGNMENT
    if not 0 < shift <= start:
        return view[start:]
    view[start - shift : -shift] = view[start:]
    return view[start - shift : -shift]
