"""What an HTTP caller with no key may have: a probe's status, and the files of the /docs page.

Everything else is a 401, whether or not there is such a route. So a new route is closed until it is listed here.
"""

from __future__ import annotations

import re
from functools import partial

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._server.access.keys import KEY_HEADER, unauthorized
from envelopes._server.access.origins import Origins
from envelopes._server.access.rules import Access
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.observe.record import RequestRecord
from envelopes._server.rest.responses import document
from envelopes._server.rest.routing import Resolved, Route, Router, path_of
from envelopes._tensors.messages import Reply

_PAGE = re.compile(r"/docs(/[^/]+)?")  # a browser cannot send a key as it opens a page
# What each probe says when it passes, and when it fails.
_PROBES: dict[str, tuple[object, object]] = {
    "": ({"status": "alive"}, {}),
    "/v2/health/live": ({"live": True}, {}),
    "/v2/health/ready": ({"ready": True}, {"ready": False}),
    "/ping": ({"status": "Healthy"}, {"status": "Unhealthy"}),
}


class HttpGuard:
    def __init__(self, router: Router, access: Access, origins: Origins | None) -> None:
        self._router = router
        self._access = access
        self._origins = origins

    def resolve(self, request: HttpRequest, record: RequestRecord) -> Resolved:
        """As the router does, but with an endpoint that gives no more than this caller may have."""
        if self._origins is not None and (preflight := self._origins.preflight_route(request)):
            return preflight, "", {}
        if self._access.refuses_pages and "origin" in request.headers:
            raise Refusal(403, "this port has no key, so it takes no request from a web page")
        keys = self._access.keys
        if keys is not None:
            record.needs_key = True
            authorization = _take_key_out(request)
            if not keys.admits(authorization):
                return self._resolve_without_key(request, authorization)
        return self._router.resolve(request.method, request.target)

    def _resolve_without_key(self, request: HttpRequest, authorization: str) -> Resolved:
        try:
            route, metric, arguments = self._router.resolve(request.method, request.target)
        except Refusal:
            raise unauthorized(authorization) from None
        path = path_of(request.target).removesuffix("/")
        if _PAGE.fullmatch(path):
            return route, metric, arguments
        endpoint = partial(_only_status, route, *_PROBES[path]) if path in _PROBES else partial(_refuse, authorization)
        return route._replace(endpoint=endpoint), metric, {}


def _take_key_out(request: HttpRequest) -> str:
    """So that nothing after this can pass it on or log it."""
    request.sent_headers = {name: text for name, text in request.sent_headers.items() if name.lower() != KEY_HEADER}
    return request.headers.pop(KEY_HEADER, "")


async def _only_status(
    route: Route, passing: object, failing: object, plane: DataPlane, request: HttpRequest, record: RequestRecord
) -> Reply:
    status = (await route.endpoint(plane, request, record)).status
    return document(passing if status < 400 else failing, status)


async def _refuse(authorization: str, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Outcome:
    raise unauthorized(authorization)
