"""Says when to start a dead model's workers afresh.

TorchServe tries a worker again for `maxRetryTimeoutInSec`, and then never. A description does not tell a worker that
it has given up from one that is loading, and a slow load must not be cut short. So the time runs from the first sign of
a failure: a worker that was ready and is not, or one with a new process. With no such sign, the worker first gets
its `startupTimeout`.
"""

from __future__ import annotations

import math
import time

from envelopes._engine.servable import Servable, WorkerState

RETRY_SECONDS = 300  # TorchServe's default


class Revival:
    def __init__(self) -> None:
        self._last_seen: dict[str, WorkerState] = {}
        self._failed_by = math.inf

    def note_failure(self) -> None:
        self._failed_by = min(self._failed_by, time.monotonic())

    def is_due(self, servable: Servable, retry_seconds: float) -> bool:
        """To be asked each time that the model has been described."""
        now, last_seen = time.monotonic(), self._last_seen
        self._last_seen = {worker.id: worker for worker in servable.workers}
        if servable.is_ready or not servable.workers or (last_seen and last_seen.keys().isdisjoint(self._last_seen)):
            self._failed_by = math.inf
            return False
        self._failed_by = min(self._failed_by, now + servable.settings.startup_timeout)
        for worker in servable.workers:
            before = last_seen.get(worker.id)
            if before and (before.is_ready or before.pid not in (None, worker.pid)):
                self.note_failure()
        return now > self._failed_by + retry_seconds
