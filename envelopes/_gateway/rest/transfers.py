"""Moves bodies to and from a caller, within limits on size and on slowness."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from envelopes._gateway.errors import Refusal, too_large

STALL_SECONDS = 10

_PIECE_BYTES = 1 << 18
_LEAST_BYTES_A_SECOND = 1 << 12


async def read_body(request: web.BaseRequest, limit: int) -> list[bytes]:
    """Read whole before TorchServe hears of it, so that a slow caller holds nothing there."""
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # aiohttp takes any output for the start of the response
    content = request.content
    parts, size, started = [], 0, time.monotonic()
    try:
        while not content.at_eof():
            part = content.read_nowait()
            if not part and not content.at_eof():
                in_hand = started + STALL_SECONDS + size / _LEAST_BYTES_A_SECOND - time.monotonic()
                part = await asyncio.wait_for(content.readany(), min(STALL_SECONDS, in_hand))
            size += len(part)
            if size > limit:
                raise too_large(limit)
            parts.append(part)
    except asyncio.TimeoutError:
        raise Refusal(408, f"the body came too slowly, and was given up after {size:,} bytes") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise Refusal(400, "the body does not match its Content-Length or Transfer-Encoding") from None
    return parts


async def send_in_pieces(request: web.BaseRequest, response: web.StreamResponse, chunks: AsyncIterator[bytes]) -> None:
    """Sends each chunk as it comes. A caller that stops reading is cut off, as is one whose stream breaks."""
    is_whole = False
    try:
        await response.prepare(request)
        async for chunk in chunks:
            view = memoryview(chunk)
            for start in range(0, len(view), _PIECE_BYTES):
                await asyncio.wait_for(response.write(view[start : start + _PIECE_BYTES]), STALL_SECONDS)
        await asyncio.wait_for(response.write_eof(), STALL_SECONDS)
        is_whole = True
    except asyncio.TimeoutError:
        raise ConnectionResetError("the caller stopped reading") from None
    finally:
        if not is_whole and request.transport is not None:
            request.transport.abort()  # a clean end would pass half an answer off as all of it


async def one_chunk(body: bytes) -> AsyncIterator[bytes]:
    yield body
