"""Kept-alive HTTP connections to one of TorchServe's ports."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

import aiohttp
from yarl import URL

from envelopes._gateway.errors import Refusal, Unreachable
from envelopes._gateway.headers import Headers


class Answer(NamedTuple):
    """Header names are in lower case. A streamed answer has `chunks` in place of a body."""

    status: int
    headers: dict[str, str]
    body: bytes
    chunks: AsyncGenerator[bytes, None] | None = None


class Connections:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            read_bufsize=1 << 20,
        )

    async def request(self, method: str, target: str, headers: Headers, body: bytes, patience: float) -> Answer:
        try:
            response = await self._session.request(
                method,
                URL(self._url + target, encoded=True),
                headers=headers,
                data=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_read=patience),
            )
            found = {name.lower(): value for name, value in response.headers.items()}
            if "content-length" not in found:
                return Answer(response.status, found, b"", _chunks(response))
            return Answer(response.status, found, await response.read())
        except asyncio.TimeoutError:
            raise Refusal(504, f"TorchServe sent nothing for {patience:.0f} seconds") from None
        except aiohttp.ClientError:
            raise Unreachable from None

    async def close(self) -> None:
        await self._session.close()


async def _chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    parts = []
    try:
        async for part, is_end in response.content.iter_chunks():
            parts.append(part)
            if is_end:
                yield b"".join(parts)
                parts.clear()
    except aiohttp.ClientError:
        raise Unreachable from None
    finally:
        response.release()
