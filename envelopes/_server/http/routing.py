"""What routes are made of: their patterns, the forms of their answers, and the way from a request to a model."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Mapping, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Callable, NamedTuple
from urllib.parse import unquote

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._protocols.call import Call
from envelopes._server.budget import SMALL_BYTES
from envelopes._server.data_plane import NOT_FOR_HANDLERS, DataPlane
from envelopes._server.http.request import HttpRequest, path_of
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import quote
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import JSON_HEADERS, Reply, error_reply
from envelopes._tensors.torchserve_errors import torchserve_error

GET, POST = ("GET", "HEAD"), ("POST",)
V2_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"

_CURLS_DEFAULT_TYPE = "application/x-www-form-urlencoded"
_WITHOUT_TYPE = NOT_FOR_HANDLERS | {"content-type"}


def document(value: Any, status: int = 200) -> Reply:
    return Reply(write_json(value), JSON_HEADERS, status)


def plain_error(refusal: Refusal) -> Reply:
    return error_reply(refusal.status, str(refusal))


def torchserves_error(refusal: Refusal) -> Reply:
    status, text = refusal.status, str(refusal)
    if refusal.torchserve_message:
        return torchserve_error(status, refusal.torchserve_message, refusal.kind)
    fields = {"error": text, "code": status, "type": refusal.kind or HTTPStatus(status).phrase, "message": text}
    return Reply(json.dumps(fields).encode(), JSON_HEADERS, status)


class Route(NamedTuple):
    """An endpoint takes the data plane, the request and its record, and the named parts of the path as keywords.

    It may return the engine's own future, and then the request needs no task.
    """

    verbs: tuple[str, ...]
    pattern: str
    endpoint: Callable[..., Awaitable[Outcome]]
    metric: str = ""  # the `method` label; it may name a part of the path that has a fixed set of values
    error_form: Callable[[Refusal], Reply] = plain_error
    rewords_errors: bool = False  # makes {"error": ...} of a model's error in any other form


Resolved = tuple[Route, str, Mapping[str, str]]


class Router:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self.resolve = lru_cache(maxsize=512)(self._resolve)

    def _resolve(self, verb: str, target: str) -> Resolved:
        """The route, its metric label and its arguments. The path is split first and decoded after."""
        path, allowed = path_of(target), list[str]()
        for route in self._routes:
            match = re.fullmatch(route.pattern, path.removesuffix("/"))
            if match and verb in route.verbs:
                arguments = {key: unquote(value) for key, value in match.groupdict().items() if value}
                return route, route.metric.format_map(arguments), arguments
            allowed += route.verbs if match else ()
        if allowed:
            message = f"{quote(path)} takes {' or '.join(allowed)}, not {quote(verb)}"
            raise Refusal(405, message, headers={"allow": ", ".join(allowed)})
        raise Refusal(404, f"there is no route {quote(path)}")


def call_of(request: HttpRequest, record: RequestRecord, dialect: str = "") -> Call:
    """With as much of the body as has come."""
    headers, content_type, dropped = request.sent_headers, request.headers.get("content-type", ""), NOT_FOR_HANDLERS
    # The body would be taken apart as a form. With no type, the worker reads it as JSON or as v2's binary.
    if dialect and content_type[:33].lower() == _CURLS_DEFAULT_TYPE:
        content_type, dropped = "", _WITHOUT_TYPE
    if not dropped.isdisjoint(request.headers):
        headers = {header: text for header, text in headers.items() if header.lower() not in dropped}
    call = Call(record.id, headers, content_type, request.parts, request.size)
    call.dialect = dialect
    return call


def infer(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str, call: Call
) -> Awaitable[Outcome]:
    if request.is_whole and request.size <= SMALL_BYTES and "transfer-encoding" not in request.headers:
        return plane.infer(record, name, version, call)
    request.expect_body(name)
    return _infer_once_read(plane, request, record, name, version, call)


async def read_call(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str, dialect: str = ""
) -> Call:
    """For a route that looks into the body. It may leave `name` empty."""
    call = call_of(request, record, dialect)
    await _read(plane, request, record, name, version, call)
    return call


async def _infer_once_read(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str, call: Call
) -> Outcome:
    await _read(plane, request, record, name, version, call)
    return await plane.infer(record, name, version, call)


async def _read(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str, call: Call
) -> None:
    """A request that names a model which cannot take it is refused before its body is read."""
    if name:
        await plane.admit(record, name, version)
    call.body = await request.body(name)
    call.size, record.hold = request.size, request.hold
    if "transfer-encoding" in request.headers:
        call.headers["content-length"] = str(request.size)
