"""Tells the log of parameters that no model reads. Clients and proxies add their own, so they cannot be refused."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import islice

from envelopes._tensors.errors import quote

logger = logging.getLogger("envelopes")

# Callers choose the names, and must not be able to fill the log or the memory with them.
_MOST_NAMES, _LONGEST_NAME = 32, 100


class UnreadParameters:
    """Logs each name once, so that a proxy's `priority` on every request does not hide a caller's mistake."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, names: Iterable[str], reason: str) -> None:
        unlogged = (name for name in names if name[:_LONGEST_NAME] not in self._logged)
        for name in islice(unlogged, _MOST_NAMES - len(self._logged)):
            self._logged.add(name[:_LONGEST_NAME])
            logger.warning("A request's parameter %s has no effect, because %s", quote(name), reason)
