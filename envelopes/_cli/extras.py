"""Turns a missing optional dependency into one line that names its extra."""

from __future__ import annotations

import importlib.util

import click


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise click.ClickException(
            f"{purpose} needs {', '.join(missing)}; install torchserve-envelopes with its [{extra}] extra, "
            f'as in: pip install ".[{extra}]"'
        )
