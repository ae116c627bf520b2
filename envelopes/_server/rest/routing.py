"""Finds a request's route."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Mapping, Sequence
from functools import lru_cache
from typing import Callable, NamedTuple
from urllib.parse import parse_qsl, unquote

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._server.http.request import HttpRequest
from envelopes._server.rest.responses import plain_error
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

GET, POST = ("GET", "HEAD"), ("POST",)

_PATH = re.compile(r"(?:https?://[^/?#]*)?([^?#]*)", re.IGNORECASE)


class Route(NamedTuple):
    """An endpoint takes the data plane, the request and its record, and the named parts of the path as keywords."""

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


def path_of(target: str) -> str:
    match = _PATH.match(target)
    assert match is not None
    return match[1]


def query_of(request: HttpRequest) -> list[tuple[str, str]]:
    return parse_qsl(request.target.partition("?")[2], keep_blank_values=True)
