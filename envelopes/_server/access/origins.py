"""CORS: which sites' pages a browser may let call the server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.observe.record import RequestRecord
from envelopes._server.rest.routing import Route
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_ANY = "*"
_REMEMBERED_SECONDS = "600"


class Origins:
    """Cookies are never allowed: a page sends its key in a header, as any other caller does."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(origins)
        self._preflight = Route(("OPTIONS",), "", self._answer_preflight)

    def preflight_route(self, request: HttpRequest) -> Route | None:
        """A browser sends a preflight with no key. Its answer is the same for every path, and so shows nothing."""
        is_preflight = request.method == "OPTIONS" and "access-control-request-method" in request.headers
        return self._preflight if is_preflight else None

    def marked(self, request: HttpRequest, outcome: Outcome) -> Outcome:
        headers = self._with_marks(request.headers.get("origin", ""), outcome.headers)
        if isinstance(outcome, Reply):
            return Reply(outcome.body, headers, outcome.status)
        outcome.headers = headers
        return outcome

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or _ANY in self._origins

    def _with_marks(self, origin: str, headers: Mapping[str, str]) -> dict[str, str]:
        marked = {**headers, "vary": f"{headers['vary']}, Origin" if "vary" in headers else "Origin"}
        if origin and self._allows(origin):
            marked["access-control-allow-origin"] = origin if origin in self._origins else _ANY
            marked["access-control-expose-headers"] = ", ".join(["x-request-id", *headers])
        return marked

    async def _answer_preflight(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        asked = request.headers
        origin = asked.get("origin", "")
        if not self._allows(origin):
            raise Refusal(403, f"pages from {quote(origin)} may not call this server (envelopes serve --cors-origin)")
        headers = {
            "access-control-allow-methods": asked["access-control-request-method"],
            "access-control-allow-headers": asked.get("access-control-request-headers", ""),
            "access-control-max-age": _REMEMBERED_SECONDS,
        }
        return Reply(b"", headers, 204)
