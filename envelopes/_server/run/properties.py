"""TorchServe's settings, as the user's files and variables give them. Both engines go by them."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Mapping
from pathlib import Path

import javaproperties

from envelopes._engine.environment import envelope_settings
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import is_true
from envelopes._tensors.errors import quote

MOST_BYTES = 2**31 - 1  # TorchServe and gRPC both count in 32 bits

_STOCK_ENVELOPES = {"kserve": "tfserving", "json": "tfserving", "kservev2": "oip"}
# TorchServe takes "true " and an empty variable for false. For these keys, to be kinder would be to be more open.
_READ_EXACTLY = ("disable_token_authorization", "enable_model_api")
_PATH_KEYS = ("metrics_config", "plugins_path")
_SIZE_KEYS = ("max_request_size", "max_response_size")
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")
_VARIABLE_PREFIX = "TS_"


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
