"""Answers TorchServe's describe call, and the gateway's request for the schema."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._protocols.model import Model
from envelopes._schema.schema import assemble
from envelopes._tensors.json_writer import write_json, write_result
from envelopes._tensors.messages import JSON_HEADERS, Reply
from envelopes._worker.calls import Caller, HandleFunction
from envelopes._worker.exchange import Exchange
from envelopes._worker.faults import FAULTS

_MAX_SCHEMA_BYTES = 1 << 16


def schema_reply(model: Model) -> Reply:
    """The header tells this from whatever a handler without an envelope would answer. A large example is left out."""
    body = model.schema.to_json()
    if len(body) > min(_MAX_SCHEMA_BYTES, model.settings.max_response_bytes or _MAX_SCHEMA_BYTES):
        body = assemble(model.takes, model.gives, {}).to_json()
    return Reply(body, {**JSON_HEADERS, DIALECT_HEADER: SCHEMA_QUERY})


async def description(exchange: Exchange, describe: HandleFunction, model: Model, caller: Caller) -> Reply:
    """The handler's own description, else the v2 metadata."""
    try:
        (result,) = await caller.invoke(partial(describe, [exchange.row]), [exchange])
        own: Any = json.loads(result if isinstance(result, (str, bytes, bytearray)) else write_result(result))
    except FAULTS:  # most handlers take the empty row for a request, and fail on it
        own = None
    if not (isinstance(own, dict) and own and exchange.status < 400):
        own = model.schema.v2_metadata(model.name, [model.version])
    exchange.forget_response()
    return Reply(write_json(own))
