"""Notices when any file that went into an archive changes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

_Stamp = tuple[int, int, int]


class Snapshot:
    """`sources` are files, and folders whose content was packed. It polls, which works on every kind of mount.

    A Python file beside one of them counts too, since a failed import may be mended by writing it.
    """

    def __init__(self, sources: Iterable[Path]) -> None:
        self._sources = set(sources)
        self._stamps = self._current()

    def extend(self, sources: Iterable[Path]) -> None:
        """What was known keeps its old stamp, so that an edit during packing is not missed."""
        known = self._watched()
        self._sources.update(sources)
        self._stamps |= {path: stamp for path, stamp in self._current().items() if path not in known}

    def has_changed(self) -> bool:
        return self._current() != self._stamps

    def _watched(self) -> set[Path]:
        folders = {path for path in self._sources if path.is_dir()}
        homes = {path.parent for path in self._sources if path.suffix == ".py"}
        found = [
            *(one for folder in folders for one in folder.glob("*")),
            *(one for home in homes for one in home.glob("*.py")),
        ]
        # Editors keep their locks and backups beside a file.
        return self._sources | {path for path in found if not path.name.startswith(".") and not path.name.endswith("~")}

    def _current(self) -> dict[Path, _Stamp]:
        stamps = {}
        for path in self._watched():
            try:
                if path.is_file():
                    status = path.stat()
                    stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
            except OSError:  # removed just now
                continue
        return stamps
