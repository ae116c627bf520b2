"""Puts an archive's files in a folder, and none outside it."""

from __future__ import annotations

import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from envelopes._archive.reading import DAMAGE, is_tarred
from envelopes._tensors.errors import ConfigError, quote


def unpack(path: Path, folder: Path, copies_folder: bool = False) -> Path:
    """The model's folder: `folder`, or `path` itself if that is unpacked already, as under TorchServe."""
    if path.is_dir() and not copies_folder:
        return path.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
            for inner, _, _ in os.walk(folder):  # a read-only copy could not be removed
                os.chmod(inner, 0o700)
        elif is_tarred(path):
            _unpack_tar(path, folder)
        else:
            with zipfile.ZipFile(path) as zipped:
                _check_names(path, zipped.namelist())
                zipped.extractall(folder)
    except DAMAGE as error:
        raise ConfigError(f"cannot unpack {path}: {error}") from None
    return folder


def check_entries(path: Path) -> None:
    """Raises `ConfigError` for an archive that `unpack` would refuse for the names of its entries."""
    if path.is_dir():
        return
    try:
        if is_tarred(path):
            with tarfile.open(path) as tar:
                _checked_members(path, tar)
        else:
            with zipfile.ZipFile(path) as zipped:
                _check_names(path, zipped.namelist())
    except DAMAGE as error:
        raise ConfigError(f"cannot unpack {path}: {error}") from None


def _unpack_tar(path: Path, folder: Path) -> None:
    with tarfile.open(path) as tar:
        for member in _checked_members(path, tar):
            target = folder.joinpath(*PurePosixPath(member.name.partition("/")[2]).parts)
            if member.isdir():
                target.mkdir(parents=True, exist_ok=True)
            elif source := tar.extractfile(member):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)


def _checked_members(path: Path, tar: tarfile.TarFile) -> list[tarfile.TarInfo]:
    members = tar.getmembers()
    _check_names(path, (name for member in members for name in (member.name, member.name.partition("/")[2])))
    for member in members:
        if not (member.isfile() or member.isdir()):
            raise ConfigError(f"{path} is refused: its entry {quote(member.name)} is a link or a device, not a file")
    return members


def _check_names(path: Path, names: Iterable[str]) -> None:
    for name in names:
        entry = PurePosixPath(name.replace("\\", "/"))
        if entry.is_absolute() or ".." in entry.parts:
            raise ConfigError(f"{path} is refused: its entry {quote(name)} climbs out of its folder")
