"""What is noted about each request, whichever protocol brought it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from random import getrandbits

from envelopes._engines.engine import Inference
from envelopes._engines.servable import Servable

CALLER_LEFT = 499  # nginx's code for it


class RequestRecord:
    method = ""  # its label in the metrics; empty for probes and the like, which are not counted
    servable: Servable | None = None
    inference: Inference | None = None
    status = CALLER_LEFT

    def __init__(self, headers: Mapping[str, str]) -> None:
        self.headers = headers  # with names in lower case
        self.id = _new_id()
        self.started = time.monotonic()

    @property
    def request_id(self) -> str:
        """The caller's own, else the one that the handler saw."""
        return self.headers.get("x-request-id") or (self.inference or self).id


def _new_id() -> str:
    """In the form of TorchServe's UUIDs, at a fifth of the cost of `uuid4`."""
    digits = "%032x" % getrandbits(128)  # noqa: UP031
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
