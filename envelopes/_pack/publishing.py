"""Gives an archive its place in a model store."""

from __future__ import annotations

import itertools
import shutil
import uuid
from pathlib import Path

from envelopes._archive import archives_in, read_archive
from envelopes._pack.errors import PackError
from envelopes._pack.order import Order
from envelopes._tensors.errors import ConfigError


def replaced_by(order: Order) -> list[Path]:
    """The store's archives of this name and version, in any format. No server takes a store that holds two."""
    store, name, version = order.store, order.name, order.version
    nearest = next(folder for folder in (store, *store.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise PackError(f"--model-store must be a folder, and {nearest} is a file")
    found = []
    for path in archives_in(store) if store.exists() else ():
        try:
            archive = read_archive(path)
        except ConfigError as error:
            if path.name.removesuffix(".mar").removesuffix(".tar.gz") in (name, f"{name}-{version}"):
                raise PackError(f"{error}; it may hold {name} {version}, so take it out of the store") from None
            continue
        if archive.name == name and archive.is_workflow:
            raise PackError(f"{path} holds a workflow named {name}; give another --name")
        if (archive.name, archive.version) == (name, version):
            if path.is_dir():
                raise PackError(f"the folder {path} holds {name} {version}; remove it, or give another --version")
            if not order.force:
                raise PackError(f"{path} holds {name} {version}; give another --version, or --force to replace it")
            found.append(path)
    return found


def publish(archive: Path, order: Order) -> Path:
    """The archive appears whole or not at all. It is named after the slow copy, as another pack may end meanwhile."""
    order.store.mkdir(parents=True, exist_ok=True)
    partial = order.store / f".{uuid.uuid4().hex}.partial"
    try:
        shutil.move(archive, partial)
        replaced = replaced_by(order)
        target = next((path for path in replaced if path.suffix == ".mar"), None) or _free_place(order)
        for path in {*replaced} - {target}:
            path.unlink()
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _free_place(order: Order) -> Path:
    versioned = f"{order.name}-{order.version}"
    stems = itertools.chain([order.name, versioned], (f"{versioned}-{n}" for n in itertools.count(2)))
    return next(path for stem in stems if not (path := order.store / f"{stem}.mar").exists())
