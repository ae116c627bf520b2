"""What the user asked to have packed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from envelopes._pack.errors import PackError
from envelopes._pack.sources import CodeSource, ModelSource

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class Order(NamedTuple):
    model: ModelSource | None
    handler: CodeSource | None
    model_class: CodeSource | None
    name: str
    version: str
    store: Path
    samples: Sequence[str]
    csv_header: str | None
    optimize: str | None
    batch_size: int | None
    workers: int | None
    config_file: Path | None
    requirements_file: Path | None
    extra_files: Sequence[str]
    force: bool
    verbose: bool
    cache: Path | None = None  # where optimized graphs are kept for the next time


def default_name(source_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", source_name.rpartition("/")[2]).strip("_.-")


def checked_label(option: str, label: str) -> str:
    if not _LABEL.fullmatch(label):
        raise PackError(
            f"give a {option} of at most 100 ASCII letters, digits, '_', '-' and '.' that starts with a letter or "
            f"digit, not {label!r}"
        )
    return label
