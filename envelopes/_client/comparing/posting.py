"""Posts one file to both servers, and judges their answers."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import requests

from envelopes._client.comparing.contents import content_of
from envelopes._client.comparing.differences import differences
from envelopes._client.input_files import media_type_of
from envelopes._client.transport import Transport, error_text, message_of

_SHOWN_DIFFERENCES = 10
# Any other error that both give, such as a 404 or a 401, says nothing about the two models.
_REFUSALS_OF_THE_FILE = (400, 406, 413, 415, 422)


class Server(NamedTuple):
    transport: Transport
    headers: Mapping[str, str]  # the user's, which the transport sends

    def post(self, body: bytes, media_type: str) -> requests.Response:
        return self.transport.send("", body, {"content-type": self.headers.get("content-type", media_type)})


class Verdict(enum.Enum):
    SAME = "same"
    DIFFERENT = "different"
    REFUSED = "refused by both"
    FAILED = "failed on both"


def compare_file(path: Path, a: Server, b: Server, tolerance: float) -> tuple[Verdict, list[str]]:
    """Two errors are compared by their status alone, since no two servers word them alike."""
    body = path.read_bytes()
    answers = [server.post(body, media_type_of(path.name, body)) for server in (a, b)]
    status, other_status = (answer.status_code for answer in answers)
    errors = [
        f"{side} answered {answer.status_code}: {error_text(answer)}"
        for side, answer in zip("AB", answers)
        if answer.status_code >= 300
    ]
    if status != other_status:
        return Verdict.DIFFERENT, [f"status: A has {status}, B has {other_status}", *errors]
    if errors:
        return Verdict.REFUSED if status in _REFUSALS_OF_THE_FILE else Verdict.FAILED, errors
    content, other = (content_of(message_of(answer, answer.content), body) for answer in answers)
    found = differences(content, other, tolerance)
    shown = list(islice(found, _SHOWN_DIFFERENCES))
    if more := sum(1 for _ in found):
        shown.append(f"and {more:,} more")
    return Verdict.DIFFERENT if shown else Verdict.SAME, shown
