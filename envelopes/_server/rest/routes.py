"""Every HTTP route of the gateway."""

from __future__ import annotations

from envelopes._server.openapi import endpoints as openapi
from envelopes._server.rest import batch_transform, endpoints, text_endpoints
from envelopes._server.rest.responses import torchserves_error
from envelopes._server.rest.routing import GET, POST, Route

V2_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_V1_MODEL = "/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
_OWN_MODEL = "(?P<name>[^/]+)(?:/(?P<version>[^/]+)(?:/(?P<rest>.+))?)?"

ROUTES = (
    Route(POST, V2_MODEL + "/(?P<verb>infer|explain)", endpoints.v2_infer, "v2.{verb}", rewords_errors=True),
    Route(GET, V2_MODEL, endpoints.v2_metadata, "v2.metadata"),
    Route(GET, V2_MODEL + "/config", endpoints.v2_config, "v2.config"),
    Route(GET, V2_MODEL + "/ready", endpoints.v2_ready),
    Route(GET, "/v2", endpoints.server_metadata),
    Route(GET, "/v2/health/live", endpoints.live),
    Route(GET, "/v2/health/ready", endpoints.ready),
    Route(
        POST,
        _V1_MODEL + "(?::|%3[Aa])(?P<verb>predict|explain)",
        endpoints.v1_predict,
        "v1.{verb}",
        rewords_errors=True,
    ),
    Route(GET, _V1_MODEL, endpoints.v1_status),
    Route(GET, _V1_MODEL + "/metadata", endpoints.v1_metadata, "v1.metadata"),
    Route(GET, "/v2/models", endpoints.model_list),
    Route(GET, "", endpoints.alive),
    Route((*GET, *POST), "/ping", endpoints.ping),
    Route(
        POST, "/invocations|/models/(?P<name>[^/]+)/invoke", endpoints.invocations, "invocations", rewords_errors=True
    ),
    *batch_transform.ROUTES,
    # `curl -T FILE`, as in TorchServe's manual, sends PUT.
    Route(
        ("POST", "PUT", "GET"),
        "/(?P<verb>predictions|explanations|wfpredict)/" + _OWN_MODEL,
        endpoints.predictions,
        "{verb}",
        torchserves_error,
    ),
    *text_endpoints.ROUTES,
    Route(GET, "/metrics", endpoints.prometheus),
    *openapi.ROUTES,
)
