"""Notices when a few small files change, as keys and certificates do while the server runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from envelopes._engine.errors import LaunchError

POLL_SECONDS = 0.5


def read_named(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise LaunchError(f"{flag} {str(path)!r} cannot be read ({str(error.strerror).lower()})") from None


def follow(paths: Sequence[Path], contents: Sequence[bytes], changed: Callable[[list[bytes]], None]) -> None:
    """Calls `changed`, from a thread, each time that the files come to hold something else than `contents`.

    Contents are compared rather than times, since Kubernetes swaps a link and `cp -p` keeps the time. A change counts
    once two looks agree on it, so a file that is half written, or gone for a moment, has no effect. One that stays
    gone counts as empty. A pipe, as in `<(command)`, can be read only once, and is not followed.
    """

    def poll() -> None:
        in_use = seen = list(contents)
        while True:
            time.sleep(POLL_SECONDS)
            try:
                before, seen = seen, [_read_or_empty(path) for path in paths]
            except OSError:  # such as too many open files, which says nothing about these
                continue
            if seen == before != in_use:
                in_use = seen
                changed(seen)

    if all(path.is_file() for path in paths):
        threading.Thread(target=poll, daemon=True).start()


def _read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return b""
