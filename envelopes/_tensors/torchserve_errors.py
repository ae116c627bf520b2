"""Errors in the form that TorchServe's frontend gives them, byte for byte."""

from __future__ import annotations

import json
from typing import Any

from envelopes._tensors.messages import JSON_HEADERS, Reply

_GSON_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "\u2028\u2029"}


def torchserve_json(document: Any) -> bytes:
    """As Gson, the frontend's JSON library, prints it."""
    return json.dumps(document, indent=2, ensure_ascii=False).translate(_GSON_ESCAPES).encode(errors="replace") + b"\n"


def torchserve_error(status: int, message: str, kind: str = "InternalServerException") -> Reply:
    return Reply(torchserve_json({"code": status, "type": kind, "message": message}), JSON_HEADERS, status)
