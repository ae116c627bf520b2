"""The models that a server starts with: those of its store, or of a snapshot."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envelopes._archive.reading import Archive, read_archive
from envelopes._archive.store import archives_in
from envelopes._archive.unpacking import check_entries
from envelopes._archive.versions import version_order
from envelopes._core.errors import ConfigError, quote
from envelopes._engines.errors import LaunchError
from envelopes._engines.plan import ModelPlan, checked_settings, plan_for

_SNAPSHOT_KEYS = ("defaultVersion", "marName", "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")


def first_models(store: Path, properties: Mapping[str, str]) -> list[ModelPlan]:
    """The first of each name is its default: the one that a snapshot names, else the highest."""
    try:
        files = archives_in(store)
    except OSError as error:
        raise LaunchError(f"cannot read the model store {store}: {error.strerror}") from None
    workflows = [path for path in files if path.suffix.lower() == ".war"]
    if properties.get("model_snapshot"):
        ranked = _snapshot_models(store, properties)
    else:
        ranked = [(False, plan_for(_archive(path), properties)) for path in files if path not in workflows]
    ranked.sort(key=lambda entry: (entry[0], version_order(entry[1].version)), reverse=True)
    plans = [*(plan for _, plan in ranked), *(plan_for(_archive(path), properties) for path in workflows)]
    for position, plan in enumerate(plans):
        for earlier in plans[:position]:
            if earlier.name == plan.name and (earlier.version == plan.version or plan.archive.is_workflow):
                raise LaunchError(
                    f"{earlier.archive.path} and {plan.archive.path} are both {quote(plan.name)} version "
                    f"{quote(plan.version)}; remove one, or pack it under another name or version"
                )
    return plans


def _archive(path: Path) -> Archive:
    try:
        archive = read_archive(path)
        check_entries(path)
    except ConfigError as error:
        raise LaunchError(f"{error}; pack it again, or take it out of the store") from None
    return archive


def _snapshot_models(store: Path, properties: Mapping[str, str]) -> list[tuple[bool, ModelPlan]]:
    """A snapshot names the models and the defaults. The version that is served is the archive's own."""
    try:
        models = json.loads(properties["model_snapshot"])["models"]
        listed = [(name, dict(settings)) for name, versions in models.items() for settings in versions.values()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(f"model_snapshot in TorchServe's configuration is damaged ({error!r}); mend it") from None
    return [
        (str(given.get("defaultVersion")).lower() == "true", _snapshot_model(store, properties, name, given))
        for name, given in listed
    ]


def _snapshot_model(store: Path, properties: Mapping[str, str], name: str, given: Mapping[str, Any]) -> ModelPlan:
    if lacking := [key for key in _SNAPSHOT_KEYS if given.get(key) is None]:
        raise LaunchError(f"model_snapshot lacks {', '.join(lacking)} for {quote(name)}; TorchServe needs each")
    path = store / str(given["marName"])
    if not path.exists():
        raise LaunchError(f"model_snapshot loads {quote(name)} from {path}, which is missing; add it to the store")
    return plan_for(_archive(path), properties, name, **checked_settings(given, f"model_snapshot for {quote(name)}"))
