"""A file of keys, one a line. No message here quotes a key, or anything that a caller sent as one."""

from __future__ import annotations

import codecs
import re
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._server.access.changing_files import follow, read_named

KEY_HEADER = "authorization"

_KEY = re.compile(rb"[!-~]+")  # what both an HTTP header and gRPC's metadata can carry as one word
_INDEX_BYTES = 16


class KeyFile:
    """Raises `LaunchError` unless the file is sound. From then on, it follows the file's changes."""

    def __init__(self, path: Path, flag: str) -> None:
        self._title = f"{flag} {str(path)!r}"
        content = read_named(path, flag)
        keys, fault = _parse(content)
        if fault:
            raise LaunchError(f"{self._title} {fault}")
        self._digests = _indexed(keys)
        follow([path], [content], self._replace)

    def admits(self, authorization: str) -> bool:
        """Only digests are looked up and compared, so the time taken does not show how much of a key was right."""
        scheme, _, key = authorization.partition(" ")
        return self._has(key.strip().encode(errors="replace")) and scheme.lower() == "bearer"

    def _has(self, key: bytes) -> bool:
        digest = sha256(key).digest()
        return compare_digest(digest, self._digests.get(digest[:_INDEX_BYTES], b""))

    def _replace(self, contents: list[bytes]) -> None:
        """A faulty file adds no key, but still takes away those that it lacks."""
        keys, fault = _parse(contents[0])
        self._digests = _indexed([key for key in keys if not fault or self._has(key)])
        outcome = f"Keys that work now: {len(self._digests)}."
        if contents[0]:
            say(f"{self._title} {fault or 'has changed'}. {outcome}")
        else:
            say(f"{self._title} is empty, gone or unreadable, so every key is refused until it is back.")


def unauthorized(authorization: str) -> Refusal:
    if authorization[:7].lower() == "bearer ":
        message, challenge = "the key is not one that this port takes", 'Bearer error="invalid_token"'
    else:
        message, challenge = "a key is needed; send it in the header Authorization: Bearer KEY", "Bearer"
    return Refusal(401, message, "InvalidKeyException", headers={"www-authenticate": challenge})


def _parse(content: bytes) -> tuple[list[bytes], str]:
    """The keys, and what is wrong with the file, if anything."""
    keys, fault = [], ""
    for number, line in enumerate(map(bytes.strip, content.removeprefix(codecs.BOM_UTF8).splitlines()), 1):
        if not line or line.startswith(b"#"):
            continue
        if _KEY.fullmatch(line):
            keys.append(line)
        elif b"\0" in line:
            fault = fault or "is not plain text, and may be UTF-16; save it as UTF-8"
        else:
            fault = fault or f"has a space or a character outside ASCII in line {number}; write one key alone on a line"
    return keys, fault or ("" if keys else "holds no key; write one a line, such as from openssl rand -hex 32")


def _indexed(keys: list[bytes]) -> dict[bytes, bytes]:
    digests = (sha256(key).digest() for key in keys)
    return {digest[:_INDEX_BYTES]: digest for digest in digests}
