"""The `envelope:` section of model-config.yaml, over server-wide `ENVELOPES_<SETTING>` defaults."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from envelopes._tensors.errors import ConfigError, quote

SCHEMA_KEYS = ("inputs", "outputs")
_SURELY_OURS = ("share_calls", "retry_alone", "max_call_rows", "max_request_bytes", "max_response_bytes")
_VARIABLE_PREFIX = "ENVELOPES_"
# The commands' key, and what Kubernetes sets for a service named envelopes.
_NO_SETTING = re.compile(r"^ENVELOPES_API_KEY$|_(SERVICE_HOST|PORT(_.*)?)$")
_SWITCH_WORDS = {
    "true": True,
    "1": True,
    "yes": True,
    "on": True,
    "false": False,
    "0": False,
    "no": False,
    "off": False,
}


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    stock: bool = False
    split: bool | None = None  # None: decided by the kind of handler
    share_calls: bool | None = None  # None: once the handler has earned it
    retry_alone: bool = True
    max_call_rows: int = 1024
    max_request_bytes: int = 256 << 20
    max_response_bytes: int | None = None  # None: what TorchServe's own configuration allows
    max_inputs: int = 1024
    max_rows: int = 100_000

    @classmethod
    def read(cls, section: Any, environment: Mapping[str, str]) -> Settings:
        if section is None:
            section = {}
        if not isinstance(section, Mapping):
            raise ConfigError(f"envelope: in model-config.yaml must hold settings, not {quote(section)}")
        names = [field.name for field in fields(cls)]
        values = {}
        for name in names:
            variable = _VARIABLE_PREFIX + name.upper()
            if environment.get(variable):
                values[name] = _checked(name, environment[variable], variable)
        for key, value in section.items():
            if key in names:
                values[key] = _checked(key, value, f"envelope.{key}")
            elif key not in SCHEMA_KEYS:
                raise ConfigError(f"envelope.{key} is not a setting{_suggestion(str(key), [*names, *SCHEMA_KEYS])}")
        for variable in environment:
            name = variable.removeprefix(_VARIABLE_PREFIX).lower()
            if variable.startswith(_VARIABLE_PREFIX) and name not in names and not _NO_SETTING.search(variable):
                raise ConfigError(f"{variable} is not a setting{_suggestion(name, names)}")
        return cls(**values)


def check_placement(config: Mapping[Any, Any]) -> list[str]:
    """Looks for our settings outside `envelope:` in a whole model-config.yaml, where they would have no effect.

    The file's other keys belong to TorchServe and to the handler, and a handler may well have a `split` of its own.
    So a key that is surely ours raises `ConfigError`, and one that only may be gives a warning, which is returned.
    """
    ours = {*(field.name for field in fields(Settings)), *SCHEMA_KEYS}
    is_section_empty = config.get("envelope", {}) is None
    doubts = []
    for key, value in config.items():
        is_misspelt = bool(difflib.get_close_matches(str(key).lower(), ["envelope"], cutoff=0.75))
        inner = [name for name in value if name in ours] if isinstance(value, Mapping) and key != "envelope" else []
        if found := inner if is_misspelt else [name for name in inner if name in _SURELY_OURS]:
            raise ConfigError(f"{', '.join(found)} in model-config.yaml must be under envelope:, not under {key}:")
        if key in _SURELY_OURS or (key in ours and is_section_empty):
            raise ConfigError(f"{key} in model-config.yaml must be indented under envelope:")
        if key in ours:
            doubts.append(f"{key} in model-config.yaml is left to the handler; as a setting, it goes under envelope:")
    return doubts


def _checked(name: str, value: Any, source: str) -> Any:
    text = str(value).strip().lower()
    if name.startswith("max_"):
        if not (text.isascii() and text.isdigit() and int(text) > 0):
            raise ConfigError(f"{source} must be a positive whole number, not {quote(value)}")
        return int(text)
    if text not in _SWITCH_WORDS:
        raise ConfigError(f"{source} must be true or false, not {quote(value)}")
    return _SWITCH_WORDS[text]


def _suggestion(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, known, 1)
    return f"; did you mean {close[0]}?" if close else f"; the settings are {', '.join(known)}"
