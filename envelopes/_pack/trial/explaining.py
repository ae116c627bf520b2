"""Puts an exception of the model's in one line."""

from __future__ import annotations

import traceback
from pathlib import Path

from envelopes._pack.stage import HANDLER_FILE, MODEL_CLASS_FILE
from envelopes._tensors.errors import ConfigError, EnvelopeError

MAX_REASON = 500
_ADVICE: dict[type, str] = {
    ModuleNotFoundError: "; install it, or add it with --extra-files or --requirements-file",
    FileNotFoundError: "; add the file with --extra-files",
}


def explained(error: BaseException, folder: Path) -> str:
    """The error, and the one that began its chain, each with its place in the user's code."""
    chain = causes_of(error)
    if len(chain) > 1 and _files_and_lines(error)[-1:] and _files_and_lines(error)[-1][0] == folder / HANDLER_FILE:
        del chain[0]  # our own wrapping of an ImportError
    last, first = chain[0], chain[-1]
    text = _described(last, folder)
    if first is not last:
        text += f", first caused by {_described(first, folder)}"
    return text + (_ADVICE.get(type(last)) or _ADVICE.get(type(first), ""))


def causes_of(error: BaseException) -> list[BaseException]:
    """`error`, and those that Python's traceback would show before it, back to the first."""
    chain = [error]
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if cause in chain:
            break
        chain.append(error := cause)
    return chain


def _described(error: BaseException, folder: Path) -> str:
    lines = str(error).replace(f"{folder}/", "").strip().splitlines() or [""]
    # TorchScript puts a traceback of its own before the error.
    text = lines[-1] if "TorchScript" in lines[0] else " ".join(" ".join(lines).split())
    if not isinstance(error, (ConfigError, EnvelopeError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    places = [
        f" ({path.relative_to(folder)}, line {line})"
        for path, line in _files_and_lines(error)
        if path.is_relative_to(folder) and path.name not in (HANDLER_FILE, MODEL_CLASS_FILE)
    ]
    return f"{text:.{MAX_REASON}}{''.join(places[-1:])}"


def _files_and_lines(error: BaseException) -> list[tuple[Path, int | None]]:
    return [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
