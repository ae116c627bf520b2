"""What management calls have in common: their parameters, and TorchServe's replies and errors, which scripts read."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection, Sequence
from http import HTTPStatus
from typing import Any

from envelopes._engine.errors import Refusal
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._server.http.routing import Route
from envelopes._server.management.state import State
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_error, torchserve_json

LEAST, _MOST = -(2**31), 2**31 - 1  # TorchServe counts in 32 bits

_MOST_BYTES = 1 << 16
_PAGE = 100
_VERBS = ("GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS")


class Parameters:
    """An empty value is none. TorchServe also passes over a name or a value that it cannot read; here that is a 400."""

    def __init__(self, pairs: Collection[tuple[str, Any]], known: Collection[str]) -> None:
        self._values: dict[str, Any] = {}
        for name, value in pairs:
            if name not in known:
                close = difflib.get_close_matches(name[:100], known, 1)
                advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known) or 'none'}"
                raise bad_request(f"{quote(name)} is not a parameter of this call; {advice}")
            if name in self._values and self._values[name] != value:
                raise bad_request(f"{name} is given twice")
            self._values[name] = value

    @classmethod
    async def of(cls, request: HttpRequest, *known: str) -> Parameters:
        """Those of the query, and of a JSON object in the body."""
        parts = await request.body()
        if request.size > _MOST_BYTES:
            raise bad_request("the body is too large for parameters; put an archive in the model store")
        body = b"".join(parts)
        try:
            fields = json.loads(body) if body.strip() else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise bad_request("the body is not a JSON object; send the parameters as one, or in the query")
        return cls([*query_of(request), *fields.items()], known)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def raw(self, name: str) -> Any:
        return self._values.get(name)

    def text(self, name: str) -> str:
        value = self._values.get(name)
        if value is not None and not isinstance(value, str):
            raise bad_request(f"{name} must be text, not {quote(value)}")
        return value or ""

    def whole(self, name: str, least: int = LEAST, most: int = _MOST) -> int | None:
        value = self._values.get(name)
        if value in (None, ""):
            return None
        text = str(value)
        digits = text.removeprefix("-")
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 10 and least <= int(text) <= most):
            bounds = (f" from {least}" if least > LEAST else "") + (f" up to {most}" if most < _MOST else "")
            raise bad_request(f"{name} must be a whole number{bounds}, not {quote(value)}")
        return int(text)

    def flag(self, name: str, default: bool) -> bool:
        value = self._values.get(name)
        if value in (None, ""):
            return default
        if str(value).lower() not in ("true", "false"):
            raise bad_request(f"{name} must be true or false, not {quote(value)}")
        return str(value).lower() == "true"


async def page_of(request: HttpRequest, key: str, listed: Sequence[Any]) -> Reply:
    given = await Parameters.of(request, "limit", "next_page_token")
    limit, first = given.whole("limit"), max(given.whole("next_page_token") or 0, 0)
    last = first + (limit if limit is not None and 0 <= limit <= _PAGE else _PAGE)
    more = {"nextPageToken": str(last)} if last <= len(listed) else {}
    return Reply(torchserve_json({**more, key: listed[first:last]}))


def status_reply(state: State, message: str, status: int = 200) -> Reply:
    return Reply(torchserve_json({"status": message, **state.warning}), status=status)


def torchserves_routes(*table: tuple[tuple[str, ...], str, Any]) -> list[Route]:
    """Any other verb on one of these paths is a 405."""
    others = _VERBS, "|".join(re.sub(r"\?P<\w+>", "?:", pattern) for _, pattern, _ in table), not_allowed
    return [Route(*row, error_form=torchserves_form) for row in (*table, others)]


def torchserves_form(refusal: Refusal) -> Reply:
    kind = refusal.kind or HTTPStatus(refusal.status).phrase
    return torchserve_error(refusal.status, refusal.torchserve_message or str(refusal), kind)


def bad_request(message: str) -> Refusal:
    return Refusal(400, message, "BadRequestException")


def conflict(message: str) -> Refusal:
    return Refusal(409, message, "ConflictStatusException")


def not_found(name: str, version: str, has_other_versions: bool) -> Refusal:
    if has_other_versions:
        message = f"Model version: {version} does not exist for model: {name}"
        return Refusal(404, message, "ModelVersionNotFoundException")
    return Refusal(404, f"Model not found: {name}", "ModelNotFoundException")


async def not_allowed(plane: DataPlane, request: HttpRequest, record: RequestRecord, **path: str) -> Reply:
    raise Refusal(405, "Requested method is not allowed, please refer to API document.", "MethodNotAllowedException")


async def _no_route(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    raise Refusal(404, "Requested resource is not found, please refer to API document.", "ResourceNotFoundException")


# It goes last, and leaves the other protocols' paths to the router.
NO_OTHER_ROUTE = Route(_VERBS, "(?!/v[12]/).*", _no_route, "", torchserves_form)
