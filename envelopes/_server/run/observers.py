"""Opens the access log and tracing, where they are asked for."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING, Callable

from envelopes._engine.console import say
from envelopes._server.observe.access_log import AccessLog
from envelopes._server.observe.record import RequestRecord
from envelopes._server.run.options import Options

if TYPE_CHECKING:
    from envelopes._server.observe.tracing import Tracing

_DESTINATIONS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def open_observers(stack: contextlib.AsyncExitStack, options: Options) -> list[Callable[[RequestRecord], None]]:
    """Called before the gateway is opened, so that they close after it, and hear of its last requests."""
    access_log = None if options.access_log is None else AccessLog(options.access_log)
    # In this order, so that a line can name its trace.
    observers: list[Tracing | AccessLog] = [one for one in (_tracing(), access_log) if one]
    for observer in observers:
        stack.callback(observer.close)
    if observers:
        stack.push_async_callback(asyncio.sleep, 0.02)  # for requests that are cut off as the gateway closes
    return [observer.observe for observer in observers]


def _tracing() -> Tracing | None:
    """A fault here does not stop the server, since a cluster may give these variables to every pod."""
    settings = {name: text.strip().lower() for name, text in os.environ.items() if name.startswith("OTEL_") and text}
    if not settings or settings.get("OTEL_SDK_DISABLED") == "true" or settings.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from envelopes._server.observe.tracing import Tracing

        if settings.keys().isdisjoint(_DESTINATIONS):
            raise ValueError(f"{_DESTINATIONS[0]} does not say where to")
        return Tracing()
    except ImportError as error:
        cause = f"{error.name} is missing; install torchserve-envelopes with its [otel] extra"
    except Exception as error:  # the SDK raises several kinds for a bad value
        cause = str(error)
    say(f"{min(settings)} is set, but no spans will be sent: {cause}")
    return None
