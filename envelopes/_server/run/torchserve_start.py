"""`--drop-in`: takes the configuration and flags as `torchserve --start` would. A flag beats the file."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import is_true, whole_property
from envelopes._server.run.options import Options
from envelopes._tensors.errors import quote
from envelopes._worker.cores import usable_cores

_ADDRESS = re.compile(r"(https?)://([^:/]+)(?::([0-9]{1,5}))?", re.IGNORECASE)
# The port without the key, and with an address that names none: over http, and over https.
_PORTS = {"inference": (8080, 80, 443), "management": (8081, 8081, 8444), "metrics": (8082, 8082, 8445)}
_GRPC_PORT = 7070
LACKS = (
    "Unlike TorchServe, this server downloads no archives, and has no /api-description and none of its gRPC services."
)
_DEFAULTS = {
    "decode_input_request": "true",
    "job_queue_size": "100",
    "max_request_size": "6553500",
    "max_response_size": "6553500",
}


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
    workflow_store: Path | None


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
        "model_store": options.model_store or _folder(own, "model_store"),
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
            "or --disable-token-auth"
        )
    return options, DropIn(
        metrics if has_metrics else None,
        "" if "host" in options.given else own.get("grpc_inference_address") or "127.0.0.1",
        inference.uses_tls,
        management.uses_tls,
        not own.get("service_envelope"),
        is_true(own, "enable_model_api"),
        _folder(own, "workflow_store") if own.get("workflow_store") else None,
    )


def _address(own: Mapping[str, str], role: str) -> Address:
    key, (usual, over_http, over_https) = f"{role}_address", _PORTS[role]
    match = _ADDRESS.fullmatch(own.get(key, f"http://127.0.0.1:{usual}"))
    if match is None or int(match[3] or 0) > 65535:
        raise LaunchError(f"{key} must be an address such as http://127.0.0.1:{usual}, not {quote(own[key])}")
    uses_tls = match[1].lower() == "https"
    return Address(match[2], int(match[3] or (over_https if uses_tls else over_http)), uses_tls)


def _folder(own: Mapping[str, str], key: str) -> Path:
    if not own.get(key):
        raise LaunchError("--drop-in needs a store; set model_store in TorchServe's configuration, or --model-store")
    if not os.path.isdir(own[key]):
        raise LaunchError(f"{key} {quote(own[key])} is not a folder, as seen from {os.getcwd()}")
    return Path(own[key])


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


def with_torchserves_defaults(own: Mapping[str, str]) -> dict[str, str]:
    """An envelope that is named stays, TorchServe's own too, since ours answer otherwise in places."""
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    properties = {**_DEFAULTS, **own, "service_envelope": own.get("service_envelope") or "auto"}
    if not whole_property(own, "default_workers_per_model") and (not has_gpu or own.get("number_of_gpu") == "0"):
        properties["default_workers_per_model"] = str(usable_cores())
    return properties
