"""The server's ports: what each answers, and who may call it."""

from __future__ import annotations

import contextlib

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import whole_property
from envelopes._server.access import Access
from envelopes._server.access.keys import KeyFile
from envelopes._server.access.tls import ServerTls
from envelopes._server.drop_in import inference_routes, metrics_routes
from envelopes._server.gateway import Gateway
from envelopes._server.http.server import Listener
from envelopes._server.management.calls import NO_OTHER_ROUTE
from envelopes._server.management.manager import Manager
from envelopes._server.management.repository import RepositoryApi
from envelopes._server.management.torchserve_api import ManagementApi
from envelopes._server.management.workflow_api import WorkflowApi
from envelopes._server.routes import endpoints
from envelopes._server.routes.endpoints import ROUTES
from envelopes._server.run.options import Options
from envelopes._server.run.preparation import Preparation

# A client that loads a model goes on to ask the same address whether it is ready.
_PROBES = (endpoints.live, endpoints.ready, endpoints.v2_ready, endpoints.v1_status)
_IN_THE_CLEAR = "will cross the network in the clear, unless a proxy encrypts them; see --tls-cert."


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
        gateway.inference.routes = inference_routes()
    if drop_in and drop_in.metrics:
        host, port, uses_tls = drop_in.metrics
        keyless, key = Access(tls=access.tls if uses_tls else None), "metrics_address"
        say(f"Metrics on {gateway.listen(host, port, metrics_routes(), keyless, key, key).url}")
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
        *(WorkflowApi(manager).routes() if prepared.drop_in else ()),
        *RepositoryApi(manager).routes(may_change_models),
        *(route for route in ROUTES if route.endpoint in _PROBES),
        NO_OTHER_ROUTE,
    ]


def inference_access(options: Options) -> Access:
    keys = KeyFile(options.api_key_file, "--api-key-file") if options.api_key_file else None
    return Access(keys, _tls(options), options.cors_origins)


def management_access(options: Options, inference: Access) -> Access:
    """No page may call it: an origin that was let in to ask a model must not come to change the models."""
    keys = KeyFile(options.management_key_file, "--management-key-file") if options.management_key_file else None
    return Access(keys, inference.tls, refuses_pages=keys is None)


def check_inference(listener: Listener) -> None:
    keys, tls = listener.access.keys, listener.access.tls
    host = listener.exposed_host
    if host is None or (tls and tls.is_mutual):
        return
    if keys is None:
        say(f"Anyone who can reach {host} may call the models, with no key; --api-key-file asks for one.")
    elif tls is None:
        say(f"Keys {_IN_THE_CLEAR}")


def check_management(listener: Listener, inference: Access) -> None:
    if listener.access.keys is not None:
        if listener.exposed_host and listener.access.tls is None:
            say(f"Management keys {_IN_THE_CLEAR}")
    elif listener.exposed_host:
        raise LaunchError(
            f"management on {listener.host} would let other machines change the models; "
            "give --management-key-file, or keep it on 127.0.0.1"
        )
    elif inference.keys is not None:
        say("Any program on this machine may manage the models, with no key; --management-key-file asks for one.")


def _tls(options: Options) -> ServerTls | None:
    if options.tls_cert and options.tls_key:
        return ServerTls(options.tls_cert, options.tls_key, options.tls_client_ca)
    if options.tls_cert or options.tls_key or options.tls_client_ca:
        raise LaunchError("TLS needs both --tls-cert and --tls-key; they may name the same file")
    return None
