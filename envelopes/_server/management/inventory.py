"""What a model store holds now. These calls read files, so a running server makes them in a thread."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from envelopes._archive.reading import Archive, read_archive
from envelopes._archive.store import archives_in
from envelopes._archive.unpacking import check_entries
from envelopes._tensors.errors import ConfigError

Fingerprint = int  # changes when an archive does


class Entry(NamedTuple):
    """There is either an `archive`, or the `error` that says why not."""

    fingerprint: Fingerprint
    archive: Archive | None
    error: str = ""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder  # not resolved, since it may be a link that is swapped
        self._entries: dict[Path, Entry] = {}

    def fingerprints(self) -> dict[Path, Fingerprint]:
        """Raises OSError if the folder cannot be listed."""
        found = {path: fingerprint_of(path) for path in archives_in(self.folder)}
        self._entries = {path: entry for path, entry in self._entries.copy().items() if path in found}
        return {path: fingerprint for path, fingerprint in found.items() if fingerprint is not None}

    def entries(self) -> dict[Path, Entry]:
        return {path: self.entry(path, fingerprint) for path, fingerprint in self.fingerprints().items()}

    def entry(self, path: Path, fingerprint: Fingerprint) -> Entry:
        """An archive is read again only when it has changed."""
        entry = self._entries.get(path)
        if entry is None or entry.fingerprint != fingerprint:
            try:
                entry = Entry(fingerprint, checked_archive(path))
            except ConfigError as error:
                entry = Entry(fingerprint, None, str(error))
            self._entries[path] = entry
        return entry


def checked_archive(path: Path) -> Archive:
    archive = read_archive(path)
    check_entries(path)
    return archive


def fingerprint_of(path: Path) -> Fingerprint | None:
    """Links are followed. None if there is nothing there."""
    if not os.path.isdir(path):
        return _of_file(path)
    files, visited = [], set()
    for folder, folders, names in os.walk(path, followlinks=True):
        is_a_circle = os.path.realpath(folder) in visited
        visited.add(os.path.realpath(folder))
        folders[:] = [] if is_a_circle else sorted(set(folders) - {"__pycache__"})
        files += [(folder, name, _of_file(Path(folder, name))) for name in names]
    return hash(frozenset(files))


def _of_file(path: Path) -> Fingerprint | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
