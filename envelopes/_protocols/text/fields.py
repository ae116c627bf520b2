"""Reads the fields of a request, so that each one is checked, and none is passed over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envelopes._protocols.json_bodies import json_message, lazy_document
from envelopes._protocols.model import Model
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Message


class Fields:
    """Each method takes one field out. A field that is `null` is absent, and gives None."""

    def __init__(self, document: Any, prefix: str = "") -> None:
        if type(document) is not dict:
            raise RequestError(f"{prefix.rstrip('.') or 'the body'} must be a JSON object, not {quote(document)}")
        self._left = {name: value for name, value in document.items() if value is not None}
        self._prefix = prefix

    @classmethod
    def of(cls, message: Message, model: Model) -> Fields:
        return cls(lazy_document(json_message(message, model)))

    def take(self, name: str) -> Any:
        return self._left.pop(name, None)

    def take_all(self) -> dict[str, Any]:
        return {name: detached(self.take(name)) for name in list(self._left)}

    def required(self, name: str) -> Any:
        if name not in self._left:
            raise RequestError(f"{self._prefix}{name} is missing")
        return self.take(name)

    def string(self, name: str, required: bool = False) -> Any:
        value = self.required(name) if required else self.take(name)
        return self._checked(name, value, type(value) is str, "a string")

    def switch(self, name: str) -> Any:
        value = self.take(name)
        return self._checked(name, value, type(value) is bool, "true or false")

    def number(self, name: str, low: float, high: float) -> Any:
        value = self.take(name)
        fits = type(value) in (int, float) and low <= value <= high
        return self._checked(name, value, fits, f"a number from {low} to {high}")

    def whole_number(self, name: str, low: int | None = 1) -> Any:
        value = self.take(name)
        value = int(value) if type(value) is float and value.is_integer() else value
        fits = type(value) is int and (low is None or value >= low)
        return self._checked(name, value, fits, "a whole number" + ("" if low is None else f", {low} or more"))

    def choice(self, name: str, *choices: str, default: str | None = "") -> Any:
        """The first is the default, unless another is given."""
        value = self.take(name)
        self._checked(name, value, value in choices, f"{' or '.join(map(repr, choices))} here")
        return value or (choices[0] if default == "" else default)

    def strings(self, name: str, required: bool = False) -> Any:
        """A list, though one string may be sent bare."""
        value = self.required(name) if required else self.take(name)
        if value is None or type(value) is str:
            return value if value is None else [value]
        fits = type(value) is list and (bool(value) or not required) and {*map(type, value)} <= {str}
        return self._checked(name, value, fits, "a string, or a list of one or more strings")

    def refuse_the_rest(
        self, harmless: tuple[str, ...] = (), idle: Mapping[str, tuple[Any, ...]] | None = None
    ) -> None:
        """No value of a `harmless` field changes the answer. Nor do the `idle` values, which clients send by habit."""
        for name, value in self._left.items():
            allowed = (idle or {}).get(name, ())
            if name not in harmless and not any(_is_same(value, one) for one in allowed):
                raise RequestError(f"parameter {quote(self._prefix + name)} is not supported; leave it out")

    def _checked(self, name: str, value: Any, fits: bool, wanted: str) -> Any:
        if value is not None and not fits:
            raise RequestError(f"{self._prefix}{name} must be {wanted}, not {quote(value)}")
        return value


def _is_same(value: Any, other: Any) -> bool:
    return bool(value == other) and (type(value) is bool) == (type(other) is bool)
