"""The management port."""

from __future__ import annotations

from envelopes._gateway.access.rules import Access
from envelopes._gateway.gateway import Gateway
from envelopes._gateway.listener import Listener
from envelopes._gateway.rest import endpoints
from envelopes._gateway.rest.routes import ROUTES
from envelopes._gateway.rest.routing import Route
from envelopes._serve.access import check_management, management_access
from envelopes._serve.management.manager import Manager
from envelopes._serve.management.repository import RepositoryApi
from envelopes._serve.management.torchserve_api import ManagementApi
from envelopes._serve.options import Options

# A client that loads a model goes on to ask the same address whether it is ready.
_PROBES = (endpoints.live, endpoints.ready, endpoints.v2_ready, endpoints.v1_status)


def take_management_port(gateway: Gateway, options: Options, inference: Access) -> Listener:
    assert options.management_port is not None
    access = management_access(options, inference)
    listener = gateway.listen(
        options.management_host, options.management_port, (), access, "--management-host", "--management-port"
    )
    check_management(listener, inference)
    return listener


def management_routes(manager: Manager, default_workers: int, may_change_models: bool) -> list[Route]:
    return [
        *ManagementApi(manager, default_workers).routes(may_change_models),
        *RepositoryApi(manager).routes(may_change_models),
        *(route for route in ROUTES if route.endpoint in _PROBES),
    ]
