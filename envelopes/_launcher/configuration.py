"""TorchServe's configuration: our defaults, under the user's file, under what the gateway must decide itself."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

import javaproperties

from envelopes._core.errors import ConfigError, quote
from envelopes._core.settings import Settings
from envelopes._launcher.errors import LaunchError

MOST_BYTES = 2**31 - 1  # TorchServe and gRPC both count in 32 bits

_STOCK_ENVELOPES = {"kserve": "tfserving", "json": "tfserving", "kservev2": "oip"}
_PATH_KEYS = ("metrics_config", "plugins_path")
_SIZE_KEYS = ("max_request_size", "max_response_size")
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")
# A schema or an error must pass however small the limit is, since TorchServe kills a worker whose reply is too large.
_LEAST_FRONTEND_REPLY_BYTES = 1 << 20
_DEFAULTS = {
    "service_envelope": "auto",
    "decode_input_request": "false",
    "disable_system_metrics": "true",
    "job_queue_size": "1000",
    "prefer_direct_buffer": "true",
}


def read_properties(*files: Path | None) -> dict[str, str]:
    """The user's settings, a later file's over an earlier's, with the `TS_*` variables that TorchServe lays on top."""
    properties = {key: value for file in files if file for key, value in _read_file(file).items()}
    takes_variables = properties.get("enable_envvars_config", "").lower() == "true"
    for key in ("service_envelope", "metrics_mode", *_SIZE_KEYS):
        # KServe sets the first of these whatever the file says.
        if (takes_variables or key == "service_envelope") and os.environ.get(f"TS_{key.upper()}"):
            properties[key] = os.environ[f"TS_{key.upper()}"]
    return {**properties, **{key: os.path.abspath(properties[key]) for key in _PATH_KEYS if properties.get(key)}}


def size_limit(flag: int | None, properties: Mapping[str, str]) -> int:
    """The flag, else the envelope's variables, else TorchServe's own settings, else the envelope's default."""
    settings = _envelope_settings()
    sizes = [properties[key] for key in _SIZE_KEYS if key in properties]
    if flag or os.environ.get("ENVELOPES_MAX_REQUEST_BYTES") or not sizes:
        return min(flag or settings.max_request_bytes, MOST_BYTES)
    if not all(size.isascii() and size.isdigit() and int(size) for size in sizes):
        raise LaunchError(f"max_request_size and max_response_size must be counts of bytes, not {quote(sizes)}")
    return min(max(map(int, sizes)), MOST_BYTES)


def private_properties(store: Path, max_bytes: int, own: Mapping[str, str]) -> dict[str, str]:
    """What no file or variable may change."""
    inference, management, metrics, first_worker = _free_ports(4)
    envelope = own.get("service_envelope") or _DEFAULTS["service_envelope"]
    return {
        "inference_address": f"http://127.0.0.1:{inference}",
        "management_address": f"http://127.0.0.1:{management}",
        "metrics_address": f"http://127.0.0.1:{metrics}",
        "grpc_inference_address": "127.0.0.1",
        "grpc_management_address": "127.0.0.1",
        "grpc_inference_port": "0",
        "grpc_management_port": "0",
        "initial_worker_port": str(first_worker),  # a port only where TorchServe lacks Unix sockets
        # Loopback is open to every user of the machine; the key file is not.
        "disable_token_authorization": "false",
        "token_expiration_min": "5000000",
        "model_store": str(store),
        "workflow_store": str(store),
        "load_models": "all",
        "max_request_size": str(max_bytes),
        "max_response_size": str(max(max_bytes, _LEAST_FRONTEND_REPLY_BYTES)),
        "service_envelope": _STOCK_ENVELOPES.get(envelope, envelope),
    }


def default_properties() -> dict[str, str]:
    # TorchServe starts a worker for each GPU, or else for each core; but one worker's torch already uses every core.
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return dict(_DEFAULTS) if has_gpu else {**_DEFAULTS, "default_workers_per_model": "1"}


def environment(private: Mapping[str, str], max_bytes: int) -> dict[str, str]:
    overruled = {"TS_CONFIG_FILE", *(f"TS_{key.upper()}" for key in private)}
    return {
        # The most that glibc would choose itself. Below them, it maps and clears fresh pages for every large body.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
        **{name: value for name, value in os.environ.items() if name not in overruled},
        "ENVELOPES_MAX_REQUEST_BYTES": str(max_bytes),
        "ENVELOPES_MAX_RESPONSE_BYTES": str(min(_envelope_settings().max_response_bytes or max_bytes, max_bytes)),
        "PYTHONUNBUFFERED": "1",
    }


def _read_file(file: Path) -> dict[str, str]:
    """As in TorchServe, `$$NAME$$` stands for that variable."""
    try:
        properties: dict[str, str] = javaproperties.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot read {file} as TorchServe's configuration: {error}") from None
    for key, value in properties.items():
        try:
            properties[key] = _VARIABLE.sub(lambda match: os.environ[match[1]], value).strip()
        except KeyError as error:
            raise LaunchError(f"{key} in {file} needs the environment variable {error}; set it") from None
    return properties


def _envelope_settings() -> Settings:
    try:
        return Settings.read(None, os.environ)
    except ConfigError as error:  # it would otherwise fail each model in turn
        raise LaunchError(str(error)) from None


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
