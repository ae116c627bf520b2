"""What `envelopes serve` prints."""

from __future__ import annotations

import contextlib
import re
import sys

# Workers print their callers' text, which must not steer a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    printable = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    with contextlib.suppress(OSError):  # a closed terminal or pipe is no reason to stop serving
        print(printable, file=sys.stderr, flush=True)
