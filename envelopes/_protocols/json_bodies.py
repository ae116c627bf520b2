"""Which messages the JSON dialects read, and a second pass over the two rare kinds that one would serve badly.

A short string costs Python some fifteen times its bytes, so a body of millions of them must be refused before it is
read. Whether it is past `max_rows` depends on the dialect and the model, though. So the dialect is first given only
the start of such a body: if that is past the limit already, so is the whole.

A JSON reader makes a float of 1000000000000000001.0, and its last digit is gone. That is noticed only when the float
is to become an integer. The body is then read again, slowly, by a reader that keeps every digit.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Callable

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY, read_unframed
from envelopes._tensors.compression import decompressed, is_zlib
from envelopes._tensors.errors import LimitError, RequestError, UnsupportedMedia, quote
from envelopes._tensors.json_reader import has_at_most, read_json_exactly
from envelopes._tensors.messages import JSON, OCTET_STREAM, Body, Decoded, Message, Request
from envelopes._tensors.values import RoundedNumber

# What clients send when nobody told them a type: nothing, fetch's text/plain, or a generic binary one.
UNLABELLED = frozenset({"", "text/plain", OCTET_STREAM, "binary/octet-stream"})

_BYTES_OF_SHORTEST_STRING = len('"",')
_DATA_FIRST = re.compile(rb'"inputs":\s*\[\s*\{(?=\s*"data")')
_FEW_QUOTES = 256  # up to here, `has_at_most` leaps from one to the next
_STEP_BYTES = 1 << 16
_PREFIX_STRINGS_PER_ROW = (1.25, 5)  # enough for a list of strings, and then for a list of small objects
_CLOSERS = bytes.maketrans(b"[{", b"]}")


def is_json_type(media_type: str) -> bool:
    return media_type in (JSON, "text/json") or media_type.endswith("+json")


def looks_like_json(message: Message) -> bool:
    return bytes(message.body[:256]).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] in (b"{", b"[")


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


def parse_json_with_care(parse: Callable[[Message], Request | None], message: Message, model: Model) -> Request | None:
    """What `parse(message)` gives. `parse` may be called more than once, so it must keep nothing."""
    content = message.content
    if not isinstance(content, Decoded) and len(content) > _BYTES_OF_SHORTEST_STRING * model.settings.max_rows:
        _refuse_by_its_start(parse, message, model.settings.max_rows)
    try:
        return parse(message)
    except RequestError as refusal:
        if isinstance(content, Decoded) or not isinstance(refusal.__context__, RoundedNumber):
            raise
        try:
            document = read_json_exactly(content)
        except ValueError:  # JSON lines, or JSON with binary data after it
            raise refusal from None
    return parse(message._replace(content=Decoded(document)))


def _refuse_by_its_start(parse: Callable[[Message], Request | None], message: Message, max_rows: int) -> None:
    if not looks_like_json(message) or message.media_type == SAGEMAKER_BINARY:
        return
    text, headers = message.body, dict(message.headers)
    length = headers.pop(JSON_LENGTH_HEADER, None)
    if length is not None:  # binary data follows the JSON
        text = text[: int(length)] if length.isdecimal() and len(length) < 20 else b""
    for prefix in _telling_prefixes(text, max_rows):
        try:
            parse(message._replace(content=prefix, headers=headers))
        except RequestError as refusal:
            if isinstance(refusal, LimitError) and refusal.setting == "max_rows":
                raise LimitError("the count of rows or strings", "max_rows", max_rows) from None


def _telling_prefixes(body: Body, max_rows: int) -> Iterator[bytes]:
    """Starts of `body` that hold more than `max_rows` strings, unless they would be most of it."""
    if has_at_most(body, b'"', _FEW_QUOTES):
        return
    starts = range(0, len(body), _STEP_BYTES)
    quotes_so_far = list(accumulate(body.count(b'"', start, start + _STEP_BYTES) for start in starts))
    if body.count(b"{") <= max_rows and quotes_so_far[-1] // 2 <= 2 * body.count(b'":') + max_rows:
        return  # the strings are the keys and values of few enough objects
    for factor in _PREFIX_STRINGS_PER_ROW:
        quotes = 2 * factor * max_rows
        if 2 * quotes <= quotes_so_far[-1]:
            prefix = closed_prefix(body, (bisect(quotes_so_far, quotes) + 1) * _STEP_BYTES)
            # Sorted keys put a tensor's data before the datatype, by which a request is known to be v2.
            yield _DATA_FIRST.sub(rb'\g<0>"datatype":"BYTES",', prefix, 1) if b'"datatype"' in body else prefix


def closed_prefix(body: Body, length: int) -> bytes:
    """`body` up to its last comma within `length` bytes, with the arrays and objects that are open there closed."""
    head = bytes(body[:length])
    characters = np.frombuffer(head.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    in_string = np.logical_xor.accumulate(characters == ord('"'))
    structure = np.where(in_string, np.uint8(0), characters).tobytes().rpartition(b",")[0]
    brackets = np.frombuffer(structure.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    opens = np.isin(brackets, list(b"[{"))
    depth = np.cumsum(np.where(opens, 1, -1))
    # A bracket is still open if the depth never falls below its own again.
    unclosed = brackets[opens & (np.minimum.accumulate(depth[::-1])[::-1] == depth)]
    return head[: len(structure)] + bytes(unclosed[::-1]).translate(_CLOSERS)
