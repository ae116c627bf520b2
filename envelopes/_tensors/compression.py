"""Inflates request bodies without ever holding much of one that is past the limit."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator

from envelopes._tensors.errors import LimitError, RequestError, UnsupportedMedia, quote
from envelopes._tensors.messages import Body

_STEP = 1 << 18
_KEPT_BEFORE_SIZE_IS_KNOWN = 32 << 20


def decompressed(body: Body, content_encoding: str | None, limit: int) -> Body:
    """`body` with its Content-Encoding undone. More than `limit` bytes is a `LimitError`."""
    if content_encoding:
        encodings = [word for word in content_encoding.lower().replace(",", " ").split() if word != "identity"]
        if len(encodings) > 1 or (encodings and encodings[0] not in ("gzip", "x-gzip", "deflate")):
            raise UnsupportedMedia(f"Content-Encoding {quote(content_encoding)} is not supported; use gzip or deflate")
        if encodings:
            return _inflated(body, encodings[0], limit)
    if len(body) > limit:
        raise LimitError(f"a body of {len(body):,} bytes", "max_request_bytes", limit)
    return body


def is_zlib(body: Body) -> bool:
    """Whether `body` starts with a zlib header. No JSON object or array does."""
    return len(body) > 5 and body[0] & 0x8F == 8 and (body[0] << 8 | body[1]) % 31 == 0


def _inflated(body: Body, encoding: str, limit: int) -> bytearray:
    pieces = _deflate_pieces if encoding == "deflate" else _gzip_pieces
    kept, size = bytearray(), 0
    try:
        for piece in pieces(body):
            size += len(piece)
            if size > limit:
                raise LimitError("the body's decompressed size in bytes", "max_request_bytes", limit)
            if size <= _KEPT_BEFORE_SIZE_IS_KNOWN:
                kept += piece
    except (zlib.error, OSError, EOFError) as error:
        raise RequestError(f"the body is not valid {encoding} data: {error}") from None
    if size > len(kept):
        kept.clear()
        for piece in pieces(body):
            kept += piece
    return kept


def _gzip_pieces(body: Body) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
        while piece := stream.read(_STEP):
            yield piece


def _deflate_pieces(body: Body) -> Iterator[bytes]:
    # HTTP's "deflate" is a zlib stream, but some clients leave the header off.
    stream = zlib.decompressobj(zlib.MAX_WBITS if is_zlib(body) else -zlib.MAX_WBITS)
    for start in range(0, len(body), _STEP):
        pending: Body = body[start : start + _STEP]
        while piece := stream.decompress(pending, _STEP):
            yield piece
            pending = stream.unconsumed_tail
        if stream.unused_data:
            raise EOFError("other data follows the stream")
    if not stream.eof:
        raise EOFError("the stream is cut short")
