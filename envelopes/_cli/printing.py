"""Keeps what files and servers say from acting on a terminal, and a user's mistake to one line."""

from __future__ import annotations

import contextlib
import json
import unicodedata
from collections.abc import Iterator

import click

_BIDIRECTIONAL_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """`text` with its control characters written as JSON escapes, so JSON stays valid."""
    if text.isprintable():
        return text
    return "".join(json.dumps(one)[1:-1].replace("\x7f", "\\u007f") if _is_control(one) else one for one in text)


def echo(*lines: str, err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


@contextlib.contextmanager
def one_line_for(*mistakes: type[Exception], exit_code: int = 1) -> Iterator[None]:
    """Reports `mistakes`, and failures of the file system, without a traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as after `| head`
    except OSError as error:
        raise _one_line(f"{error.filename}: {error.strerror}" if error.filename else str(error), exit_code) from None
    except mistakes as error:
        raise _one_line(str(error), exit_code) from None


def _one_line(text: str, exit_code: int) -> click.ClickException:
    error = click.ClickException(printable(" ".join(text.splitlines())))
    error.exit_code = exit_code  # type: ignore[misc,unused-ignore]
    return error


def _is_control(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in _BIDIRECTIONAL_CONTROLS
