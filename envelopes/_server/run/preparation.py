"""All that the command line, the configuration and the store decide, before anything is started."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from envelopes._archive import kserve_layout
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import ModelPlan, why_java_is_needed
from envelopes._engine.torchserve.configuration import TORCHSERVES_ENVELOPES
from envelopes._server.drop_in.config_file import LACKS, DropIn, find_config_file, read_drop_in
from envelopes._server.drop_in.defaults import with_torchserves_defaults
from envelopes._server.management.inventory import Fingerprint, Store
from envelopes._server.run.first_models import first_models, listed_models
from envelopes._server.run.options import Options
from envelopes._server.run.properties import read_properties, with_defaults
from envelopes._server.run.unused_keys import warnings_about


class Preparation(NamedTuple):
    """Behind `--attach` there are only the options."""

    options: Options
    store: Store | None = None
    own_properties: Mapping[str, str] = {}  # the user's
    properties: Mapping[str, str] = {}  # with the defaults
    fingerprints: Mapping[Path, Fingerprint] = {}  # from before the archives were read, so that no change is missed
    plans: tuple[ModelPlan, ...] = ()
    is_native: bool = False
    drop_in: DropIn | None = None


def prepare(options: Options) -> Preparation:
    if options.attach:
        return Preparation(options)
    if options.drop_in:
        own = read_properties(find_config_file(options))
        options, drop_in = read_drop_in(options, own)
        assert options.model_store is not None
        folder, properties = options.model_store, with_torchserves_defaults(own)
    else:
        assert options.model_store is not None
        drop_in, (folder, kserve_config) = None, kserve_layout(options.model_store)
        own = read_properties(kserve_config, options.ts_config)
        properties = {**(options.model.properties if options.model else {}), **with_defaults(own)}
    if options.management_key_file and options.management_port is None:
        raise LaunchError("--management-key-file goes with --management-port; give that too, or leave it out")
    store, fingerprints = Store(folder), {}
    with contextlib.suppress(OSError):  # which the next step reports
        fingerprints = store.fingerprints() if options.watch or options.management_port is not None else {}
    plans = listed_models(folder, properties) if drop_in else first_models(folder, properties, options.watch)
    is_native = _runs_natively(options.engine, plans)
    for warning in warnings_about(own, options, is_native, plans):
        say(warning)
    if drop_in:
        say(LACKS)
    if drop_in and drop_in.is_plain:
        say("The /v1 and /v2 routes speak their protocols here, where TorchServe would pass their bodies on unread.")
    if (envelope := properties["service_envelope"]) in TORCHSERVES_ENVELOPES:
        say(
            f"service_envelope={envelope} is TorchServe's own. It reads a row handler's requests on every route, "
            "and knows nothing of gRPC; auto, oip and tfserving do."
        )
    watched = tuple(plan._replace(copies_folder=options.watch) for plan in plans)
    return Preparation(options, store, own, properties, fingerprints, watched, is_native, drop_in)


def _runs_natively(choice: str, plans: Sequence[ModelPlan]) -> bool:
    reasons = [f"{plan.archive.path} {reason}" for plan in plans if (reason := why_java_is_needed(plan.archive))]
    if reasons and choice == "native":
        raise LaunchError(f"the native engine cannot run this store, since {' and '.join(reasons)}; leave --engine out")
    if reasons and choice == "auto":
        say(f"Using TorchServe's Java frontend, since {reasons[0]}.")
    return choice != "torchserve" and not reasons
