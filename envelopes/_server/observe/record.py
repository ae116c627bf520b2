"""What is noted about each request, whichever protocol brought it."""

from __future__ import annotations

import itertools
import json
import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple, Optional, Protocol

from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._server.budget import Hold

logger = logging.getLogger("envelopes")

CALLER_LEFT = 499  # nginx's code for it

_LONGEST_LOGGED = 1000
# Ids have the form of TorchServe's UUIDs, at a tenth of the cost of `uuid4`.
_NUMBERS, _ID_END = itertools.count(uuid.uuid4().int >> 97), str(uuid.uuid4())[8:]


# The protocol, the method, HTTP's path with no query, and the address that the connection came from.
RequestLine = tuple[str, str, Optional[str], Optional[str]]


class Request(Protocol):
    def request_line(self) -> RequestLine:
        """Worked out only if someone is told."""


class _InnerRequest(NamedTuple):
    outer: RequestRecord | None

    def request_line(self) -> RequestLine:
        if self.outer is None:
            return "model", "", None, None
        return "model", self.outer.servable.name if self.outer.servable else "", None, self.outer.request_line()[3]


class RequestRecord:
    method = ""  # its label in the metrics; empty for probes and the like, which are not counted
    servable: Servable | None = None
    call: Call | None = None
    hold: Hold | None = None  # that of its body, which is moved to the share of the model that it goes to
    status = CALLER_LEFT
    needs_key = False  # its HTTP listener has keys
    outer: RequestRecord | None = None  # that of the request on whose behalf a model has made this one
    span: Any = None  # OpenTelemetry's
    trace_id = ""  # once it has a span

    def __init__(self, headers: Mapping[str, str], request: Request) -> None:
        self.headers = headers  # with names in lower case
        self.request = request
        self.id = f"{next(_NUMBERS):08x}{_ID_END}"
        self.started = time.monotonic()

    @property
    def request_id(self) -> str:
        """The caller's own, else the one that the handler saw."""
        if self.outer is not None:
            return self.outer.request_id
        return self.headers.get("x-request-id") or (self.call or self).id

    def request_line(self) -> RequestLine:
        protocol, method, path, client = self.request.request_line()
        return protocol, for_log(method), path and for_log(path), client

    def report_fault(self, error: BaseException) -> Refusal:
        """Logs a fault of the gateway's own, and gives what the caller may hear of it."""
        logger.error("The gateway failed on request %s", json.dumps(for_log(self.request_id)), exc_info=error)
        return Refusal(500, "the gateway failed; its log has the details")


def inner_record(outer: RequestRecord | None) -> RequestRecord:
    """For a call that a model makes to another. One that it makes as it loads, or as a shadow, has no outer request."""
    record = RequestRecord({}, _InnerRequest(outer))
    record.outer, record.method = outer, "inner"
    return record


def for_log(sent: str) -> str:
    """A caller's text, cut short. HTTP's bytes were read as Latin-1, though callers mean UTF-8."""
    sent = sent[:_LONGEST_LOGGED]
    return sent if sent.isascii() else sent.encode("latin-1", "replace").decode(errors="replace")
