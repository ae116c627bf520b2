"""A wire format of the user's own."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from typing import Any


class Translator(ABC):
    """Converts between a body and a sample-like value: an array, a dict of arrays, a DataFrame, text or JSON.

    To be kept in an archive, a subclass must be importable and take no arguments.
    """

    content_type: str = "application/octet-stream"

    @abstractmethod
    def encode(self, value: Any) -> bytes: ...

    @abstractmethod
    def decode(self, body: bytes) -> Any: ...


def import_path(translator: Translator) -> str:
    return f"{type(translator).__module__}:{type(translator).__qualname__}"


def import_translator(path: str) -> Translator:
    module, _, name = path.partition(":")
    translator: Translator = getattr(importlib.import_module(module), name)()
    return translator
