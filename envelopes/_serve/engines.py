"""Chooses the engine, and sets it up."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from envelopes._engines.console import say
from envelopes._engines.engine import Engine
from envelopes._engines.errors import LaunchError
from envelopes._engines.native.native_engine import NativeEngine
from envelopes._engines.native.support import why_java_is_needed
from envelopes._engines.plan import ModelPlan
from envelopes._engines.torchserve.api import Addresses
from envelopes._engines.torchserve.attached import AttachedEngine
from envelopes._engines.torchserve.started import StartedEngine
from envelopes._serve.options import Options


async def open_engine(
    stack: contextlib.AsyncExitStack,
    options: Options,
    plans: Sequence[ModelPlan],
    properties: Mapping[str, str],
    max_bytes: int,
) -> Engine:
    """It is closed with `stack`."""
    if options.attach:
        attached = AttachedEngine(Addresses(*options.attach, options.key_file or Path("key_file.json")))
        stack.push_async_callback(attached.close)
        await attached.check_addresses()
        return attached
    if runs_natively(options.engine, plans):
        native = NativeEngine(plans, properties, max_bytes, options.verbose)
        stack.push_async_callback(native.close)
        return native
    started = StartedEngine(properties, max_bytes, options.verbose)
    stack.push_async_callback(started.close)
    await started.launch(plans)
    return started


def runs_natively(choice: str, plans: Sequence[ModelPlan]) -> bool:
    reasons = [f"{plan.archive.path} {reason}" for plan in plans if (reason := why_java_is_needed(plan.archive))]
    if reasons and choice == "native":
        raise LaunchError(f"the native engine cannot run this store, since {' and '.join(reasons)}; leave --engine out")
    if reasons and choice == "auto":
        say(f"Using TorchServe's Java frontend, since {reasons[0]}.")
    return choice != "torchserve" and not reasons
