"""The first part of a JSON document, made a document of its own."""

from __future__ import annotations

import numpy as np

from envelopes._tensors.messages import Body

_CLOSERS = bytes.maketrans(b"[{", b"]}")


def closed_prefix(body: Body, length: int) -> bytes:
    """`body` up to its last comma within `length` bytes, with the arrays and objects that are open there closed."""
    head = bytes(body[:length])
    characters = np.frombuffer(head.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    in_string = np.logical_xor.accumulate(characters == ord('"'))
    structure = np.where(in_string, np.uint8(0), characters).tobytes().rpartition(b",")[0]
    brackets = np.frombuffer(structure.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    opens = np.isin(brackets, list(b"[{"))
    depth = np.cumsum(np.where(opens, 1, -1))
    # A bracket is still open if the depth never falls below its own again.
    unclosed = brackets[opens & (np.minimum.accumulate(depth[::-1])[::-1] == depth)]
    return head[: len(structure)] + bytes(unclosed[::-1]).translate(_CLOSERS)
