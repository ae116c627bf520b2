"""Finds the handler's own error in what a dying worker prints."""

from __future__ import annotations

import re
from collections.abc import Sequence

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
_UNPACKED_ARCHIVE = re.compile(r'(?<=  File ")[^"]*/models/[0-9a-f]{32}/')
_CONFIG_ERROR = re.compile(r"^envelopes\.\S*ConfigError: (.*)", re.DOTALL | re.MULTILINE)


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
