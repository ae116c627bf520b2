"""One HTTP request's life: its route, its endpoint, its response and its record."""

from __future__ import annotations

from collections.abc import Sequence

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._server.access.guard import HttpGuard
from envelopes._server.access.origins import Origins
from envelopes._server.access.rules import Access
from envelopes._server.budget import SMALL_BYTES
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.observe.record import RequestRecord
from envelopes._server.rest.responses import as_plain_error, plain_error, send_stream
from envelopes._server.rest.routing import Route, Router
from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.messages import TRACE_HEADERS, Reply


class RestApp:
    def __init__(self, plane: DataPlane, routes: Sequence[Route], access: Access) -> None:
        self._plane = plane
        self._router = Router(routes)
        self._origins = Origins(access.origins) if access.origins else None
        is_open = access == Access(tls=access.tls)
        self._guard = None if is_open else HttpGuard(self._router, access, self._origins)

    async def handle(self, request: HttpRequest) -> None:
        record, route = RequestRecord(request.headers, request), None
        outcome: Outcome
        try:
            try:
                if request.fault is not None:
                    raise request.fault
                if self._guard is None:
                    route, record.method, arguments = self._router.resolve(request.method, request.target)
                else:
                    route, record.method, arguments = self._guard.resolve(request, record)
                outcome = await route.endpoint(self._plane, request, record, **arguments)
                if outcome.status >= 400 and isinstance(outcome, Reply):
                    outcome = _traced(request, as_plain_error(outcome) if route.rewords_errors else outcome)
            except ConnectionError:
                raise  # the caller has gone
            except Exception as error:
                outcome = _traced(request, _error_reply(error, route, record))
            if self._origins is not None:
                outcome = self._origins.marked(request, outcome)
            if not isinstance(outcome, Reply):
                assert route is not None
                record.status = await send_stream(request, outcome, record.request_id, route.error_form)
                return
            if len(outcome.body) <= SMALL_BYTES:
                request.respond(outcome, record.request_id)
            else:
                await request.respond_in_pieces(outcome, record.request_id)
            record.status = outcome.status
        finally:
            self._plane.observe(record)


def _error_reply(error: Exception, route: Route | None, record: RequestRecord) -> Reply:
    if not isinstance(error, EnvelopeError):
        error = record.report_fault(error)
    refusal = error if isinstance(error, Refusal) else Refusal(error.status, str(error))
    reply = (route.error_form if route else plain_error)(refusal)
    return reply._replace(headers={**reply.headers, **refusal.headers})


def _traced(request: HttpRequest, reply: Reply) -> Reply:
    traces = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
    return reply._replace(headers={**traces, **reply.headers})
