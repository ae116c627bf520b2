"""The inference port's routes as an ASGI app, for a host that has an HTTP server of its own, such as Ray Serve.

That host keeps the connections, and writes `Date` and `x-request-id`.
"""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import Awaitable, Mapping, MutableMapping, Sequence
from typing import Any, Callable
from urllib.parse import quote

from envelopes._engine.errors import too_large
from envelopes._protocols.call import Parts
from envelopes._server.access import Access
from envelopes._server.budget import SMALL_BYTES, Hold
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.app import App
from envelopes._server.http.request import PIECE_BYTES, WITHOUT_BODY, HttpRequest, header_of, too_slow
from envelopes._server.http.routing import Route
from envelopes._tensors.messages import Body, Reply

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class AsgiApp:
    def __init__(self, plane: DataPlane, routes: Sequence[Route], access: Access) -> None:
        self._plane = plane
        self._apps = {is_local: App(plane, routes, access, is_local) for is_local in (False, True)}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the plane's life is the business of whoever opened it
            for _ in range(2):
                await send({"type": f"{(await receive())['type']}.complete"})
        elif scope["type"] == "http":
            request = _Request(self._plane, scope, receive, send)
            self._apps[_is_loopback(scope.get("server"))].handle(request)
            await request.finish()
        else:
            await send({"type": "websocket.close"})


class _Request(HttpRequest):
    _has_body = True
    _has_left = False
    _leaving: asyncio.Future[Message] | None = None

    def __init__(self, plane: DataPlane, scope: Message, receive: Receive, send: Send) -> None:
        self._plane, self._scope, self._receive, self._send = plane, scope, receive, send
        self.method, self.target, self.parts = scope["method"], _target_of(scope), []
        self.headers = {name.decode("latin-1").lower(): text.decode("latin-1") for name, text in scope["headers"]}
        self.sent_headers = dict(self.headers)  # ASGI does not keep their spelling
        self._head: Message | None = None  # until it is sent
        self._last: Body = b""
        self._ended: asyncio.Future[bool] = asyncio.Future()

    @property
    def client(self) -> str | None:
        return next(iter(self._scope.get("client") or ()), None)

    async def finish(self) -> None:
        """A response that is not whole is left unfinished, and the host then breaks the connection off."""
        try:
            is_whole = await asyncio.shield(self._ended)
            if is_whole:
                await self._send_body(self._last, is_last=True)
        finally:
            self._leave()

    def expect_body(self, model: str) -> Hold:
        self.hold = self.hold or Hold(self._plane.budget, model)
        return self.hold

    async def body(self, model: str = "") -> Parts:
        plane, hold = self._plane, self.expect_body(model)
        announced = int(self.headers.get("content-length") or 0)
        while max(announced, self.size) <= plane.max_bytes:
            if self.size > SMALL_BYTES:
                await hold.wait(self.size, self.size if self.is_whole else announced or plane.max_bytes)
            if self.is_whole:
                self._leaving = self._leaving or asyncio.ensure_future(self._receive())
                self._leaving.add_done_callback(self._leave)
                return self.parts
            try:
                message = await asyncio.wait_for(self._receive(), plane.stall_seconds)
            except asyncio.TimeoutError:
                raise too_slow(self.size) from None
            if message["type"] != "http.request":
                raise ConnectionResetError
            self.add_to_body(message.get("body", b""))
            self.is_whole = not message.get("more_body")
        raise too_large(plane.max_bytes)

    def respond(self, reply: Reply, request_id: str) -> None:
        self.begin(reply.status, reply.headers, request_id, len(reply.body))
        self._last = reply.body

    def begin(self, status: int, headers: Mapping[str, str], request_id: str, size: int | None) -> None:
        lines = list(filter(None, map(header_of, headers.items())))
        if size is not None and status not in WITHOUT_BODY:
            lines.append((b"content-length", b"%d" % size))
        self._has_body = self.method != "HEAD" and status not in WITHOUT_BODY
        self._head = {"type": "http.response.start", "status": status, "headers": lines}

    async def write(self, data: Body | memoryview) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            await self._send_body(data[start : start + PIECE_BYTES], is_last=False)

    def end(self, is_whole: bool) -> None:
        self.parts, self.work = [], None
        if self.hold is not None:
            self.hold.release()
        self._ended.set_result(is_whole)

    def _leave(self, *_: object) -> None:
        self._has_left = True  # for work that is done, and whose stream is about to be sent
        for future in (self.work, self._leaving):
            if future is not None:
                future.cancel()

    async def _send_body(self, data: Body | memoryview, is_last: bool) -> None:
        try:
            if self._has_left:
                raise ConnectionResetError
            if self._head is not None:
                head, self._head = self._head, None
                await self._send(head)
            body = bytes(data) if self._has_body else b""
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        except OSError:  # how a host says that the caller has gone
            if not is_last:
                raise ConnectionResetError from None


def _target_of(scope: Message) -> str:
    """As it was sent, since a path is split before it is decoded, but without the prefix that the app is under."""
    path = scope["raw_path"].decode("latin-1") if scope.get("raw_path") else quote(scope["path"])
    prefix, query = scope.get("root_path", ""), scope.get("query_string", b"").decode("latin-1")
    if prefix and scope["path"].startswith(prefix):
        path = "/".join(["", *path.split("/")[prefix.count("/") + 1 :]])
    return f"{path}?{query}" if query else path


def _is_loopback(server: Sequence[Any] | None) -> bool:
    try:
        return not server or ipaddress.ip_address(server[0]).is_loopback
    except ValueError:  # a Unix socket
        return True
