"""The one part that knows TorchServe's rows and context."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from envelopes._core.compression import decompressed
from envelopes._core.errors import LimitError, RequestError
from envelopes._core.messages import JSON, TRACE_HEADERS, Decoded, Message, Reply
from envelopes._dialects.auto import END_MARK_HEADER
from envelopes._dialects.model import Model

_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
_ROUTE_HEADERS = ("explain", "describe", "url_path")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_FRAMING_HEADERS = frozenset({"content-type", "content-length", "content-encoding", "transfer-encoding"})
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class Exchange:
    """One request of a TorchServe batch, and its answer once it has one."""

    __slots__ = ("_echoed", "body", "headers", "id", "processor", "row")

    def __init__(self, row: Any, request_id: str, processor: Any) -> None:
        self.row = row
        self.id = request_id
        self.processor = processor
        sent = processor.get_request_properties()  # beside the headers, this holds a dict for each form field
        self.headers: dict[str, str] = {name.lower(): value for name, value in sent.items() if type(value) is str}
        for name in _ROUTE_HEADERS:
            if name in self.headers and self.headers[name] is not sent.get(name):
                self._undo_lookalike(name, sent.get(name))
        self.body = b""
        self._echoed: Mapping[str, str] = {}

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
        self.processor.get_response_headers().pop("ts_stream_next", None)

    def answer(self, reply: Reply) -> None:
        response_headers = self.processor.get_response_headers()
        if response_headers:
            self._clean_response_headers(dropped=_FRAMING_HEADERS)
        response_headers.update(reply.headers)
        status = self.status if reply.status == 200 else reply.status
        self.processor.report_status(status, _PHRASES.get(status, "Error"))
        self.body = reply.body

    def answer_as_handler_did(self, body: bytes) -> None:
        self._clean_response_headers(dropped=frozenset())
        phrase = self.status_phrase
        self.processor.report_status(self.status, phrase and _ascii_line(str(phrase)))
        self.body = body

    def mark_end(self) -> None:
        """Java passes on neither a stream's last status nor where its last body starts, so the body says both."""
        headers = self.processor.get_response_headers()
        if "ts_stream_next" in headers and (mark := self.headers.get(END_MARK_HEADER)):
            own_headers = {name: value for name, value in headers.items() if name != "ts_stream_next"}
            head = json.dumps({"status": self.status, "headers": own_headers})
            self.body = f"{mark}{head}\n".encode() + self.body

    def _undo_lookalike(self, name: str, own_value: Any) -> None:
        """Handlers read TorchServe's own headers in lower case only, so a caller's `Explain` must not count."""
        del self.headers[name]
        if type(own_value) is str:
            self.headers[name] = own_value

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
        if self.headers["content-type"].lower().startswith(_FORM_TYPES[0]) or list(self.row) != [field]:
            raise RequestError(
                "TorchServe read the body as a form, because of its Content-Type; "
                f"send the header Content-Type: {JSON}, or the type that the body has"
            )
        described = self.processor.get_request_property(field)
        return str(described.get("content-type") or "") if isinstance(described, dict) else ""


def exchanges_of(rows: Sequence[Any], context: Any) -> list[Exchange]:
    ids, processors = context.request_ids or {}, context.request_processor
    return [Exchange(row, ids.get(index, ""), processors[index]) for index, row in enumerate(rows)]


class CallContext:
    """Indexes TorchServe's context by the rows of one call, and notes whether the handler streams."""

    __slots__ = ("_context", "_ids", "_processors", "_socket", "has_streamed")

    def __init__(self, context: Any) -> None:
        self._context = context
        self._ids, self._processors = context.request_ids, context.request_processor
        self._socket = getattr(context, "cl_socket", None)
        self.has_streamed = False

    def indexed_by(self, owners: Sequence[Exchange]) -> Any:
        """The context, with `owners[i]` behind index i. Call `restore` before TorchServe sees it again."""
        self.has_streamed = False
        ids = {index: owner.id for index, owner in enumerate(owners)}
        self._set(ids, _MetricIds(ids), [owner.processor for owner in owners], self._socket and self)
        return self._context

    def restore(self) -> None:
        self._set(self._ids, self._ids, self._processors, self._socket)

    def sendall(self, frame: bytes) -> None:
        self.has_streamed = True
        self._socket.sendall(frame)  # type: ignore[union-attr]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def _set(self, ids: Any, metric_ids: Any, processors: Any, socket: Any) -> None:
        context = self._context
        context.request_ids, context.request_processor, context.cl_socket = ids, processors, socket
        if context.metrics is not None:
            context.metrics.request_ids = metric_ids


class _MetricIds(dict[int, str]):
    """TorchServe joins `values()` into each metric's log line, where a request of many rows belongs once."""

    def values(self) -> Any:
        return dict.fromkeys(super().values()).keys()


def _ascii_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text).encode("ascii", "replace").decode()
