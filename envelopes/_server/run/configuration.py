"""TorchServe's settings, from the user's files and variables. Each is honoured, or named as having no effect."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import javaproperties

from envelopes._engine.environment import envelope_settings
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import SETTING_KEYS, ModelPlan, is_true
from envelopes._server.run.options import Options
from envelopes._tensors.errors import quote

MOST_BYTES = 2**31 - 1  # TorchServe and gRPC both count in 32 bits

_STOCK_ENVELOPES = {"kserve": "tfserving", "json": "tfserving", "kservev2": "oip"}
# TorchServe takes "true " and an empty variable for false. For these keys, to be kinder would be to be more open.
_READ_EXACTLY = ("disable_token_authorization", "enable_model_api")
_PATH_KEYS = ("metrics_config", "plugins_path")
_SIZE_KEYS = ("max_request_size", "max_response_size")
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")
_VARIABLE_PREFIX = "TS_"
_BY_BOTH_ENGINES = """
    blacklist_env_vars decode_input_request default_response_timeout default_service_handler default_startup_timeout
    default_workers_per_model enable_envvars_config install_py_dep_per_model ipex_enable ipex_gpu_enable job_queue_size
    limit_max_image_pixels metrics_config model_snapshot models number_of_gpu service_envelope
    ts_header_key_sequence_end ts_header_key_sequence_id ts_header_key_sequence_start
"""
_BY_JAVA = """
    cpp_log_config cpu_launcher_args cpu_launcher_enable disable_system_metrics initial_distribution_port io_ratio
    netty_client_threads number_of_netty_threads prefer_direct_buffer unregister_model_timeout use_native_io vmargs
"""
_SWITCHES = """
    cpu_launcher_enable decode_input_request disable_system_metrics disable_token_authorization enable_envvars_config
    enable_grpc_ssl enable_metrics_api enable_model_api install_py_dep_per_model ipex_enable ipex_gpu_enable
    limit_max_image_pixels model_metrics_auto_detect prefer_direct_buffer use_native_io
"""
# Each with the options that take its place, if the user gives them all.
_BY_DROP_IN = {
    "inference_address": {"host", "http_port"},
    "management_address": {"management_host", "management_port"},
    "grpc_inference_address": {"host"},
    "grpc_inference_port": {"grpc_port"},
    "cors_allowed_origin": {"cors_origins"},
    "model_store": {"model_store"},
}
_ADDRESS_KEYS = ("inference_address", "management_address", "metrics_address")
_CERTIFICATE_KEYS = ("certificate_file", "private_key_file")


def read_properties(*files: Path | None) -> dict[str, str]:
    """The user's settings, a later file's over an earlier's, with the `TS_*` variables that TorchServe lays on top."""
    properties = {key: value for file in files if file for key, value in _read_file(file).items()}
    if is_true(properties, "enable_envvars_config"):
        for variable, value in os.environ.items():
            key = variable.removeprefix(_VARIABLE_PREFIX).lower()
            if variable.startswith(_VARIABLE_PREFIX) and (value or key in _READ_EXACTLY):
                properties[key] = value
    return {**properties, **{key: os.path.abspath(properties[key]) for key in _PATH_KEYS if properties.get(key)}}


def with_defaults(own: Mapping[str, str]) -> dict[str, str]:
    """KServe sets the envelope's variable, whatever the file says."""
    envelope = os.environ.get("TS_SERVICE_ENVELOPE") or own.get("service_envelope") or "auto"
    return {"decode_input_request": "false", **own, "service_envelope": _STOCK_ENVELOPES.get(envelope, envelope)}


def size_limit(flag: int | None, properties: Mapping[str, str]) -> int:
    """The flag, else the envelope's variables, else TorchServe's own settings, else the envelope's default."""
    settings = envelope_settings()
    sizes = [properties[key] for key in _SIZE_KEYS if key in properties]
    if flag or os.environ.get("ENVELOPES_MAX_REQUEST_BYTES") or not sizes:
        return min(flag or settings.max_request_bytes, MOST_BYTES)
    if not all(size.isascii() and size.isdigit() and int(size) for size in sizes):
        raise LaunchError(f"max_request_size and max_response_size must be counts of bytes, not {quote(sizes)}")
    return min(max(map(int, sizes)), MOST_BYTES)


def _read_file(file: Path) -> dict[str, str]:
    """As in TorchServe, `$$NAME$$` stands for that variable. Unlike there, Notepad's byte order mark does no harm."""
    try:
        content = file.read_bytes()
        is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_utf_16 else "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "latin-1"
        properties: dict[str, str] = javaproperties.loads(content.decode(encoding))
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot read {file} as TorchServe's configuration: {error}") from None
    for key, value in properties.items():
        try:
            value = _VARIABLE.sub(lambda match: os.environ[match[1]], value)
        except KeyError as error:
            raise LaunchError(f"{key} in {file} needs the environment variable {error}; set it") from None
        properties[key] = value if key in _READ_EXACTLY else value.strip()
    return properties


