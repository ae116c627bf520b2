"""Gives the MODEL of `envelopes serve MODEL` a store that the user never sees."""

from __future__ import annotations

import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from envelopes._cli.packing_options import FLAGS, read_order
from envelopes._cli.printing import one_line_for
from envelopes._serve.options import Options


@contextlib.contextmanager
def with_model(options: Options, model: str | None, packing: Mapping[str, Any]) -> Iterator[Options]:
    """`options`, with the store that holds `model`. `packing` has the options of `pack`."""
    given = [FLAGS[name] for name, value in packing.items() if value not in (None, ())]
    if model is None and packing["handler"] is None:
        if given:
            raise click.ClickException(f"{given[0]} is for packing a MODEL, as in: envelopes serve model.pt2")
        yield options
        return
    if options.model_store or options.attach:
        raise click.ClickException("give a MODEL, --model-store or --attach, and only one of them")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # until the server takes it over
    with tempfile.TemporaryDirectory(prefix="envelopes-store-") as store:
        with one_line_for(ValueError):
            options = _filled(options._replace(model_store=Path(store)), Path(store), model, packing, given)
        yield options


def _filled(options: Options, store: Path, model: str | None, packing: Mapping[str, Any], given: list[str]) -> Options:
    from envelopes._archive.reading import read_archive
    from envelopes._archive.store import archives_in, is_archive, kserve_layout
    from envelopes._engines import console
    from envelopes._serve.packed_model import PackedModel

    path = Path(model or "").expanduser().absolute()
    if model and path.exists() and is_archive(path):
        if given:
            raise ValueError(f"{model} is packed already, so {given[0]} cannot change it; leave it out")
        read_archive(path)  # so that a fault is named by the user's own path
        (store / path.resolve().name).symlink_to(path)
        return options
    if model and path.is_dir() and not (path / "config.json").exists() and archives_in(kserve_layout(path)[0]):
        raise ValueError(f"{model} is a model store; run: envelopes serve --model-store {model}")
    try:
        return options._replace(model=PackedModel(read_order(model, packing, store, True, options.verbose)))
    finally:
        console.flush()
