"""Finds the limits and the address of the TorchServe that started this worker, which does not pass them on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import javaproperties
import psutil

_FRONTEND_CLASS = "org.pytorch.serve.ModelServer"
_DEFAULT_REPLY_BYTES = 6_553_500
_DEFAULT_SECONDS = 120
_KEYS = ("max_response_size", "default_response_timeout", "models", "inference_address", "disable_token_authorization")


def reply_limit() -> int | None:
    """None outside TorchServe, and where its configuration cannot be told."""
    properties = _properties()
    try:
        return None if properties is None else int(properties.get("max_response_size", _DEFAULT_REPLY_BYTES))
    except ValueError:
        return None


def response_timeout(config: Mapping[str, Any], manifest: Mapping[str, Any]) -> int | None:
    """In the order of the frontend's ModelManager. One given to the management API alone cannot be seen from here."""
    model, properties = manifest.get("model") or {}, _properties()
    own = config.get("responseTimeout", _DEFAULT_SECONDS if properties is not None and "configFile" in model else 0)
    if type(own) is int and own > 0:
        return own
    if properties is None:
        return None
    try:
        entry = json.loads(properties.get("models") or "{}").get(model.get("modelName"), {})
        listed = int(entry.get(model.get("modelVersion"), {}).get("responseTimeout", 0))
    except (ValueError, AttributeError, TypeError):
        listed = 0
    default = properties.get("default_response_timeout", "").strip()
    return listed if listed > 0 else int(default) if default.isdecimal() else _DEFAULT_SECONDS


@cache
def inference_port() -> tuple[str | None, Path | None]:
    """Its address, and the file of its key if it asks for one."""
    process, properties = _frontend(), _properties()
    if process is None or properties is None:
        return None, None
    address = properties.get("inference_address", "").strip() or "http://127.0.0.1:8080"
    is_open = "--disable-token-auth" in process.cmdline() or properties.get("disable_token_authorization") == "true"
    key_file = Path(process.cwd(), "key_file.json")
    address = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    return address, None if is_open or not key_file.exists() else key_file


def _frontend() -> psutil.Process | None:
    with suppress(psutil.Error):  # torchrun may stand between
        return next((one for one in psutil.Process().parents()[:2] if _FRONTEND_CLASS in one.cmdline()), None)
    return None


@cache
def _properties() -> dict[str, str] | None:
    try:
        process = _frontend()
        return _read_properties(process.cmdline(), process.environ(), Path(process.cwd())) if process else None
    except (psutil.Error, OSError, ValueError):
        return None


def _read_properties(arguments: list[str], environment: dict[str, str], folder: Path) -> dict[str, str] | None:
    """Follows the order in which the frontend's ConfigManager looks."""
    name = environment.get("TS_CONFIG_FILE") or (arguments[arguments.index("-f") + 1] if "-f" in arguments else None)
    if name is None and "-ncs" not in arguments:
        snapshots = list((folder / environment.get("LOG_LOCATION", "logs") / "config").glob("*.cfg"))
        name = str(max(snapshots)) if snapshots else None  # their names start with the time
    file = folder / (name or "config.properties")
    if name and not file.exists():
        return None
    properties: dict[str, str] = javaproperties.loads(file.read_bytes()) if file.exists() else {}
    if properties.get("enable_envvars_config", "").lower() == "true":
        properties |= {key: environment[f"TS_{key.upper()}"] for key in _KEYS if f"TS_{key.upper()}" in environment}
    return properties
