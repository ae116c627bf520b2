"""What a model store holds, and so what the server is expected to serve."""

from __future__ import annotations

import json
import os
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from envelopes._archive.reading import MANIFEST, read_archive
from envelopes._archive.versions import version_order
from envelopes._core.errors import ConfigError, quote
from envelopes._gateway.catalogue import WORKFLOW_VERSION
from envelopes._launcher.errors import LaunchError
from envelopes._schema.schema import Schema

_SUFFIXES = (".mar", ".tar.gz")
_KSERVE_STORE = "model-store"
_KSERVE_CONFIG = "config/config.properties"
_SNAPSHOT_KEYS = ("defaultVersion", "marName", "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")


class Entry(NamedTuple):
    path: Path
    name: str
    version: str
    is_workflow: bool = False
    fixed_schema: Schema | None = None
    is_named_default: bool = False  # by a snapshot


def kserve_layout(folder: Path) -> tuple[Path, Path | None]:
    """The store and TorchServe's configuration, if `folder` or its parent is laid out for KServe's runtime."""
    is_kserve_root = (folder / _KSERVE_STORE).is_dir() and not any(folder.glob("*.mar"))
    store = folder / _KSERVE_STORE if is_kserve_root else folder
    config = store.parent / _KSERVE_CONFIG
    return store, config if store.name == _KSERVE_STORE and config.is_file() else None


def read_store(store: Path, properties: Mapping[str, str]) -> list[Entry]:
    """The first entry of each name is its default."""
    try:
        files = sorted(path for path in store.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise LaunchError(f"cannot read the model store {store}: {error.strerror}") from None
    if properties.get("model_snapshot"):
        models = _snapshot_entries(store, properties["model_snapshot"])
    else:
        models = [_model(path) for path in files if path.name.endswith(_SUFFIXES) or os.path.isfile(path / MANIFEST)]
    models.sort(key=lambda entry: (entry.is_named_default, version_order(entry.version)), reverse=True)
    entries = [*models, *(_workflow(path) for path in files if path.suffix == ".war")]
    for position, entry in enumerate(entries):
        for earlier in entries[:position]:
            if earlier.name == entry.name and (earlier.version == entry.version or entry.is_workflow):
                raise LaunchError(
                    f"{earlier.path} and {entry.path} are both {quote(entry.name)} version {quote(entry.version)}; "
                    "remove one, or pack it under another name or version"
                )
    return entries


def _model(path: Path) -> Entry:
    if path.name.endswith(".tar.gz"):
        return _tarred_model(path)
    try:
        archive = read_archive(path)
    except ConfigError as error:
        raise LaunchError(f"{error}; pack it again, or take it out of the store") from None
    # A sequence's worker takes no describe call, and a handler with no envelope would only fail on it.
    is_bare = str((archive.config.get("envelope") or {}).get("enabled")).lower() == "false"
    cannot_be_asked = is_bare or archive.config.get("sequenceBatching")
    return Entry(path, archive.name, archive.version, fixed_schema=archive.schema if cannot_be_asked else None)


def _tarred_model(path: Path) -> Entry:
    """The archiver's `tgz` format."""
    try:
        with tarfile.open(path) as file:
            (manifest,) = [file.extractfile(one) for one in file if one.name.partition("/")[2] == MANIFEST]
            model = json.loads(manifest.read() if manifest else "")["model"]
            return Entry(path, model["modelName"], str(model.get("modelVersion", "1.0")))
    except (OSError, EOFError, ValueError, LookupError, TypeError, tarfile.TarError):
        raise LaunchError(f"{path} is not a model archive; pack it again, or take it out of the store") from None


def _workflow(path: Path) -> Entry:
    try:
        with zipfile.ZipFile(path) as file:
            name = json.loads(file.read("WAR-INF/MANIFEST.json"))["workflow"]["workflowName"]
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile):
        raise LaunchError(f"{path} is not a workflow archive; pack it again, or take it out of the store") from None
    return Entry(path, name, WORKFLOW_VERSION, is_workflow=True)


def _snapshot_entries(store: Path, snapshot: str) -> list[Entry]:
    """A snapshot names the models and the defaults. The version that TorchServe serves is the archive's own."""
    try:
        models = json.loads(snapshot)["models"]
        listed = [(name, dict(settings)) for name, versions in models.items() for settings in versions.values()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(f"model_snapshot in TorchServe's configuration is damaged ({error!r}); mend it") from None
    return [_snapshot_entry(store, name, settings) for name, settings in listed]


def _snapshot_entry(store: Path, name: str, settings: Mapping[str, object]) -> Entry:
    if lacking := [key for key in _SNAPSHOT_KEYS if settings.get(key) is None]:
        raise LaunchError(f"model_snapshot lacks {', '.join(lacking)} for {quote(name)}; TorchServe needs each")
    path = store / str(settings["marName"])
    if not path.exists():
        raise LaunchError(f"model_snapshot loads {quote(name)} from {path}, which is missing; add it to the store")
    return _model(path)._replace(name=name, is_named_default=str(settings["defaultVersion"]).lower() == "true")
