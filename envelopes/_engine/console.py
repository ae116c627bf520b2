"""What `envelopes serve` prints. A log that nobody reads never stops the server."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import select
import threading
from functools import cache
from typing import Callable

# Workers print their callers' text, which must not steer a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_BYTES_HELD = 8 << 20
_LAST_LINES_SECONDS = 1


class LineWriter:
    """Writes lines from a thread of its own. While the reader lags too far, new lines are dropped and counted."""

    def __init__(self, descriptor: int, loss_notice: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._loss_notice = loss_notice
        self._lines: list[bytes] = []
        self._held = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()
        atexit.register(self.flush)

    def write(self, line: bytes) -> None:
        with self._changed:
            if self._held > _MOST_BYTES_HELD:
                self._dropped += 1
            else:
                self._add(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held, _LAST_LINES_SECONDS)

    def _add(self, line: bytes) -> None:
        self._lines.append(line)
        self._held += len(line)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                block, self._lines = b"".join(self._lines), []
            with contextlib.suppress(OSError):  # a closed terminal or a full disk is no reason to stop serving
                self._write_whole(memoryview(block))
            with self._changed:
                self._held -= len(block)
                if self._dropped:
                    self._add(self._loss_notice(self._dropped))
                    self._dropped = 0
                self._changed.notify_all()

    def _write_whole(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def say(text: str) -> None:
    printable = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    _standard_error().write(printable.encode(errors="backslashreplace") + b"\n")


def flush() -> None:
    _standard_error().flush()


@cache
def _standard_error() -> LineWriter:
    return LineWriter(2, lambda count: b"%d lines were dropped here, since the log was not being read.\n" % count)
