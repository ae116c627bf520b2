"""Every HTTP route of the gateway."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Mapping
from functools import lru_cache
from typing import Callable, NamedTuple
from urllib.parse import unquote

from aiohttp import web

from envelopes._core.errors import quote
from envelopes._gateway.errors import Refusal
from envelopes._gateway.rest import endpoints


class Route(NamedTuple):
    verbs: tuple[str, ...]
    pattern: str
    endpoint: Callable[..., Awaitable[web.StreamResponse]]
    metric: str = ""  # the `method` label; it may name a part of the path that has a fixed set of values
    is_torchserves: bool = False


class WrongVerb(Refusal):
    def __init__(self, verb: str, path: str, allowed: list[str]) -> None:
        super().__init__(405, f"{quote(path)} takes {' or '.join(allowed)}, not {quote(verb)}")
        self.allowed = allowed


_GET, _POST = ("GET", "HEAD"), ("POST",)
_V2_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_V1_MODEL = "/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
_OWN_MODEL = "(?P<name>[^/]+)(?:/(?P<version>[^/]+)(?:/(?P<rest>.+))?)?"

ROUTES = (
    Route(_POST, _V2_MODEL + "/(?P<verb>infer|explain)", endpoints.v2_infer, "v2.{verb}"),
    Route(_GET, _V2_MODEL, endpoints.v2_metadata, "v2.metadata"),
    Route(_GET, _V2_MODEL + "/config", endpoints.v2_config, "v2.config"),
    Route(_GET, _V2_MODEL + "/ready", endpoints.v2_ready),
    Route(_GET, "/v2", endpoints.server_metadata),
    Route(_GET, "/v2/health/live", endpoints.live),
    Route(_GET, "/v2/health/ready", endpoints.ready),
    Route(_POST, _V1_MODEL + "(?::|%3[Aa])(?P<verb>predict|explain)", endpoints.v1_predict, "v1.{verb}"),
    Route(_GET, _V1_MODEL, endpoints.v1_status),
    Route(_GET, _V1_MODEL + "/metadata", endpoints.v1_metadata, "v1.metadata"),
    Route(_GET, "/v[12]/models", endpoints.model_list),
    Route(_GET, "", endpoints.alive),
    Route((*_GET, *_POST), "/ping", endpoints.ping),
    Route(_POST, "/invocations|/models/(?P<name>[^/]+)/invoke", endpoints.invocations, "invocations"),
    # `curl -T FILE`, as in TorchServe's manual, sends PUT.
    Route(
        ("POST", "PUT", "GET"),
        "/(?P<verb>predictions|explanations|wfpredict)/" + _OWN_MODEL,
        endpoints.predictions,
        "{verb}",
        is_torchserves=True,
    ),
    Route(_GET, "/metrics", endpoints.prometheus),
)


@lru_cache(maxsize=512)
def resolve(verb: str, path: str) -> tuple[Route, str, Mapping[str, str]]:
    """The route, its metric label and its arguments. `path` is split first and decoded after."""
    allowed: list[str] = []
    for route in ROUTES:
        match = re.fullmatch(route.pattern, path.removesuffix("/"))
        if match and verb in route.verbs:
            arguments = {key: unquote(value) for key, value in match.groupdict().items() if value}
            return route, route.metric.format_map(arguments), arguments
        allowed += route.verbs if match else ()
    if allowed:
        raise WrongVerb(verb, path, allowed)
    raise Refusal(404, f"there is no route {quote(path)}")
