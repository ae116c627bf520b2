"""Reads what an archive says about itself, without running any of its code."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from envelopes._core.errors import ConfigError
from envelopes._schema.schema import ARCHIVE_FILE, Schema, overlaid

MANIFEST = "MAR-INF/MANIFEST.json"


class Archive(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: Mapping[str, Any]  # model-config.yaml
    schema: Schema  # without one that only the handler's code declares


def read_archive(path: Path) -> Archive:
    """`path` is a .mar file, or the folder that the archiver writes in its `no-archive` format."""
    try:
        if path.is_dir():
            return _read(path, path)
        with zipfile.ZipFile(path) as file:
            return _read(path, zipfile.Path(file))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not a model archive: {' '.join(str(error).split())}") from None


def _read(path: Path, root: Path | zipfile.Path) -> Archive:
    if not (root / MANIFEST).exists():
        raise LookupError(f"it has no {MANIFEST}; write an archive with envelopes pack")
    model = json.loads((root / MANIFEST).read_bytes())["model"]
    config = (yaml.safe_load((root / model["configFile"]).read_bytes()) if model.get("configFile") else None) or {}
    stored = Schema.from_json((root / ARCHIVE_FILE).read_bytes()) if (root / ARCHIVE_FILE).exists() else Schema()
    section = config.get("envelope") or {}
    schema = overlaid(stored, Schema(section.get("inputs"), section.get("outputs")))
    return Archive(path, model["modelName"], str(model.get("modelVersion", "1.0")), model["handler"], config, schema)


def archives_in(store: Path) -> list[Path]:
    """The .mar files and unpacked archives of a model store."""
    return sorted(
        path
        for path in store.iterdir()
        if not path.name.startswith(".") and (path.suffix.lower() == ".mar" or (path / MANIFEST).is_file())
    )
