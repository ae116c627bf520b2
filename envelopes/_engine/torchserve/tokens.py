"""The tokens in a TorchServe's key_file.json."""

from __future__ import annotations

import json
from pathlib import Path

from envelopes._engine.torchserve.connections import Headers

INFERENCE, MANAGEMENT, RENEWAL = "inference", "management", "API"


class Tokens:
    """Empty while there is no file, which is how a TorchServe without token authorisation looks."""

    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        self._keys: dict[str, str] = {}
        self.reload()

    def reload(self) -> None:
        try:
            self._keys = {kind: str(entry["key"]) for kind, entry in json.loads(self._key_file.read_bytes()).items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass  # absent or half written: the next refusal reads it again

    def headers(self, kind: str) -> Headers:
        return [("Authorization", f"Bearer {self._keys[kind]}")] if kind in self._keys else []


def with_token(token: Headers, headers: Headers) -> Headers:
    """TorchServe checks the first Authorization header, and shows a handler the last of each spelling.

    So the token goes first, and is hidden by the caller's own header, or else by an empty one.
    """
    if not token:
        return headers
    own = next((value for name, value in headers if name.lower() == "authorization"), "")
    return [*token, *headers, ("Authorization", own)]


def looks_like_token_refusal(status: int, body: bytes) -> bool:
    """A handler can answer in just these bytes, so this is no proof."""
    return status == 400 and b'"type": "InvalidKeyException"' in body
