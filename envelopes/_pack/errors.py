"""What stops a model from being packed."""

from __future__ import annotations


class PackError(ValueError):
    """Its text is one line that says what to do."""


class MissingModule(PackError):
    """The model imports something that is not installed."""
