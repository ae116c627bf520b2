"""Turns TorchServe's configuration into the server's options. A flag that the user gave beats the file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import is_true, whole_property
from envelopes._server.run.options import Options
from envelopes._tensors.errors import quote

_ADDRESS = re.compile(r"(https?)://([^:/]+)(?::([0-9]{1,5}))?", re.IGNORECASE)
# The port without the key, and with an address that names none: over http, and over https.
_PORTS = {"inference": (8080, 80, 443), "management": (8081, 8081, 8444), "metrics": (8082, 8082, 8445)}
_GRPC_PORT = 7070
LACKS = (
    "Unlike TorchServe, this server keeps no snapshots, downloads no archives, and has no /workflows, no "
    "/api-description and none of TorchServe's own gRPC services."
)


class Address(NamedTuple):
    host: str
    port: int
    uses_tls: bool


class DropIn(NamedTuple):
    """What the file says beyond the server's ordinary options."""

    metrics: Address | None
    grpc_host: str
    inference_uses_tls: bool
    management_uses_tls: bool
    is_plain: bool  # no envelope is named
    may_change_models: bool


def find_config_file(options: Options) -> Path | None:
    """The first of TorchServe's three places."""
    variable = os.environ.get("TS_CONFIG_FILE")
    if variable and options.ts_config and Path(variable).resolve() != options.ts_config.resolve():
        raise LaunchError("TS_CONFIG_FILE and --ts-config name different files; leave one out")
    usual = Path("config.properties")
    return Path(variable) if variable else options.ts_config or (usual if usual.is_file() else None)


def read_drop_in(options: Options, own: Mapping[str, str]) -> tuple[Options, DropIn]:
    inference, management, metrics = (_address(own, role) for role in _PORTS)
    has_metrics = is_true(own, "enable_metrics_api", True)
    grpc_port = whole_property(own, "grpc_inference_port")
    if grpc_port is not None and grpc_port > 65535:
        raise LaunchError(f"grpc_inference_port must be a port, not {grpc_port}")
    from_file: dict[str, Any] = {
        "host": inference.host,
        "http_port": inference.port,
        "grpc_port": _GRPC_PORT if grpc_port is None else grpc_port,
        "management_host": management.host,
        "management_port": management.port,
        "cors_origins": tuple(own.get("cors_allowed_origin", "").lower().removesuffix("/").split()),
        "model_store": options.model_store or _store(own),
    }
    has_tls_flags = bool(options.tls_cert or options.tls_key)
    if has_tls_flags or options.tls_client_ca:  # these flags are for every port
        inference, management, metrics = (one._replace(uses_tls=True) for one in (inference, management, metrics))
    if not has_tls_flags:
        wants_tls = inference.uses_tls or management.uses_tls or (has_metrics and metrics.uses_tls)
        from_file |= _certificate(own, wants_tls or is_true(own, "enable_grpc_ssl"))
        if is_true(own, "enable_grpc_ssl") and not inference.uses_tls:
            raise LaunchError("enable_grpc_ssl needs an https inference_address, since gRPC and HTTP share their TLS")
    options = options._replace(**{name: value for name, value in from_file.items() if name not in options.given})
    if options.http_port and options.http_port == options.management_port:
        raise LaunchError("inference and management need a port each; change management_address")
    if not is_true(own, "disable_token_authorization") and not (options.api_key_file and options.management_key_file):
        written = own.get("disable_token_authorization")
        since = "" if written is None else f", since disable_token_authorization is {quote(written)}"
        raise LaunchError(
            f"TorchServe would ask for tokens here{since}; give --api-key-file and --management-key-file, "
            "or set disable_token_authorization=true"
        )
    return options, DropIn(
        metrics if has_metrics else None,
        "" if "host" in options.given else own.get("grpc_inference_address") or "127.0.0.1",
        inference.uses_tls,
        management.uses_tls,
        not own.get("service_envelope"),
        is_true(own, "enable_model_api"),
    )


def _address(own: Mapping[str, str], role: str) -> Address:
    key, (usual, over_http, over_https) = f"{role}_address", _PORTS[role]
    match = _ADDRESS.fullmatch(own.get(key, f"http://127.0.0.1:{usual}"))
    if match is None or int(match[3] or 0) > 65535:
        raise LaunchError(f"{key} must be an address such as http://127.0.0.1:{usual}, not {quote(own[key])}")
    uses_tls = match[1].lower() == "https"
    return Address(match[2], int(match[3] or (over_https if uses_tls else over_http)), uses_tls)


def _store(own: Mapping[str, str]) -> Path:
    if not own.get("model_store"):
        raise LaunchError("--drop-in needs a store; set model_store in TorchServe's configuration, or --model-store")
    if not os.path.isdir(own["model_store"]):
        raise LaunchError(f"model_store {quote(own['model_store'])} is not a folder, as seen from {os.getcwd()}")
    return Path(own["model_store"])


def _certificate(own: Mapping[str, str], is_wanted: bool) -> dict[str, Path]:
    if own.get("keystore"):
        raise LaunchError(
            f"cannot read the keystore {quote(own['keystore'])}; write it as PEM (openssl pkcs12 -in KEYSTORE -nodes "
            "-out server.pem), and give that as --tls-cert and --tls-key"
        )
    if not is_wanted:
        return {}
    if not (own.get("certificate_file") and own.get("private_key_file")):
        raise LaunchError("TLS needs certificate_file and private_key_file, or --tls-cert and --tls-key")
    return {"tls_cert": Path(own["certificate_file"]), "tls_key": Path(own["private_key_file"])}
