"""One HTTP request's life: who may make it, its route, its response and its record."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Coroutine, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

from envelopes._engine.engine import Outcome, Stream
from envelopes._engine.errors import Refusal
from envelopes._protocols.streams import EVENT_STREAM, as_error_event
from envelopes._server.access import Access
from envelopes._server.access.keys import KEY_HEADER, unauthorized
from envelopes._server.access.origins import Origins
from envelopes._server.budget import SMALL_BYTES, Hold
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest, path_of
from envelopes._server.http.routing import Resolved, Route, Router, document
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.messages import JSON, TRACE_HEADERS, Reply, error_reply, error_text

# All that a caller with no key may have, so that a new route is closed until it is listed here.
_PAGE = re.compile(r"/docs(/[^/]+)?")  # a browser cannot send a key as it opens a page
_PROBES: dict[str, tuple[object, object]] = {  # what each says when it passes, and when it fails
    "": ({"status": "alive"}, {}),
    "/v2/health/live": ({"live": True}, {}),
    "/v2/health/ready": ({"ready": True}, {"ready": False}),
    "/ping": ({"status": "Healthy"}, {"status": "Unhealthy"}),
}


class App:
    """`is_local` says that only this machine can reach the port."""

    def __init__(self, plane: DataPlane, routes: Sequence[Route], access: Access, is_local: bool) -> None:
        self._plane = plane
        self._router = Router(routes)
        self._access = access
        self._origins = Origins(access.origins, trusts_names=not is_local or access.keys is not None)
        self._no_route = Route((), "", self._answer_preflight)

    def handle(self, request: HttpRequest) -> None:
        record, route = RequestRecord(request.headers, request), self._no_route
        work: Any
        try:
            if request.fault is not None:
                raise request.fault
            route, record.method, arguments = self._resolve(request, record)
            work = route.endpoint(self._plane, request, record, **arguments)
            work = asyncio.create_task(work) if type(work) is CoroutineType else work
        except Exception as error:
            work = asyncio.Future()
            work.set_exception(error)
        request.work = work
        work.add_done_callback(partial(self._respond, request, record, route))

    def _resolve(self, request: HttpRequest, record: RequestRecord) -> Resolved:
        """As the router does, but with an endpoint that gives no more than this caller may have."""
        headers, method, keys = request.headers, request.method, self._access.keys
        if method == "OPTIONS" and "access-control-request-method" in headers:
            return self._no_route, "", {}
        if keys is not None:
            record.needs_key = True
            authorization = _take_key_out(request)
            if not keys.admits(authorization):
                return self._resolve_without_key(request, authorization)
        resolved = route, metric, _ = self._router.resolve(method, request.target)
        if method == "GET" or "origin" in headers or "sec-fetch-site" in headers:
            if self._access.refuses_pages and ("origin" in headers or self._origins.is_from_other_site(headers)):
                raise Refusal(403, "this port has no key, so it takes no request from a web page")
            only_reads = method in ("GET", "HEAD") and not (metric and "POST" in route.verbs)
            if not only_reads and (refusal := self._origins.refusal(headers)):
                return route._replace(endpoint=partial(_refuse, refusal)), metric, {}
        return resolved

    def _resolve_without_key(self, request: HttpRequest, authorization: str) -> Resolved:
        try:
            route, metric, arguments = self._router.resolve(request.method, request.target)
        except Refusal:
            raise unauthorized(authorization) from None
        path = path_of(request.target).removesuffix("/")
        if _PAGE.fullmatch(path) and request.method in ("GET", "HEAD"):
            return route, metric, arguments
        if path in _PROBES:
            return route._replace(endpoint=partial(_only_status, route, *_PROBES[path])), metric, {}
        return route._replace(endpoint=partial(_refuse, unauthorized(authorization))), metric, {}

    async def _answer_preflight(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        """A browser sends it with no key. Its answer is the same for every path, and so shows nothing."""
        return Reply(b"", self._origins.preflight(request.headers), 204)

    def _respond(
        self, request: HttpRequest, record: RequestRecord, route: Route, work: asyncio.Future[Outcome]
    ) -> None:
        sending: Coroutine[Any, Any, bool]
        is_whole = False
        try:
            error = ConnectionResetError() if work.cancelled() else work.exception()
            outcome = work.result() if error is None else _error_reply(error, route, record)
            if outcome.status >= 400 or self._access.origins:
                outcome = self._finished(request, route, outcome)
            if isinstance(outcome, Reply) and len(outcome.body) <= SMALL_BYTES:
                request.respond(outcome, record.request_id)
                record.status, is_whole = outcome.status, True
            else:
                if isinstance(outcome, Reply):
                    stream, sending = None, self._send_large(request, record, route, outcome)
                else:
                    stream, sending = outcome, self._send_stream(request, record, route, outcome)
                request.work = asyncio.ensure_future(sending)
                request.work.add_done_callback(partial(self._after_sending, request, record, stream))
                return
        except ConnectionError:
            pass  # the caller has gone
        except Exception as fault:
            record.status = record.report_fault(fault).status
        request.end(is_whole)
        self._plane.observe(record)

    def _finished(self, request: HttpRequest, route: Route, outcome: Outcome) -> Outcome:
        """With the headers that errors and web pages get."""
        headers = request.headers
        if not isinstance(outcome, Reply):
            outcome.headers = self._origins.marked(headers, outcome.headers)
            return outcome
        if outcome.status >= 400:
            outcome = _as_plain_error(outcome) if route.rewords_errors else outcome
            traces = {name: headers[name] for name in TRACE_HEADERS if name in headers}
            outcome = outcome._replace(headers={**traces, **outcome.headers})
        return Reply(outcome.body, self._origins.marked(headers, outcome.headers), outcome.status)

    async def _send_large(self, request: HttpRequest, record: RequestRecord, route: Route, reply: Reply) -> bool:
        request.parts, request.hold = [], request.hold or Hold(self._plane.budget)
        body: bytes | memoryview
        try:
            body = await request.hold.keep(reply.body)
        except Refusal as refusal:
            reply = _error_reply(refusal, route, record)
            body, reply = reply.body, reply._replace(headers=self._finished(request, route, reply).headers)
        status = reply.status
        request.begin(status, reply.headers, record.request_id, len(body))
        del reply  # its body may be on disk now
        await request.write(body)
        record.status = status
        return True

    async def _send_stream(self, request: HttpRequest, record: RequestRecord, route: Route, stream: Stream) -> bool:
        """The first status went with the headers, so a later error must show otherwise.

        Among server-sent events, it is one more event. After raw chunks, it is one more chunk, and the stream then
        breaks off, which every HTTP client reports.
        """
        request.begin(stream.status, stream.headers, record.request_id, None)
        try:
            while (chunk := await stream.read()) is not None:
                await request.write(chunk)
            last = stream.last
        except Refusal as refusal:
            last = route.error_form(refusal)
        stream.close()
        is_events = stream.headers.get("content-type", "").startswith(EVENT_STREAM)
        if is_events and last.status >= 400 and last.headers.get("content-type") == JSON:  # and so not yet an event
            last = as_error_event(route.error_form(Refusal(last.status, error_text(last.status, last.body))))
        await request.write(last.body)
        record.status = max(stream.status, last.status)
        return is_events or last.status < 400 or stream.status >= 400

    def _after_sending(
        self, request: HttpRequest, record: RequestRecord, stream: Stream | None, sending: asyncio.Future[bool]
    ) -> None:
        """Not a `finally`, since a task that is cancelled before it starts runs none."""
        if stream is not None:
            stream.close()
        error = ConnectionResetError() if sending.cancelled() else sending.exception()
        if error is not None and not isinstance(error, ConnectionError):
            record.status = record.report_fault(error).status
        request.end(error is None and sending.result())
        self._plane.observe(record)


def _error_reply(error: BaseException, route: Route, record: RequestRecord) -> Reply:
    if isinstance(error, ConnectionError):
        raise error
    if not isinstance(error, EnvelopeError):
        error = record.report_fault(error)
    refusal = error if isinstance(error, Refusal) else Refusal(error.status, str(error))
    reply = route.error_form(refusal)
    error.__traceback__ = None  # its frames hold the body, and often the error itself
    return reply._replace(headers={**reply.headers, **refusal.headers})


def _as_plain_error(reply: Reply) -> Reply:
    """A handler with no envelope fails in TorchServe's form, or in one of its own."""
    if reply.body.startswith(b'{"error":'):
        return reply
    body = error_reply(reply.status, error_text(reply.status, reply.body)).body
    return Reply(body, {**reply.headers, "content-type": JSON}, reply.status)


def _take_key_out(request: HttpRequest) -> str:
    """So that nothing after this can pass it on or log it."""
    request.sent_headers = {name: text for name, text in request.sent_headers.items() if name.lower() != KEY_HEADER}
    return request.headers.pop(KEY_HEADER, "")


async def _only_status(
    route: Route, passing: object, failing: object, plane: DataPlane, request: HttpRequest, record: RequestRecord
) -> Reply:
    status = (await route.endpoint(plane, request, record)).status
    return document(passing if status < 400 else failing, status)


async def _refuse(refusal: Refusal, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Outcome:
    raise refusal
