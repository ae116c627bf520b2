"""What a model store holds now. These calls read files, so a running server makes them in a thread."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from envelopes._archive import Archive, archives_in, read_archive
from envelopes._archive import fingerprint_of as fingerprint_of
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


checked_archive = read_archive