def warnings_about(
    own: Mapping[str, str], options: Options, is_native: bool, plans: Sequence[ModelPlan] = ()
) -> list[str]:
    """`own` are the user's settings, without our defaults. `plans` are the first models."""
    honoured = _honoured(own, options, is_native)
    unused = [key for key in own if key not in honoured]
    warnings = [
        f"{key} is {quote(own[key])}, which counts as false, as under TorchServe; write true or false."
        for key in _SWITCHES.split()
        if key in honoured and own.get(key, "true").lower() not in ("true", "false")
    ]
    if options.tls_cert is None and (keys := [key for key in unused if _asks_for_tls(own, key)]):
        warnings.append(
            f"WARNING: TorchServe's configuration asks for TLS ({', '.join(keys)}), but this server speaks plain "
            "HTTP. Give --tls-cert and --tls-key."
        )
        unused = [key for key in unused if key not in keys]
    if options.api_key_file is None and (keys := [key for key in unused if _asks_for_tokens(own, key)]):
        warnings.append(
            f"WARNING: TorchServe's configuration asks for tokens ({', '.join(keys)}), but callers of this server "
            "need none. Give --api-key-file."
        )
        unused = [key for key in unused if key not in keys]
    if unused := sorted([*unused, *_unused_in_entries(own, is_native)]):
        warnings.append(f"These keys of TorchServe's configuration have no effect here: {', '.join(unused)}.")
    if not _is_size_overruled(options) and len({own.get(key) for key in _SIZE_KEYS}) > 1:
        warnings.append(f"One limit holds for requests and replies: the larger of {' and '.join(_SIZE_KEYS)}.")
    served = {(plan.name, plan.version) for plan in plans}
    if absent := [" ".join(model) for model in _entries(own.get("models")) if model not in served]:
        warnings.append(f"The key models has settings for {', '.join(absent)}, but no such version is being loaded.")
    return warnings


def _honoured(own: Mapping[str, str], options: Options, is_native: bool) -> set[str]:
    keys = {*_BY_BOTH_ENGINES.split(), *(() if is_native else _BY_JAVA.split())}
    if own.get("metrics_mode", "").lower() == "prometheus":  # the other mode writes to TorchServe's log files
        keys |= {"metrics_mode", "model_metrics_auto_detect"}
        if not is_native and not is_true(own, "disable_system_metrics", True):
            keys |= {"metric_time_interval", "system_metrics_cmd"}
    if not _is_size_overruled(options):
        keys.update(_SIZE_KEYS)
    if options.drop_in:
        keys |= {key for key, names in _BY_DROP_IN.items() if not names <= options.given}
        keys |= {
            "enable_model_api",
            "enable_metrics_api",
            "disable_token_authorization",
            "disable_system_metrics",
            "workflow_store",
        }
        if not own.get("model_snapshot"):
            keys.add("load_models")
        if is_true(own, "enable_metrics_api", True):
            keys.add("metrics_address")
        if options.tls_cert and "tls_cert" not in options.given:
            keys.update(_CERTIFICATE_KEYS)
        if is_true(own, "enable_grpc_ssl"):
            keys.add("enable_grpc_ssl")
    return keys


def _is_size_overruled(options: Options) -> bool:
    return bool(options.max_bytes or os.environ.get("ENVELOPES_MAX_REQUEST_BYTES"))


def _asks_for_tls(own: Mapping[str, str], key: str) -> bool:
    if key in _ADDRESS_KEYS:
        return own[key].lower().startswith("https:")
    return is_true(own, key) if key == "enable_grpc_ssl" else key.startswith("keystore") or key in _CERTIFICATE_KEYS


def _asks_for_tokens(own: Mapping[str, str], key: str) -> bool:
    is_disabled = is_true(own, "disable_token_authorization")
    return not is_disabled and key in ("disable_token_authorization", "token_expiration_min")


def _unused_in_entries(own: Mapping[str, str], is_native: bool) -> set[str]:
    """Examples of `models` carry a snapshot's `marName` and `defaultVersion`, which TorchServe does not read there."""
    sources = {
        "models": (_entries(own.get("models")), [] if is_native else ["runtimeType"]),
        "model_snapshot": (_entries(own.get("model_snapshot"), "models"), ["marName", "defaultVersion"]),
    }
    return {
        f"{key} (in {source})"
        for source, (entries, also_read) in sources.items()
        for entry in entries.values()
        for key in entry.keys() - {*SETTING_KEYS, *also_read}
    }


def _entries(text: str | None, under: str = "") -> dict[tuple[str, str], dict[str, Any]]:
    """The settings in a key's JSON, by each model's name and version."""
    try:
        document = json.loads(text or "{}")
        models = document.get(under, {}) if under else document
        return {(name, version): {**entry} for name, one in models.items() for version, entry in one.items()}
    except (ValueError, TypeError, AttributeError):
        return {}  # which is reported as a model is planned
