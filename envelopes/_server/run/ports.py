"""The server's ports: what each answers, and who may call it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import whole_property
from envelopes._server.access import Access
from envelopes._server.access.keys import KeyFile
from envelopes._server.access.tls import ServerTls
from envelopes._server.data_plane import DataPlane
from envelopes._server.drop_in import inference_routes, metrics_routes
from envelopes._server.grpc.server import GrpcServer
from envelopes._server.http.routing import Route
from envelopes._server.http.server import Listener, address_to_call, take_port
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


class Gateway:
    """Takes its ports at once, so that a clash shows before anything slow has started. Port 0 is any."""

    def __init__(self, prepared: Preparation) -> None:
        self._prepared, options, drop_in = prepared, prepared.options, prepared.drop_in
        self._listeners: list[Listener] = []
        access = inference_access(options)
        own = access._replace(tls=None) if drop_in and not drop_in.inference_uses_tls else access
        routes = inference_routes() if drop_in else ROUTES
        self.inference = self._listen(options.host, options.http_port, routes, own, "--host", "--http-port")
        grpc_host = (drop_in and drop_in.grpc_host) or self.inference.host
        grpc_socket = take_port(grpc_host, options.grpc_port, "--host", "--grpc-port")
        self._grpc, (grpc_host, grpc_port) = GrpcServer(grpc_socket, own), grpc_socket.getsockname()[:2]
        self.grpc_address = address_to_call(grpc_host, grpc_port)
        self.inference.hosts.append(grpc_host)
        check_inference(self.inference)
        if drop_in and drop_in.metrics:
            host, port, uses_tls = drop_in.metrics
            keyless, key = Access(tls=access.tls if uses_tls else None), "metrics_address"
            say(f"Metrics on {self._listen(host, port, metrics_routes(), keyless, key, key).url}")
        if options.management_port is not None:
            self._management = self._take_management_port(options.management_port, access)

    async def start(self, plane: DataPlane, manager: Manager | None) -> None:
        self._plane = plane
        if manager is not None and self._prepared.options.management_port is not None:
            self._management.routes = _management_routes(manager, self._prepared)
        await self._grpc.start(plane)
        for listener in self._listeners:
            await listener.start(plane)

    async def drain(self, delay: float) -> None:
        """Fails readiness, serves on for `delay`, and returns when the requests in flight are answered.

        Closing a port resets the connections that wait to be accepted, so a balancer must turn away before that.
        """
        self._plane.is_draining = True
        for listener in self._listeners:
            listener.give_notice()
        await asyncio.sleep(delay)
        await asyncio.gather(self._grpc.drain(), *(listener.drain() for listener in self._listeners))

    async def close(self) -> None:
        await self._grpc.close()
        await asyncio.gather(*(listener.close() for listener in self._listeners))

    def _listen(self, host: str, port: int, routes: Sequence[Route], access: Access, *flags: str) -> Listener:
        """`flags` are what an error tells the user to change: the host's, and the port's."""
        self._listeners.append(Listener(take_port(host, port, *flags), routes, access))
        return self._listeners[-1]

    def _take_management_port(self, port: int, inference: Access) -> Listener:
        options, drop_in = self._prepared.options, self._prepared.drop_in
        access = management_access(options, inference)
        if drop_in and not drop_in.management_uses_tls:
            access = access._replace(tls=None)
        flags = ("management_address",) * 2 if drop_in else ("--management-host", "--management-port")
        try:
            management = self._listen(options.management_host, port, (), access, *flags)
        except LaunchError:
            if 0 < port == options.grpc_port:  # TorchServe's 8081 is where gRPC goes by default
                message = f"port {port} is taken by this server's gRPC; choose another {flags[1]} or --grpc-port"
                raise LaunchError(message) from None
            raise
        check_management(management, inference)
        say(f"Management on {management.url}")
        return management


def _management_routes(manager: Manager, prepared: Preparation) -> list[Route]:
    may_change_models = prepared.drop_in is None or prepared.drop_in.may_change_models
    default_workers = whole_property(prepared.own_properties, "default_workers_per_model") or 0
    return [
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
