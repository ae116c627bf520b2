"""Gives an archive its place in a model store."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import uuid
from pathlib import Path

from envelopes._archive.reading import read_archive
from envelopes._archive.store import archives_in
from envelopes._core.errors import ConfigError
from envelopes._packing.errors import PackError


def place_for(store: Path, name: str, version: str, replace: bool) -> Path:
    """NAME.mar, or NAME-VERSION.mar if that is taken. TorchServe refuses a second archive of one name and version."""
    nearest = next(folder for folder in (store, *store.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise PackError(f"--model-store must be a folder, and {nearest} is a file")
    for path in archives_in(store) if store.exists() else ():
        with contextlib.suppress(ConfigError):
            archive = read_archive(path)
            if (archive.name, archive.version) == (name, version):
                if path.is_dir():
                    raise PackError(f"the folder {path} holds {name} {version}; remove it, or give another --version")
                if not replace:
                    raise PackError(f"{path} holds {name} {version}; give another --version, or --force to replace it")
                return path
    stems = itertools.chain([name, f"{name}-{version}"], (f"{name}-{version}-{n}" for n in itertools.count(2)))
    return next(path for stem in stems if not (path := store / f"{stem}.mar").exists())


def publish(archive: Path, store: Path, name: str, version: str, replace: bool) -> Path:
    """The archive appears whole or not at all. It is named after the slow copy, as another pack may end meanwhile."""
    store.mkdir(parents=True, exist_ok=True)
    partial = store / f".{uuid.uuid4().hex}.partial"
    try:
        shutil.move(archive, partial)
        return partial.replace(place_for(store, name, version, replace))
    finally:
        partial.unlink(missing_ok=True)
