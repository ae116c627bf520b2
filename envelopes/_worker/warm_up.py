"""Runs a schema's example once at load, so that the first caller does not pay for lazy start-up."""

from __future__ import annotations

from typing import Any

from envelopes._protocols import v2
from envelopes._protocols.detect import DIALECT_HEADER
from envelopes._protocols.model import Model
from envelopes._protocols.streams import V2_PIECES
from envelopes._worker.calls import HandleFunction
from envelopes._worker.faults import logger
from envelopes._worker.outlet import Outlet


def warm_up(entry_point: HandleFunction, model: Model, context: Any) -> None:
    example, config = model.schema.example, context.model_yaml_config or {}
    # A sequence would count the example as a step, and an async worker's loop does not run yet.
    if not example or config.get("sequenceBatching") or config.get("asyncCommunication"):
        return
    from envelopes._worker.host import Host, HostedRequest  # which imports TorchServe

    # Text goes as JSON, so that a row handler sees the `str` that callers will give it.
    is_text = model.takes.sample_kind != "bytes" and any(spec.datatype == "BYTES" for spec in model.takes.specs)
    body, headers = v2.write_request(example.values(), binary=not is_text, parameters={"binary_data_output": True})
    fields = [("body", headers["content-type"], bytearray(body))]
    request = HostedRequest(
        "warm-up", {**headers, DIALECT_HEADER: "oip", "accept": V2_PIECES, "explain": "False"}, fields
    )
    kept = dict(vars(context))
    try:
        Host(entry_point, context).run([request], Outlet())
    finally:
        vars(context).update(kept)
    if request.reply is not None and request.reply.status >= 400:
        logger.warning("The schema's example failed in warm-up: %r", request.reply.body)
