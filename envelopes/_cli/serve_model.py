"""Gives the MODEL of `envelopes serve MODEL` a store that the user never sees."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from envelopes._cli.packing_options import FLAGS, read_order
from envelopes._cli.printing import one_line_for
from envelopes._server.run.options import Options

if TYPE_CHECKING:
    from envelopes._pack.order import Order
    from envelopes._server.run.packed_model import PackedModel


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
    with contextlib.ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="envelopes-store-")))
        options = options._replace(model_store=store)
        with one_line_for(ValueError):
            if not _link_archive(model, store, given):
                order = read_order(model, packing, store, force=True, verbose=options.verbose)
                order = order._replace(cache=_cache_folder())
                options = options._replace(model=_packed(order, options.watch, stack))
        yield options


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "envelopes/optimized").absolute()


def _link_archive(model: str | None, store: Path, given: list[str]) -> bool:
    """Whether `model` is packed already."""
    from envelopes._archive import archives_in, is_archive, kserve_layout, read_archive

    path = Path(model or "").expanduser()
    if not model or not path.exists():
        return False
    if not is_archive(path):
        if path.is_dir() and not (path / "config.json").exists() and archives_in(kserve_layout(path)[0]):
            raise ValueError(f"{model} is a model store; run: envelopes serve --model-store {model}")
        return False
    if given:
        raise ValueError(f"{model} is packed already, so {given[0]} cannot change it; leave it out")
    read_archive(path)  # so that a fault is named by the user's own path
    (store / Path(os.path.abspath(path)).name.lstrip(".")).symlink_to(path.absolute())
    return True


def _packed(order: Order, watches: bool, stack: contextlib.ExitStack) -> PackedModel:
    from envelopes._engine import console
    from envelopes._pack.trial_process import TrialProcess
    from envelopes._server.run.packed_model import PackedModel

    try:
        return PackedModel(order, stack.enter_context(TrialProcess(order.verbose, is_reused=watches)))
    finally:
        console.flush()
