"""Every field of a form, though TorchServe's row keeps only the last of each name."""

from __future__ import annotations

import inspect
from typing import Any

from envelopes._protocols.forms import Form
from envelopes._tensors.messages import Decoded, Message
from envelopes._worker.exchange import Exchange

_Field = tuple[str, str, Any]  # a name, a content type and a value


def form_of(exchange: Exchange) -> Form:
    fields = getattr(exchange.processor, "fields", None) or _fields_from_frontend(exchange) or _fields_in_row(exchange)
    form: dict[str, list[Message]] = {}
    for name, content_type, value in fields:
        if type(value) is str and content_type.startswith("text"):
            value = value.encode()  # undoes decode_input_request=true
        content = value if isinstance(value, (bytes, bytearray)) else Decoded(value)
        form.setdefault(name, []).append(Message(content, {"content-type": content_type}))
    return form


def _fields_from_frontend(exchange: Exchange) -> list[_Field]:
    """Java sends them all, and `predict` of TorchServe's service, which is one of our callers, still holds them."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "predict" and frame.f_globals["__name__"] in ("ts.service", "ts.async_service"):
            for row, sent in zip(frame.f_locals["input_batch"], frame.f_locals["batch"]):
                if row is exchange.row:
                    return [(one["name"], one["contentType"], one["value"]) for one in sent["parameters"]]
        frame = frame.f_back
    return []


def _fields_in_row(exchange: Exchange) -> list[_Field]:
    return [(name, exchange.field_type(name), value) for name, value in exchange.row.items()]
