"""Reads the elements of a BYTES input as text."""

from __future__ import annotations

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError


def decoded(name: str, elements: Array) -> list[str]:
    texts = []
    for index, element in enumerate(elements.flat):
        try:
            texts.append(element.decode())
        except UnicodeDecodeError:
            raise RequestError(f"input {name!r}: element {index} is not UTF-8 text") from None
    return texts
