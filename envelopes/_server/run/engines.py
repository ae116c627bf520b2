"""Sets up the engine that was chosen."""

from __future__ import annotations

import contextlib
from pathlib import Path

from envelopes._engine.engine import Engine
from envelopes._engine.native.engine import NativeEngine
from envelopes._engine.plan import Scaling
from envelopes._engine.torchserve.api import Addresses, TorchServeApi
from envelopes._engine.torchserve.attached import AttachedEngine
from envelopes._engine.torchserve.started import StartedEngine
from envelopes._server.run.preparation import Preparation


async def open_engine(stack: contextlib.AsyncExitStack, prepared: Preparation, max_bytes: int) -> Engine:
    """It is closed with `stack`."""
    options = prepared.options
    if prepared.is_native:
        scaling = Scaling(options.autoscale, options.on_demand, options.idle_seconds)
        native = NativeEngine(prepared.first.plans, prepared.properties, max_bytes, options.verbose, scaling)
        stack.push_async_callback(native.close)
        return native
    if options.attach:
        java = AttachedEngine(TorchServeApi(Addresses(*options.attach, options.key_file or Path("key_file.json"))))
    else:
        java = StartedEngine(prepared.first.plans, prepared.properties, max_bytes, options.verbose)
    stack.push_async_callback(java.close)
    await java.attach()
    return java
