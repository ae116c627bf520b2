"""`wrap`, by which one row handler takes a dialect without a server-wide setting."""

from __future__ import annotations

from typing import Any

from envelopes._tensors.errors import ConfigError, quote
from envelopes._worker.envelope import DIALECTS, Envelope, Wrapper, brings_envelope, load
from envelopes._worker.handler_calls import HandleFunction


def wrap(handler: Any, dialect: str | type[Envelope] = "auto") -> HandleFunction:
    """A `handle` function for a handler's module: `handle = envelopes.wrap(MyHandler)`.

    `handler` is a handler class, an instance or a function. `dialect` is a built-in one's name, or a subclass of
    `Envelope`. It takes the place of the server's `service_envelope` for this model.
    """
    return _Wrapped(handler, envelope_class(dialect))


def envelope_class(dialect: str | type[Envelope]) -> type[Envelope]:
    if isinstance(dialect, str) and dialect not in DIALECTS:
        raise ConfigError(f"the dialect {quote(dialect)} is not one of {', '.join(DIALECTS)}")
    return DIALECTS[dialect] if isinstance(dialect, str) else dialect


class _Wrapped(Wrapper):
    def __init__(self, handler: Any, dialect: type[Envelope]) -> None:
        self._handler = handler
        self._dialect = dialect
        self._envelope: Envelope | None = None

    def __call__(self, data: Any, context: Any) -> Any:
        if self._envelope is None:
            self._envelope = self._load(context)
        return None if data is None else self._envelope.handle(data, context)

    def envelope(self) -> Envelope | None:
        return self._envelope

    def _load(self, context: Any) -> Envelope:
        handler = self._handler() if isinstance(self._handler, type) else self._handler
        envelope = self._dialect(getattr(handler, "handle", handler))
        if hasattr(handler, "handle"):
            handler.initialize(context)
        else:
            handler(None, context)
        if not brings_envelope(handler):
            load(envelope, context)
        return envelope
