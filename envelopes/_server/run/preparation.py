"""All that the command line, the configuration, the store and the saved state decide, before anything is started."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envelopes._archive import Archive, archives_in, kserve_layout, read_archive, version_order
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import ModelPlan, checked_settings, plan_for, why_java_is_needed
from envelopes._engine.torchserve.started import TORCHSERVES_ENVELOPES
from envelopes._server.management.restart import FirstModels, restore
from envelopes._server.management.state import FILE_NAME, State
from envelopes._server.management.store import Store
from envelopes._server.run.configuration import read_properties, warnings_about, with_defaults
from envelopes._server.run.options import Options
from envelopes._server.run.torchserve_start import (
    LACKS,
    DropIn,
    find_config_file,
    read_drop_in,
    with_torchserves_defaults,
)
from envelopes._tensors.errors import ConfigError, quote

_SNAPSHOT_KEYS = ("defaultVersion", "marName", "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")


class Preparation(NamedTuple):
    """Behind `--attach` there are only the options."""

    options: Options
    store: Store | None = None
    own_properties: Mapping[str, str] = {}  # the user's
    properties: Mapping[str, str] = {}  # with the defaults
    fingerprints: Mapping[Path, int] = {}  # from before the archives were read, so that no change is missed
    first: FirstModels = FirstModels()
    state: State | None = None
    is_native: bool = False
    drop_in: DropIn | None = None


def prepare(options: Options) -> Preparation:
    if options.attach:
        return Preparation(options)
    if options.drop_in:
        own = read_properties(find_config_file(options)) | dict(options.properties)
        options, drop_in = read_drop_in(options, own)
        assert options.model_store is not None
        folder, properties = options.model_store, with_torchserves_defaults(own)
    else:
        assert options.model_store is not None
        drop_in, (folder, kserve_config) = None, kserve_layout(options.model_store)
        own = read_properties(kserve_config, options.ts_config)
        properties = {**(options.model.properties if options.model else {}), **with_defaults(own)}
    if options.management_key_file and options.management_port is None:
        raise LaunchError("--management-key-file goes with --management-port; give that too, or leave it out")
    store, fingerprints = Store(folder, drop_in.workflow_store if drop_in else None), {}
    with contextlib.suppress(OSError):  # which the next step reports
        fingerprints = store.fingerprints() if options.watch else {}
    plans = listed_models(folder, properties) if drop_in else first_models(folder, properties, options.watch)
    state = _open_state(options, folder)
    takes_highest = not properties.get("model_snapshot") and (
        not drop_in or own.get("load_models", "").lower() == "all"
    )
    first = restore(plans, store, state, properties, takes_highest)
    first = first._replace(plans=[plan._replace(copies_folder=options.watch) for plan in first.plans])
    _check_twins(first.plans)
    is_native = _runs_natively(options, first.plans)
    for warning in warnings_about(own, options, is_native, plans):
        say(warning)
    if drop_in:
        say(LACKS)
    if drop_in and drop_in.is_plain:
        say("The /v1 and /v2 routes speak their protocols here, where TorchServe would pass their bodies on unread.")
    if (envelope := properties["service_envelope"]) in TORCHSERVES_ENVELOPES:
        say(
            f"service_envelope={envelope} is TorchServe's own. It reads a row handler's requests on every route, "
            "and knows nothing of gRPC; auto, oip and tfserving do."
        )
    return Preparation(options, store, own, properties, fingerprints, first, state, is_native, drop_in)


def _open_state(options: Options, store: Path) -> State:
    state = State(None if options.no_state else options.state_file or store / FILE_NAME)
    if options.watch or options.management_port is not None or options.state_file:
        state.check_writable()
    if state.models:
        say(f"Following the choices that are saved in {state.path}; --no-state starts without them.")
    return state


def _runs_natively(options: Options, plans: Sequence[ModelPlan]) -> bool:
    reasons = [f"{plan.archive.path} {reason}" for plan in plans if (reason := why_java_is_needed(plan.archive))]
    if reasons and (options.engine == "native" or options.autoscale or options.on_demand):
        flags = "--engine" if options.engine == "native" else "--autoscale and --on-demand"
        raise LaunchError(f"the native engine cannot run this store, since {' and '.join(reasons)}; leave {flags} out")
    if reasons and options.engine == "auto":
        say(f"Using TorchServe's Java frontend, since {reasons[0]}.")
    return options.engine != "torchserve" and not reasons


def first_models(store: Path, properties: Mapping[str, str], skips_broken: bool = False) -> list[ModelPlan]:
    """The first of each name is its default: the one that a snapshot names, else the highest."""
    files = _files_in(store)
    workflows = [path for path in files if path.suffix.lower() == ".war"]
    if properties.get("model_snapshot"):
        models = _snapshot_models(store, properties)
    else:
        models = _highest_first(_plans([path for path in files if path not in workflows], properties, skips_broken))
    return [*models, *_plans(workflows, properties, skips_broken)]


def listed_models(store: Path, properties: Mapping[str, str]) -> list[ModelPlan]:
    """Those that `torchserve --start` loads: a snapshot's, else those of `load_models`, in its order."""
    if properties.get("model_snapshot"):
        return _snapshot_models(store, properties)
    listed = properties.get("load_models", "")
    if listed.lower() == "all":
        files = [path for path in _files_in(store) if path.suffix.lower() != ".war"]
        return _highest_first(_plans(files, properties, skips_broken=True))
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
    return plans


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


def _check_twins(plans: Sequence[ModelPlan]) -> None:
    by_name: dict[str, list[ModelPlan]] = {}
    for plan in plans:
        for earlier in by_name.setdefault(plan.name, []):
            if earlier.version == plan.version or plan.archive.is_workflow or earlier.archive.is_workflow:
                raise LaunchError(
                    f"{earlier.archive.path} and {plan.archive.path} are both {quote(plan.name)} version "
                    f"{quote(plan.version)}; remove one, or pack it under another name or version"
                )
        by_name[plan.name].append(plan)


def _archive(path: Path) -> Archive:
    try:
        return read_archive(path)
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
