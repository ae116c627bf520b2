"""Gives workers their GPUs as TorchServe does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from envelopes._archive import Archive
from envelopes._engine.console import say


class Gpus:
    def __init__(self, count: int) -> None:
        self.count = count
        # All models share one round, which starts at the second GPU.
        self._round = itertools.islice(itertools.cycle(range(count)), 1, None)

    def for_workers_of(self, archive: Archive) -> Iterator[int | None]:
        config = archive.config
        if not self.count or str(config.get("deviceType", "")).lower() == "cpu":
            return itertools.repeat(None)
        named = config.get("deviceIds")
        if named and isinstance(named, list) and all(type(one) is int and 0 <= one < self.count for one in named):
            return itertools.cycle(named)
        if named:
            say(f"{archive.path}: deviceIds has no effect, since the GPUs here are 0 to {self.count - 1}.")
        return self._round
