"""Why a request failed, in terms that both HTTP and gRPC can put to the caller; and why a server cannot start."""

from __future__ import annotations

import json
from collections.abc import Mapping

from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.messages import EMPTY

UNAVAILABLE = "ServiceUnavailableException"


class LaunchError(Exception):
    """The server cannot start or go on. The text is one line that says what to do."""


class Refusal(EnvelopeError):
    """Callers of TorchServe's own routes look at its names for a fault, so a refusal may carry those too.

    `kind` is the exception that TorchServe names. With `torchserve_message`, those routes answer in its very bytes.
    """

    def __init__(
        self,
        status: int,
        message: str,
        kind: str = "",
        torchserve_message: str = "",
        headers: Mapping[str, str] = EMPTY,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.torchserve_message = torchserve_message
        self.headers = headers


def too_large(limit: int, what: str = "request") -> Refusal:
    return Refusal(413, f"the {what} is past the limit of {limit:,} bytes (envelopes serve --max-bytes)")


def worker_died(message: str, status: int = 500) -> Refusal:
    return Refusal(status, message, "InternalServerException", "Worker died.")


def error_text(status: int, body: bytes) -> str:
    """The message in an error body: ours, OpenAI's or TorchServe's."""
    try:
        document = json.loads(body)
        error = document.get("error") or document
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, AttributeError, RecursionError):
        return " ".join(body[:500].decode(errors="replace").split()) or f"the model answered with status {status}"
