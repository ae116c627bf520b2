"""Why a request failed, in terms that HTTP and gRPC can put to the caller; and why a model or server cannot start."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.messages import EMPTY

UNAVAILABLE = "ServiceUnavailableException"

_LONGEST_SUMMARY = 300
_START = "Traceback (most recent call last):"
_CHAINED = re.compile(r"\n+(?:During handling of the above exception|The above exception was the direct cause).*\n+")
_WORKER_DIED = "Backend worker process died."
# On any ImportError, TorchServe looks for a built-in handler of the same name, and reports that it found none.
_FALLBACK = "in _load_default_handler"
_FRAME = re.compile(r'  File "(?P<path>.*)", line .*\n(?:    .*\n)*')
_MACHINERY = re.compile(
    r"<frozen importlib|.*/importlib/__init__\.py$|.*/ts/model_(service_worker|loader)\.py$"
    r"|.*/envelopes/(_engine/.*|_worker/hosting\.py)$"
)
_UNPACKED_ARCHIVE = re.compile(r'(?<=  File ")[^"]*/models/[0-9a-f]{32}/(?:model/)?')
_CONFIG_ERROR = re.compile(r"^envelopes\.\S*ConfigError: (.*)", re.DOTALL | re.MULTILINE)


class LaunchError(Exception):
    """The server cannot start or go on. The text is one line that says what to do."""


class LoadFailed(Exception):
    """The text is the worker's traceback, or says how it ended."""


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


def no_worker_text(name: str, version: str = "") -> str:
    """TorchServe's, for a full queue too."""
    return (
        f'Model "{name}' + (version and f'" Version {version}') + '" has no worker to serve inference request. '
        "Please use scale workers API to add workers. If this is a sequence inference, please check if it is closed, "
        "or expired; or exceeds maxSequenceJobQueueSize"
    )


def real_error(lines: Sequence[str]) -> str:
    """A traceback without TorchServe's own frames, or just the message where a setting is wrong."""
    # After a RuntimeError, the worker logs it and then dies of a second one, which says nothing.
    text = "\n".join(lines).partition(_WORKER_DIED)[0]
    chain = [part for part in _CHAINED.split(text[max(text.find(_START), 0) :].strip()) if part]
    if len(chain) > 1 and _FALLBACK in chain[-1]:
        del chain[-1]
    if chain and (config_error := _CONFIG_ERROR.search(chain[-1])):
        return config_error[1]
    shown = "\nwhich led to:\n".join(chain)
    shown = _FRAME.sub(lambda frame: "" if _MACHINERY.match(frame["path"]) else frame[0], shown)
    return _UNPACKED_ARCHIVE.sub("", shown)


def error_summary(error: str) -> str:
    """The exception at the end of a traceback, or the start of any other text."""
    after_frames = error.rpartition('\n  File "')[2].split("\n")[1:] if '\n  File "' in error else [error]
    return " ".join(" ".join(line for line in after_frames if not line.startswith("    ")).split())[:_LONGEST_SUMMARY]
