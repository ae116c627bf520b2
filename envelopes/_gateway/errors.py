"""Why a call failed, in terms that both HTTP and gRPC can put to the caller."""

from __future__ import annotations

import json

from envelopes._core.errors import EnvelopeError


class Refusal(EnvelopeError):
    """`kind` is the exception that TorchServe names for the same fault, which callers of its own routes look at."""

    def __init__(self, status: int, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


class Unreachable(Refusal):
    def __init__(self) -> None:
        super().__init__(503, "TorchServe is not answering", "ServiceUnavailableException")


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request is past the limit of {limit:,} bytes (envelopes serve --max-bytes)")


def error_text(status: int, body: bytes) -> str:
    """The message in a worker's or the frontend's error body. Two of the frontend's mislead, and are reworded."""
    if status == 413 and not body:
        return "the request is past TorchServe's max_request_size"
    try:
        document = json.loads(body)
        text = str(document.get("error") or document["message"])
    except (ValueError, LookupError, AttributeError, RecursionError):
        return " ".join(body[:500].decode(errors="replace").split()) or f"TorchServe answered with status {status}"
    if status == 503 and "has no worker to serve" in text:
        return "the model's queue is full, it has no worker, or the request's sequence is closed; try again later"
    if text == "Worker died.":
        return "the model's worker died, or ran past its responseTimeout; TorchServe starts another"
    return text
