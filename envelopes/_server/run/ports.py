"""The server's ports, and what each answers."""

from __future__ import annotations

import contextlib

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import whole_property
from envelopes._server.access import Access
from envelopes._server.drop_in import own_routes
from envelopes._server.gateway import Gateway
from envelopes._server.http.server import Listener
from envelopes._server.management.errors import NO_OTHER_ROUTE
from envelopes._server.management.manager import Manager
from envelopes._server.management.repository import RepositoryApi
from envelopes._server.management.torchserve_api import ManagementApi
from envelopes._server.routes import endpoints
from envelopes._server.routes.endpoints import ROUTES
from envelopes._server.run.access import check_inference, check_management, inference_access, management_access
from envelopes._server.run.preparation import Preparation

# A client that loads a model goes on to ask the same address whether it is ready.
_PROBES = (endpoints.live, endpoints.ready, endpoints.v2_ready, endpoints.v1_status)


async def take_ports(stack: contextlib.AsyncExitStack, prepared: Preparation) -> tuple[Gateway, Listener | None]:
    """The gateway, and its management listener, which has no routes yet. Both are closed with `stack`."""
    options, drop_in = prepared.options, prepared.drop_in
    access = inference_access(options)
    inference = access._replace(tls=None) if drop_in and not drop_in.inference_uses_tls else access
    grpc_host = drop_in.grpc_host if drop_in else ""
    gateway = Gateway(options.host, options.http_port, options.grpc_port, inference, grpc_host)
    await stack.enter_async_context(gateway)
    check_inference(gateway.inference)
    if drop_in:
        gateway.inference.routes = own_routes.inference_routes()
    if drop_in and drop_in.metrics:
        host, port, uses_tls = drop_in.metrics
        keyless, key = Access(tls=access.tls if uses_tls else None), "metrics_address"
        say(f"Metrics on {gateway.listen(host, port, own_routes.metrics_routes(), keyless, key, key).url}")
    return gateway, _take_management_port(gateway, prepared, access)


def _take_management_port(gateway: Gateway, prepared: Preparation, inference: Access) -> Listener | None:
    options, drop_in = prepared.options, prepared.drop_in
    if options.management_port is None:
        return None
    access = management_access(options, inference)
    if drop_in and not drop_in.management_uses_tls:
        access = access._replace(tls=None)
    flags = ("management_address",) * 2 if drop_in else ("--management-host", "--management-port")
    try:
        management = gateway.listen(options.management_host, options.management_port, (), access, *flags)
    except LaunchError:
        if 0 < options.management_port == options.grpc_port:  # TorchServe's 8081 is where gRPC goes by default
            raise LaunchError(
                f"port {options.grpc_port} is taken by this server's gRPC; choose another {flags[1]} or --grpc-port"
            ) from None
        raise
    check_management(management, inference)
    say(f"Management on {management.url}")
    return management


def give_routes(management: Listener, manager: Manager, prepared: Preparation) -> None:
    may_change_models = prepared.drop_in is None or prepared.drop_in.may_change_models
    default_workers = whole_property(prepared.own_properties, "default_workers_per_model") or 0
    management.routes = [
        *ManagementApi(manager, default_workers).routes(may_change_models),
        *RepositoryApi(manager).routes(may_change_models),
        *(route for route in ROUTES if route.endpoint in _PROBES),
        NO_OTHER_ROUTE,
    ]
