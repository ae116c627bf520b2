"""Which files of a folder are archives."""

from __future__ import annotations

import os
from pathlib import Path

from envelopes._archive.reading import MANIFEST

_SUFFIXES = (".mar", ".tar.gz", ".war")
_KSERVE_STORE = "model-store"
_KSERVE_CONFIG = "config/config.properties"


def archives_in(store: Path) -> list[Path]:
    """The packed and unpacked archives of a model store, and its workflows."""
    return sorted(path for path in store.iterdir() if not path.name.startswith(".") and is_archive(path))


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) or os.path.isfile(path / MANIFEST)


def kserve_layout(folder: Path) -> tuple[Path, Path | None]:
    """The store and TorchServe's configuration, if `folder` or its parent is laid out for KServe's runtime."""
    is_kserve_root = (folder / _KSERVE_STORE).is_dir() and not any(folder.glob("*.mar"))
    store = folder / _KSERVE_STORE if is_kserve_root else folder
    config = store.parent / _KSERVE_CONFIG
    return store, config if store.name == _KSERVE_STORE and config.is_file() else None
