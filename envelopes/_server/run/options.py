"""What the command line asks of a server."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from envelopes._server.run.packed_model import PackedModel


class Options(NamedTuple):
    """There is either a `model_store`, or the two addresses to `attach` to. `drop_in` may find the store itself."""

    model_store: Path | None = None
    attach: tuple[str, str] | None = None
    key_file: Path | None = None
    ts_config: Path | None = None
    engine: str = "auto"
    host: str = "127.0.0.1"
    http_port: int = 8080
    grpc_port: int = 8081
    management_host: str = "127.0.0.1"
    management_port: int | None = None
    drop_in: bool = False
    max_bytes: int | None = None
    max_pending_bytes: int | None = None
    api_key_file: Path | None = None
    management_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    cors_origins: tuple[str, ...] = ()
    access_log: str | None = None
    shutdown_delay: float = 0
    keep_alive: float = 620  # Google's load balancer keeps a connection for 600, and must be the one to close it
    stall_timeout: float = 10
    verbose: bool = False
    watch: bool = False
    state_file: Path | None = None
    no_state: bool = False
    autoscale: bool = False
    on_demand: bool = False
    idle_seconds: float = 300
    properties: tuple[tuple[str, str], ...] = ()  # those that `torchserve --start`'s flags set
    given: frozenset[str] = frozenset()  # the names of those that the user set
    model: PackedModel | None = None  # what the store holds, if the user named a model in its place
