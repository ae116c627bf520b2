"""The one part that knows TorchServe's rows and context."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from envelopes._protocols.detect import DIALECT_HEADER, END_MARK_HEADER
from envelopes._protocols.model import Model
from envelopes._protocols.streams import as_error_event
from envelopes._protocols.text.names import in_protocol
from envelopes._tensors.compression import decompressed
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.messages import EMPTY, JSON, TRACE_HEADERS, Decoded, Message, Reply

_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
_ROUTE_HEADERS = ("explain", "describe", "url_path")
_STREAM_HEADER = "ts_stream_next"  # TorchServe puts it on a response when a chunk is sent
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_FRAMING_HEADERS = frozenset({"content-type", "content-length", "content-encoding", "transfer-encoding"})
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class Exchange:
    """One request of a TorchServe batch, and its answer once it has one."""

    __slots__ = ("_echoed", "_headers", "body", "has_sent_event", "id", "processor", "row")

    def __init__(self, row: Any, request_id: str, processor: Any) -> None:
        self.row = row
        self.id = request_id
        self.processor = processor
        self.body = b""
        self.has_sent_event = False
        self._headers: dict[str, str] | None = None
        self._echoed: Mapping[str, str] = EMPTY

    @property
    def headers(self) -> dict[str, str]:
        """In lower case."""
        headers = self._headers
        if headers is None:
            sent = self.processor.get_request_properties()  # beside the headers, this holds a dict for each form field
            headers = self._headers = {name.lower(): value for name, value in sent.items() if type(value) is str}
            # Handlers read TorchServe's own headers in lower case only, so a caller's `Explain` must not count.
            for name in _ROUTE_HEADERS:
                if name in headers and headers[name] is not sent.get(name):
                    del headers[name]
                    if type(sent.get(name)) is str:
                        headers[name] = sent[name]
        return headers

    @property
    def name_in_log(self) -> str:
        callers = self.headers.get("x-request-id", self.id)
        return self.id if callers == self.id else f"{self.id} (x-request-id {quote(callers)})"

    @property
    def has_streamed(self) -> bool:
        return _STREAM_HEADER in self.processor.get_response_headers()

    @property
    def is_describe(self) -> bool:
        return self.headers.get("describe") == "True"

    @property
    def is_explain(self) -> bool:
        return self.headers.get("explain") == "True"

    @property
    def status(self) -> int:
        status = self.processor.get_response_status_code()
        return int(status) if isinstance(status, int) and 200 <= status <= 599 else 200 if status is None else 500

    @property
    def status_phrase(self) -> Any:
        return self.processor.get_response_status_phrase()

    def is_workflow_step(self, model: Model) -> bool:
        """A node can be called directly too, and then its route adds `explain`."""
        return model.is_workflow_node and "explain" not in self.headers

    def is_from_grpc(self) -> bool:
        """TorchServe's own gRPC service sends no headers, and gives a field no content type."""
        fields = self.processor.get_request_properties().values()
        return not self.headers and bool(fields) and not any(field.get("content-type") for field in fields)

    def is_form(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith(_FORM_TYPES)

    def is_multipart(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith(_FORM_TYPES[1])

    def field_type(self, field: str) -> str:
        described = self.processor.get_request_property(field)
        return str(described.get("content-type") or "") if isinstance(described, dict) else ""

    def message(self, max_bytes: int) -> Message:
        row, headers = self.row, self.headers
        field = "body" if "body" in row else "data"
        if headers.get("content-type") != JSON and self.is_form():
            headers = {**headers, "content-type": self._form_field_type(field)}
        elif field not in row:
            raise RequestError("the request has no body; over TorchServe's gRPC API, send it as the input named data")
        content = row[field]
        if type(content) is str and headers.get("content-type", "").startswith("text"):
            content = content.encode()  # undoes decode_input_request=true
        elif not isinstance(content, (bytearray, bytes)):
            message = Message(Decoded(content), headers, self.id)
            length = headers.get("content-length", "")
            if length.isdecimal() and int(length) > max_bytes:
                raise LimitError(f"a body of {int(length):,} bytes", "max_request_bytes", max_bytes)
            if "content-encoding" not in headers:
                return message
            content = message.body
        return Message(decompressed(content, headers.get("content-encoding"), max_bytes), headers, self.id)

    def carry_trace_headers(self) -> None:
        """Lets the handler find them in lower case, and puts them on the response before a chunk can leave."""
        headers = self.headers
        if not headers.keys().isdisjoint(TRACE_HEADERS):
            self._echoed = {name: headers[name] for name in TRACE_HEADERS if name in headers}
            self.processor.get_request_properties().update(self._echoed)
            self.processor.get_response_headers().update(self._echoed)

    def show_parameters(self, parameters: dict[str, Any]) -> None:
        """For rows that have no place for them. The context keeps dicts beside the headers already."""
        self.processor.get_request_properties()["parameters"] = parameters

    def ignore_describe(self) -> None:
        """A caller's own `describe` header would make BaseHandler describe itself to everyone in the call."""
        self.processor.get_request_properties().pop("describe", None)

    def forget_response(self) -> None:
        """Drops the status and headers that a failed call left."""
        self.processor.report_status(200, None)
        response_headers = self.processor.get_response_headers()
        response_headers.clear()
        response_headers.update(self._echoed)

    def forget_stream(self) -> None:
        """Drops the mark of a chunk that never left, which would make TorchServe answer in chunks."""
        self.processor.get_response_headers().pop(_STREAM_HEADER, None)

    def answer(self, reply: Reply) -> None:
        if reply.status >= 400:
            reply = in_protocol(reply, self.headers.get(DIALECT_HEADER, ""))
            reply = as_error_event(reply) if self.has_sent_event else reply
        response_headers = self.processor.get_response_headers()
        if response_headers:
            self._clean_response_headers(dropped=_FRAMING_HEADERS)
        response_headers.update(reply.headers)
        status = self.status if reply.status == 200 else reply.status
        self.processor.report_status(status, _PHRASES.get(status, "Error"))
        self.body = reply.body

    def answer_with_json(self, body: bytes) -> None:
        """`answer`, but quicker, where the status is known to be 200."""
        response_headers = self.processor.get_response_headers()
        if response_headers:
            self._clean_response_headers(dropped=_FRAMING_HEADERS)
        response_headers["content-type"] = JSON
        self.processor.report_status(200, "OK")
        self.body = body

    def answer_as_handler_did(self, body: bytes) -> None:
        self._clean_response_headers(dropped=frozenset())
        phrase = self.status_phrase
        self.processor.report_status(self.status, phrase and _ascii_line(str(phrase)))
        self.body = body

    def mark_end(self) -> None:
        """Java passes on neither a stream's last status nor where its last body starts, so the body says both."""
        headers = self.processor.get_response_headers()
        if self.has_streamed and (mark := self.headers.get(END_MARK_HEADER)):
            own_headers = {name: value for name, value in headers.items() if name != _STREAM_HEADER}
            head = json.dumps({"status": self.status, "headers": own_headers})
            self.body = f"{mark}{head}\n".encode() + self.body

    def _clean_response_headers(self, dropped: frozenset[str]) -> None:
        """TorchServe's worker dies on a header that is no string, and miscounts a Content-Type that is not ASCII."""
        response_headers = self.processor.get_response_headers()
        kept = {
            name: _ascii_line(str(value)) if name == "content-type" else _CONTROL_CHARACTERS.sub(" ", str(value))
            for name, value in response_headers.items()
            if isinstance(name, str) and _HEADER_NAME.fullmatch(name) and name.lower() not in dropped
        }
        response_headers.clear()
        response_headers.update(kept)

    def _form_field_type(self, field: str) -> str:
        if not self.is_multipart() or list(self.row) != [field]:
            raise RequestError(
                "TorchServe read the body as a form, because of its Content-Type; "
                f"send the header Content-Type: {JSON}, or the type that the body has"
            )
        return self.field_type(field)


def exchanges_of(rows: Sequence[Any], context: Any) -> list[Exchange]:
    ids, processors = context.request_ids or {}, context.request_processor
    return [Exchange(row, ids.get(index, ""), processors[index]) for index, row in enumerate(rows)]


def _ascii_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text).encode("ascii", "replace").decode()
