"""Runs a schema's example once at load, so that the first caller does not pay for lazy start-up."""

from __future__ import annotations

from typing import Any

from envelopes._codecs import v2
from envelopes._dialects.auto import DIALECT_HEADER
from envelopes._dialects.model import Model
from envelopes._worker.calls import HandleFunction
from envelopes._worker.faults import logger


def warm_up(entry_point: HandleFunction, model: Model, context: Any) -> None:
    example, config = model.schema.example, context.model_yaml_config or {}
    # A sequence would count the example as a step, and an async worker's loop does not run yet.
    if not example or config.get("sequenceBatching") or config.get("asyncCommunication"):
        return
    from ts.context import RequestProcessor

    # Text goes as JSON, so that a row handler sees the `str` that callers will give it.
    is_text = model.takes.sample_kind != "bytes" and any(spec.datatype == "BYTES" for spec in model.takes.specs)
    body, headers = v2.write_request(example.values(), binary=not is_text, parameters={"binary_data_output": True})
    processor = RequestProcessor({**headers, DIALECT_HEADER: "oip", "explain": "False"})
    kept = dict(vars(context))
    context.request_ids, context.request_processor, context.cl_socket = {0: "warm-up"}, [processor], _Nowhere()
    try:
        (reply,) = entry_point([{"body": bytearray(body)}], context)
    finally:
        vars(context).update(kept)
    if processor.get_response_status_code() >= 400:
        logger.warning("The schema's example failed in warm-up: %r", reply)


class _Nowhere:
    def sendall(self, frame: bytes) -> None:
        """Streamed chunks of the example have no caller."""
