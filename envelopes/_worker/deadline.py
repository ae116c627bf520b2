"""Keeps the calls of one batch within TorchServe's `responseTimeout`.

TorchServe allows that time for a whole batch, since it expects one call. We make more, for requests that cannot share
one and after a shared one fails. Were they to overrun, TorchServe would kill the worker and fail every request, the
finished ones too. So a further call starts only if one somewhat slower than the slowest so far would still fit.
"""

from __future__ import annotations

import time

from envelopes._tensors.errors import EnvelopeError

_SLOWDOWN = 1.25
_USABLE_SHARE = 0.95  # TorchServe's clock starts before ours, and stops after it


class OutOfTime(EnvelopeError):
    status = 503

    def __init__(self) -> None:
        super().__init__("the batch that this request was in ran out of time (responseTimeout); send it again")


class Deadline:
    __slots__ = ("_call_started", "_seconds", "_slowest", "_started")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds * _USABLE_SHARE
        self._started = time.monotonic()
        self._call_started: float | None = None
        self._slowest = 0.0

    def begin_call(self) -> None:
        """Raises `OutOfTime`, though never for the first call. A call's time includes writing its replies."""
        now = time.monotonic()
        if self._call_started is not None:
            self._slowest = max(self._slowest, now - self._call_started)
            if now + _SLOWDOWN * self._slowest > self._started + self._seconds:
                raise OutOfTime
        self._call_started = now

    def restart(self) -> None:
        """TorchServe waits anew after each chunk of a stream."""
        now = time.monotonic()
        self._slowest = max(self._slowest, now - (self._call_started or now))
        self._started = self._call_started = now
