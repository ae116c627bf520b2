"""The HTTP server: connections, one request's life, and draining."""

from __future__ import annotations

import asyncio
import logging
import socket

from aiohttp import web

from envelopes._gateway.errors import Refusal
from envelopes._gateway.metrics import Call
from envelopes._gateway.rest import responses
from envelopes._gateway.rest.routes import WrongVerb, resolve
from envelopes._gateway.rest.transfers import STALL_SECONDS
from envelopes._gateway.service import Service

logger = logging.getLogger("envelopes")

_IDLE_SECONDS = 75  # above the 60 after which most load balancers drop an idle connection themselves
_UNREAD_SECONDS = 30
_BACKLOG = 2048


class RestServer:
    def __init__(self, service: Service) -> None:
        self._service = service
        # aiohttp logs a traceback for each malformed request, which is the caller's affair.
        unheard = logging.Logger("unheard", logging.CRITICAL)
        self._http = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=unheard,
            keepalive_timeout=_IDLE_SECONDS,
            read_bufsize=1 << 20,
        )
        self._listener: asyncio.AbstractServer | None = None
        self._yet_to_ask: set[web.RequestHandler] = set()
        self._in_flight = 0

    async def start(self, listening: socket.socket) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it, and end when their replies go unread
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._connection, sock=listening, backlog=_BACKLOG)

    async def drain(self) -> None:
        """Takes no more connections, and returns when no request is in flight."""
        if self._listener is not None:
            self._listener.close()
        await asyncio.sleep(0.05)  # for requests that have arrived, but not been read
        while self._in_flight:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        self._http.pre_shutdown()
        await self._http.shutdown(0.5)

    def _connection(self) -> web.RequestHandler:
        connection = self._http()
        self._yet_to_ask.add(connection)
        asyncio.get_running_loop().call_later(STALL_SECONDS, self._drop_if_silent, connection)
        return connection

    def _drop_if_silent(self, connection: web.RequestHandler) -> None:
        """A new connection gets less time than an idle one, which has shown that it is a client."""
        if connection in self._yet_to_ask:
            self._yet_to_ask.remove(connection)
            connection.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._yet_to_ask.discard(request.protocol)
        self._in_flight += 1
        call = Call()
        try:
            response = await self._respond(request, call)
            call.status = response.status
            if self._service.is_draining or not request.content.is_eof():
                response.force_close()
            return response
        finally:
            self._in_flight -= 1
            self._service.metrics.record(call)

    async def _respond(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        route = None
        try:
            route, call.method, arguments = resolve(request.method, request.rel_url.raw_path)
            return await route.endpoint(self._service, request, call, **arguments)
        except Refusal as refusal:
            response = responses.refusal(request, refusal, route is not None and route.is_torchserves)
            if isinstance(refusal, WrongVerb):
                response.headers["Allow"] = ", ".join(refusal.allowed)
            return response
        except ConnectionError:
            raise  # the caller has gone
        except Exception:
            logger.exception("The gateway failed on a request")
            return responses.refusal(request, Refusal(500, "the gateway failed; its log has the details"), False)
