"""Decides whether a request is a body for a dialect, a form, or something for a row handler to read itself."""

from __future__ import annotations

from typing import Callable

from envelopes._protocols import detect
from envelopes._protocols.detect import DIALECT_HEADER, PLAIN
from envelopes._protocols.model import Model
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.messages import Message, Request
from envelopes._worker.exchange import Exchange
from envelopes._worker.form_fields import form_of


class Reader:
    """`has_built_in_parser` says that `parse_input` is ours, and `is_auto` that no one dialect was chosen either."""

    def __init__(
        self, model: Model, parse_input: Callable[[Message], Request | None], has_built_in_parser: bool, is_auto: bool
    ) -> None:
        self._model = model
        self._parse_input = parse_input
        self._reads_forms = has_built_in_parser
        self._passes_the_unreadable = is_auto and model.takes_rows

    def request(self, exchange: Exchange) -> Request | None:
        """None if it goes to the handler as with no envelope."""
        model, dialect = self._model, exchange.headers.get(DIALECT_HEADER)
        if model.takes_rows and (dialect == PLAIN or exchange.is_workflow_step(model)):
            return None
        may_pass = self._passes_the_unreadable and dialect is None
        if exchange.is_form():
            request = self._uploads(exchange) if exchange.is_multipart() else None
            if request is not None or may_pass:
                return request
        try:
            message = exchange.message(model.settings.max_request_bytes)
        except RequestError as error:
            if may_pass and not isinstance(error, LimitError):
                return None
            raise
        return self._parse_input(message)

    def _uploads(self, exchange: Exchange) -> Request | None:
        form, limit = form_of(exchange), self._model.settings.max_request_bytes
        size = sum(len(part.body) for parts in form.values() for part in parts)
        if size > limit:
            raise LimitError(f"a form of {size:,} bytes", "max_request_bytes", limit)
        message = Message(b"", exchange.headers, exchange.id)
        request = detect.parse_form(form, message, self._model) if self._reads_forms else None
        for name, parts in form.items() if request is None else ():
            if len(parts) > 1:
                raise RequestError(
                    f"the form has {len(parts)} fields named {quote(name)}, and this model's handler would see only "
                    "the last; send a request for each, or give them different names"
                )
        return request
