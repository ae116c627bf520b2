"""What to tell a caller who sent text in place of a picture or a recording."""

from __future__ import annotations

import re

_NAME_OR_ADDRESS = re.compile(rb"https?://.*|.{1,4096}\.\w{2,4}")  # base64 has no dots


def advice_for(element: bytes) -> str:
    """The end of a sentence, or nothing."""
    if _NAME_OR_ADDRESS.fullmatch(element):
        return "; send the file's bytes, not its name or address"
    return '; mark base64 with the parameter content_type: "base64"' if element and element.isascii() else ""
