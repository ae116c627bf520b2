"""The models that a server starts with: those of its store, of a snapshot, or of `load_models`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envelopes._archive import Archive, archives_in, version_order
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import ModelPlan, checked_settings, plan_for
from envelopes._server.management.inventory import checked_archive
from envelopes._tensors.errors import ConfigError, quote

_SNAPSHOT_KEYS = ("defaultVersion", "marName", "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")


def first_models(store: Path, properties: Mapping[str, str], skips_broken: bool = False) -> list[ModelPlan]:
    """The first of each name is its default: the one that a snapshot names, else the highest."""
    files = _files_in(store)
    workflows = [path for path in files if path.suffix.lower() == ".war"]
    if properties.get("model_snapshot"):
        models = _snapshot_models(store, properties)
    else:
        models = _highest_first(_plans([path for path in files if path not in workflows], properties, skips_broken))
    return _without_twins([*models, *_plans(workflows, properties, skips_broken)])


def listed_models(store: Path, properties: Mapping[str, str]) -> list[ModelPlan]:
    """Those that `torchserve --start` loads: a snapshot's, else those of `load_models`, in its order."""
    if properties.get("model_snapshot"):
        return _without_twins(_snapshot_models(store, properties))
    listed = properties.get("load_models", "")
    if listed.lower() == "all":
        files = [path for path in _files_in(store) if path.suffix.lower() != ".war"]
        return _without_twins(_highest_first(_plans(files, properties, skips_broken=True)))
    plans = []
    for entry in filter(None, map(str.strip, listed.split(","))) if listed != "standalone" else ():
        if "://" in entry:
            raise LaunchError(f"load_models has a URL; download it into {store}, and give its file's name")
        name, _, url = entry.rpartition("=")
        # TorchServe looks for a file in the store, whatever folder is written before it.
        paths = [path for path in (store / Path(url).name, Path(url), store / url) if url and path.exists()]
        if not paths:
            raise LaunchError(f"load_models names {quote(url)}, which is not in {store}; add it, or take it out")
        plans.append(plan_for(_archive(paths[0]), properties, name))
    return _without_twins(plans)


def _files_in(store: Path) -> list[Path]:
    try:
        return archives_in(store)
    except OSError as error:
        raise LaunchError(f"cannot read the model store {store}: {error.strerror}") from None


def _plans(paths: list[Path], properties: Mapping[str, str], skips_broken: bool) -> list[ModelPlan]:
    archives = []
    for path in paths:
        try:
            archives.append(_archive(path))
        except LaunchError as error:
            if not skips_broken:
                raise
            say(f"Not loaded: {error}")
    return [plan_for(archive, properties) for archive in archives]


def _highest_first(plans: list[ModelPlan]) -> list[ModelPlan]:
    return sorted(plans, key=lambda plan: version_order(plan.version), reverse=True)


def _without_twins(plans: list[ModelPlan]) -> list[ModelPlan]:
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
        return checked_archive(path)
    except ConfigError as error:
        raise LaunchError(f"{error}; pack it again, or take it out of the store") from None


def _snapshot_models(store: Path, properties: Mapping[str, str]) -> list[ModelPlan]:
    """A snapshot names the models and the defaults. The version that is served is the archive's own."""
    try:
        models = json.loads(properties["model_snapshot"])["models"]
        listed = [(name, dict(settings)) for name, versions in models.items() for settings in versions.values()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(f"model_snapshot in TorchServe's configuration is damaged ({error!r}); mend it") from None
    ranked = [
        (str(given.get("defaultVersion")).lower() == "true", _snapshot_model(store, properties, name, given))
        for name, given in listed
    ]
    ranked.sort(key=lambda entry: (entry[0], version_order(entry[1].version)), reverse=True)
    return [plan for _, plan in ranked]


def _snapshot_model(store: Path, properties: Mapping[str, str], name: str, given: Mapping[str, Any]) -> ModelPlan:
    if lacking := [key for key in _SNAPSHOT_KEYS if given.get(key) is None]:
        raise LaunchError(f"model_snapshot lacks {', '.join(lacking)} for {quote(name)}; TorchServe needs each")
    path = store / str(given["marName"])
    if not path.exists():
        raise LaunchError(f"model_snapshot loads {quote(name)} from {path}, which is missing; add it to the store")
    return plan_for(_archive(path), properties, name, **checked_settings(given, f"model_snapshot for {quote(name)}"))
