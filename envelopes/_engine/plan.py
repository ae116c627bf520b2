"""What to serve and how: an archive, and its settings by TorchServe's order of precedence."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._tensors.errors import quote

# The names that model-config.yaml, the `models` property and a snapshot give to the settings.
SETTING_KEYS = {
    "minWorkers": "min_workers",
    "maxWorkers": "max_workers",
    "batchSize": "batch_size",
    "maxBatchDelay": "max_batch_delay",
    "responseTimeout": "response_timeout",
    "startupTimeout": "startup_timeout",
}
_ARCHIVE_KEYS = {**SETTING_KEYS, "jobQueueSize": "queue_size", "clientTimeoutInMills": "client_timeout"}
_TIMEOUT_OF_A_CONFIG_FILE = 120
_SERVER_KEYS = {
    "default_workers_per_model": ("min_workers", "max_workers"),
    "default_response_timeout": ("response_timeout",),
    "default_startup_timeout": ("startup_timeout",),
    "job_queue_size": ("queue_size",),
}
_ONE_FOR_EACH_DEVICE = -1  # as a number of workers; one where there is no GPU


class ModelSettings(NamedTuple):
    min_workers: int = _ONE_FOR_EACH_DEVICE
    max_workers: int = _ONE_FOR_EACH_DEVICE
    batch_size: int = 1
    max_batch_delay: int = 100  # milliseconds
    response_timeout: int = 120  # seconds
    startup_timeout: int = 120  # seconds
    queue_size: int = 1000
    client_timeout: int = 0  # milliseconds; 0 is none

    def with_workers(self, least: int, most: int, gpu_count: int) -> ModelSettings:
        least = (gpu_count or 1) if least == _ONE_FOR_EACH_DEVICE else least
        return self._replace(min_workers=least, max_workers=max(least, most))


class Scaling(NamedTuple):
    autoscale: bool = False
    on_demand: bool = False
    idle_seconds: float = 300


class ModelPlan(NamedTuple):
    """`name` is the archive's own, unless a snapshot or a management call gives another."""

    archive: Archive
    name: str
    settings: ModelSettings
    copies_folder: bool = False  # an unpacked archive that is watched may change while its workers still need it

    @property
    def version(self) -> str:
        return self.archive.version


def plan_for(archive: Archive, properties: Mapping[str, str], name: str = "", **overrides: int) -> ModelPlan:
    """From weakest to strongest: the server's defaults, its `models` property, the archive, and `overrides`."""
    name = name or archive.name
    values = {
        field: count
        for key, fields in _SERVER_KEYS.items()
        if (count := whole_property(properties, key))
        for field in fields
    }
    packed = archive.manifest.get("envelopes") or {}
    if packed.get("batch_size"):  # `pack`'s own choice, which is the weakest
        values.update(batch_size=packed["batch_size"], max_batch_delay=0)
    config = {key: value for key, value in archive.config.items() if key not in packed.get("for_torchserve", ())}
    values.update(_listed_settings(properties, name, archive.version))
    if archive.manifest.get("model", {}).get("configFile") and (config or not archive.config):
        for key in sorted({"responseTimeout", "startupTimeout"} - archive.config.keys()):
            if values.pop(SETTING_KEYS[key], _TIMEOUT_OF_A_CONFIG_FILE) != _TIMEOUT_OF_A_CONFIG_FILE:
                say(f"{archive.path}: as on TorchServe, any model-config.yaml resets {key} to 120; set it there.")
    values.update(_archive_settings(archive._replace(config=config)))
    return ModelPlan(archive, name, ModelSettings(**{**values, **overrides}))


def why_java_is_needed(archive: Archive) -> str:
    """Words that follow the archive's name; none if it runs natively."""
    if str(archive.manifest.get("runtime", "")).upper() == "LSP":
        return "uses the C++ runtime"
    if archive.config.get("torchrun") or str(archive.config.get("parallelType") or "none").lower() != "none":
        return "runs on several processes (torchrun, parallelType)"
    return ""


def whole_property(properties: Mapping[str, str], key: str) -> int | None:
    text = properties.get(key)
    if text and not (text.isascii() and text.isdigit()):
        raise LaunchError(f"{key} in TorchServe's configuration must be a whole number, not {quote(text)}")
    return int(text) if text else None


def is_true(properties: Mapping[str, str], key: str, default: bool = False) -> bool:
    return properties[key].lower() == "true" if key in properties else default


def checked_settings(given: Mapping[str, Any], source: str) -> dict[str, int]:
    """The settings in one model's entry of the `models` property, or of a snapshot."""
    values = {}
    for key in SETTING_KEYS.keys() & given.keys():
        text = str(given[key])
        least = 0 if key in ("minWorkers", "maxWorkers", "maxBatchDelay") else 1
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise LaunchError(f"{key} in {source} must be a whole number from {least}, not {quote(given[key])}")
        values[SETTING_KEYS[key]] = int(text)
    return values


def _listed_settings(properties: Mapping[str, str], name: str, version: str) -> dict[str, int]:
    try:
        listed = dict(json.loads(properties.get("models") or "{}").get(name, {}).get(version, {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise LaunchError(f"models in TorchServe's configuration is damaged ({error!r}); mend it") from None
    return checked_settings(listed, f"the models setting for {quote(name)}")


def _archive_settings(archive: Archive) -> dict[str, int]:
    """TorchServe passes over a value that it cannot use, and so do we; but we say so."""
    values = {}
    for key in _ARCHIVE_KEYS.keys() & archive.config.keys():
        value = archive.config[key]
        if type(value) is not int or value < 0:
            say(f"{archive.path}: {key} has no effect, since {quote(value)} is not a whole number.")
        elif value or key == "maxBatchDelay":
            values[_ARCHIVE_KEYS[key]] = value
    least, most = values.pop("min_workers", 0), values.pop("max_workers", 0)
    if 0 < least <= most:
        values.update(min_workers=least, max_workers=most)
    elif least or most:
        say(f"{archive.path}: its number of workers has no effect; give minWorkers, and a maxWorkers no lower.")
    return values
