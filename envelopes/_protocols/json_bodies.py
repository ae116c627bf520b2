"""Which messages the JSON dialects read, and how."""

from __future__ import annotations

from typing import Any

from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, read_unframed
from envelopes._tensors.compression import decompressed, is_zlib
from envelopes._tensors.errors import UnsupportedMedia, quote
from envelopes._tensors.messages import JSON, OCTET_STREAM, Decoded, Message

# What clients send when nobody told them a type: nothing, fetch's text/plain, or a generic binary one.
UNLABELLED = frozenset({"", "text/plain", OCTET_STREAM, "binary/octet-stream"})


def is_json_type(media_type: str) -> bool:
    return media_type in (JSON, "text/json") or media_type.endswith("+json")


def json_message(message: Message, model: Model) -> Message:
    """`message`, if its Content-Type allows JSON, and inflated if it is zlib data that no header announced."""
    media_type = message.media_type
    if not (
        media_type == JSON
        or media_type in UNLABELLED
        or is_json_type(media_type)
        or JSON_LENGTH_HEADER in message.headers
    ):
        raise UnsupportedMedia(f"Content-Type {quote(media_type)} is not supported; send {JSON}")
    content = message.content
    if isinstance(content, Decoded) or not is_zlib(content):
        return message
    return message._replace(content=decompressed(content, "deflate", model.settings.max_request_bytes))


def lazy_document(message: Message) -> Any:
    content = message.content
    return content.document if isinstance(content, Decoded) else read_unframed(content)
