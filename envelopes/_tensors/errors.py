"""Errors, sorted by whose fault they are. Each carries the status that its caller gets."""

from __future__ import annotations

import reprlib

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 80
_abridger.maxlevel = 2
_abridger.maxlist = _abridger.maxtuple = 12


def quote(value: object) -> str:
    """A caller's value as it may appear in a message: short, and with control characters escaped."""
    return _abridger.repr(value)


class EnvelopeError(Exception):
    """A failure whose text is safe to show to the caller."""

    status = 500


class RequestError(EnvelopeError, ValueError):
    """The request is at fault. Raise it in a handler to answer 400 with this message."""

    status = 400


class PartRefusal(RequestError):
    """A model that a pipeline called has refused. It has that model's status, whoever is at fault."""


class NotAcceptable(RequestError):
    status = 406


class LimitError(RequestError):
    status = 413

    def __init__(self, what: str, setting: str | None, limit: int) -> None:
        super().__init__(
            f"{what} is past the limit of {limit:,}" + (f" (setting envelope.{setting})" if setting else "")
        )
        self.setting = setting


class UnsupportedMedia(RequestError):
    status = 415


class ResultError(EnvelopeError):
    """The handler returned something that cannot be sent."""


class ConfigError(ValueError):
    """A setting or schema is wrong, so the model must not load."""
