"""A v2 body: JSON, followed by raw tensors when a header gives the JSON's length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from envelopes._codecs.v2_tensors import NO_BINARY, BinarySection
from envelopes._core.errors import RequestError, quote
from envelopes._core.json_reader import read_json
from envelopes._core.json_writer import write_json
from envelopes._core.media import media_parameter
from envelopes._core.messages import JSON_HEADERS, OCTET_STREAM, Body, Decoded, Message
from envelopes._core.raw import Buffer

JSON_LENGTH_HEADER = "inference-header-content-length"
SAGEMAKER_BINARY = "application/vnd.sagemaker-triton.binary+json"

_ALIGNMENT = 8
_REALIGNED_IN_PLACE = 1 << 20


def read_frame(message: Message) -> tuple[Any, BinarySection]:
    """The JSON document, possibly with `NumberBlock`s in it, and the binary section."""
    content = message.content
    if isinstance(content, Decoded):
        return content.document, NO_BINARY
    source, length = "Inference-Header-Content-Length", message.headers.get(JSON_LENGTH_HEADER)
    if length is None:
        if message.media_type != SAGEMAKER_BINARY:
            return read_json(content, lazy=True), NO_BINARY
        source = "json-header-size in the Content-Type"
        length = media_parameter(message.headers["content-type"], "json-header-size") or ""
    digits = length.strip()
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and 0 < int(digits) <= len(content)):
        raise RequestError(
            f"{source} must be the length of the JSON in this {len(content):,}-byte body, not {quote(length)}"
        )
    document = read_json(content[: int(digits)], lazy=True)
    return document, BinarySection(_aligned_tail(content, int(digits)))


def write_frame(document: Any, binary: list[Buffer], sagemaker: bool = False) -> tuple[bytes, Mapping[str, str]]:
    text = write_json(document)
    if not binary:
        return text, JSON_HEADERS
    text += b" " * (-len(text) % _ALIGNMENT)  # lets the reader use its first tensor where it lies
    content_type = f"{SAGEMAKER_BINARY};json-header-size={len(text)}" if sagemaker else OCTET_STREAM
    return b"".join([text, *binary]), {"content-type": content_type, JSON_LENGTH_HEADER: str(len(text))}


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
