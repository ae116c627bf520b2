"""Decides whether a call holds a body for a dialect, a form, or something for a row handler to read itself."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Callable, NamedTuple

from envelopes._protocols import detect
from envelopes._protocols.call import WORKFLOW_ROUTE
from envelopes._protocols.detect import PLAIN
from envelopes._protocols.layouts import MAX_BYTES, Layout, Split
from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._schema.enforcement import conforming_inputs
from envelopes._tensors.compression import decompressed
from envelopes._tensors.errors import LimitError, RequestError, quote
from envelopes._tensors.limits import check_empty_shapes
from envelopes._tensors.messages import JSON, TRACE_HEADERS, Decoded, Message, Request
from envelopes._worker.call import WorkerCall

ParseInput = Callable[[Message], "Request | None"]

_MULTIPART = "multipart/form-data"
_FORM_TYPES = ("application/x-www-form-urlencoded", _MULTIPART)
_UNUSUAL_HEADERS = frozenset({*TRACE_HEADERS, "describe"})
_MOST_LAYOUTS = 1024


class _NewLayout(NamedTuple):
    key: Hashable
    split: Split


class Reader:
    """`parse_input` is a subclass's own, if it has one. `dialect` is the server's, and empty under `auto`."""

    def __init__(
        self, model: Model, context: Any, dialect: str, parse_input: ParseInput | None, keeps_layouts: bool
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._parse_input = parse_input
        self._passes_the_unreadable = model.takes_rows and not dialect and parse_input is None
        self._max_bytes = model.settings.max_request_bytes
        self._context = context if (context.model_yaml_config or {}).get("sequenceBatching") else None
        self._layouts: dict[Hashable, Layout | None] = {}
        self._codecs = (
            detect.LAYOUT_CODECS if keeps_layouts and not self._context and self._max_bytes >= MAX_BYTES else {}
        )

    def recall(self, call: WorkerCall) -> bool | _NewLayout:
        """True if a layout has made the call ready for its tensor handler. A new head is for `remember`."""
        headers, codec = call.lowered, self._codecs.get(call.dialect)
        if codec is None or "content-encoding" in headers or not (split := codec[0].split(call.content, headers)):
            return False
        head, id, data = split
        key = (
            head,
            call.dialect,
            call.route,
            call.verb,
            call.content_type,
            headers.get("accept"),
            JSON_LENGTH_HEADER in headers,
        )
        layout = self._layouts.get(key)
        if layout is None:
            return key not in self._layouts and _NewLayout(key, split)
        if len(call.content) > self._max_bytes or (arrays := layout.arrays(data)) is None:
            return False
        call.layout, call.reply_id, call.payload = layout, id or call.id, arrays
        call.row_count, call.key = layout.row_count, layout.key
        if not _UNUSUAL_HEADERS.isdisjoint(headers):
            _heed_unusual_headers(call)
        return True

    def remember(self, new: _NewLayout, call: WorkerCall) -> None:
        """`call` has been read in full, and is ready."""
        codec, options_class = self._codecs[call.dialect]
        layout = Layout(codec, call.request, call.row_count, call.key)
        is_usual = type(call.request.reply_options) is options_class
        is_fit = is_usual and layout.learn_inputs(new.split, call.payload, self._model.takes)
        if len(self._layouts) == _MOST_LAYOUTS:
            self._layouts.clear()
        self._layouts[new.key] = layout if is_fit else None

    def request(self, call: WorkerCall) -> Request | None:
        """None if it goes to the handler as with no envelope."""
        model = self._model
        if model.takes_rows and (call.dialect == PLAIN or call.route == WORKFLOW_ROUTE):
            return None
        is_form = call.content_type != JSON and call.content_type.lower().startswith(_FORM_TYPES)
        request = self._from_form(call) if is_form else self._from_body(call, call.content, call.lowered)
        if request is None:
            if not model.takes_rows:
                raise RequestError("the request is in no format that this model reads")
            return None
        if not _UNUSUAL_HEADERS.isdisjoint(call.lowered):
            _heed_unusual_headers(call)
        if self._context is not None:
            _show_sequence(call, request, self._context)
        if len(request.inputs) > 1:  # the codecs have checked each alone
            check_empty_shapes({name: tensor.shape for name, tensor in request.inputs.items()}, model.settings)
        if (model.takes.specs or model.takes.follows_pandas) and request.rows is None:
            inputs = conforming_inputs(request.inputs, model.takes)
            return request if inputs is request.inputs else request._replace(inputs=inputs)
        return request

    def _from_body(self, call: WorkerCall, content: Any, headers: dict[str, str]) -> Request | None:
        if type(content) not in (bytes, bytearray) or "content-encoding" in headers or len(content) > self._max_bytes:
            try:
                content = self._unpacked(content, headers)
            except RequestError as error:
                if self._passes_the_unreadable and not call.dialect and not isinstance(error, LimitError):
                    return None
                raise
        if self._parse_input is not None:
            return self._parse_input(_message(call, content, headers | call.route_headers))
        return detect.parse(_message(call, content, headers), self._model, self._dialect)

    def _unpacked(self, content: Any, headers: dict[str, str]) -> Any:
        if content is None:
            raise RequestError("the request has no body; over TorchServe's gRPC API, send it as the input named data")
        content = _as_sent(content, headers.get("content-type", ""))
        if isinstance(content, Decoded):
            length = headers.get("content-length", "")
            if length.isdecimal() and int(length) > self._max_bytes:
                raise LimitError(f"a body of {int(length):,} bytes", "max_request_bytes", self._max_bytes)
            if "content-encoding" not in headers:
                return content
        return decompressed(Message(content).body, headers.get("content-encoding"), self._max_bytes)

    def _from_form(self, call: WorkerCall) -> Request | None:
        is_multipart = call.content_type.lower().startswith(_MULTIPART)
        if is_multipart and (request := self._uploads(call)) is not None:
            return request
        if self._passes_the_unreadable and not call.dialect:
            return None
        if not is_multipart or [field[0] for field in call.form] not in (["body"], ["data"]):
            raise RequestError(
                "TorchServe read the body as a form, because of its Content-Type; "
                f"send the header Content-Type: {JSON}, or the type that the body has"
            )
        ((_, content_type, value),) = call.form
        return self._from_body(call, value, {**call.lowered, "content-type": content_type})

    def _uploads(self, call: WorkerCall) -> Request | None:
        form: dict[str, list[Message]] = {}
        for name, content_type, value in call.form:
            form.setdefault(name, []).append(Message(_as_sent(value, content_type), {"content-type": content_type}))
        size = sum(len(part.body) for parts in form.values() for part in parts)
        if size > self._max_bytes:
            raise LimitError(f"a form of {size:,} bytes", "max_request_bytes", self._max_bytes)
        request = None if self._parse_input else detect.parse_form(form, _message(call, b"", call.lowered), self._model)
        for name, parts in form.items() if request is None else ():
            if len(parts) > 1:
                raise RequestError(
                    f"the form has {len(parts)} fields named {quote(name)}, and this model's handler would see only "
                    "the last; send a request for each, or give them different names"
                )
        return request


def _heed_unusual_headers(call: WorkerCall) -> None:
    call.carry_trace_headers()
    # A caller's own `describe` would make BaseHandler describe itself to everyone in the run.
    call.get_request_properties().pop("describe", None)


def _message(call: WorkerCall, content: Any, headers: dict[str, str]) -> Message:
    return tuple.__new__(Message, (content, headers, call.id, call.verb, call.dialect, call.route))  # twice as quick


def _as_sent(value: Any, content_type: str) -> Any:
    """Undoes decode_input_request=true for text."""
    if type(value) is str and content_type.startswith("text"):
        return value.encode()
    return value if isinstance(value, (bytes, bytearray, Decoded)) else Decoded(value)


def _show_sequence(call: WorkerCall, request: Request, context: Any) -> None:
    """Makes TorchServe's sequence headers of Triton's parameters.

    A sequence's worker is picked before any envelope sees the body, so its id can only be checked here.
    """
    sent, id_header = call.get_request_properties(), context.header_key_sequence_id
    sequence_id = request.parameters.get("sequence_id")  # to Triton, 0 and "" are no id
    if sequence_id and str(sequence_id) != sent.get(id_header):
        raise RequestError(
            f"parameter sequence_id is {quote(sequence_id)}, but TorchServe tells sequences apart by a header; "
            f"send that id in the header {id_header} as well"
        )
    flags = {"sequence_start": context.header_key_sequence_start, "sequence_end": context.header_key_sequence_end}
    for name, header in flags.items():
        flag = request.parameters.get(name, False)
        if type(flag) is not bool:
            raise RequestError(f"parameter {name} must be true or false, not {quote(flag)}")
        if flag:
            sent[header] = "true"
