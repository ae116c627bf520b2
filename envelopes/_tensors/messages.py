"""The immutable values that pass between TorchServe, a dialect and the batcher."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Union

from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.tensor import NO_PARAMETERS, Parameters, Tensor

Body = Union[bytes, bytearray]

EMPTY: Mapping[str, Any] = MappingProxyType({})
JSON = "application/json"
OCTET_STREAM = "application/octet-stream"
JSON_HEADERS: Mapping[str, str] = MappingProxyType({"content-type": JSON})
TRACE_HEADERS = ("traceparent", "tracestate", "x-request-id")
# What v2's clients say to the server, and not to the model.
_PROTOCOL_PARAMETERS = frozenset(
    {"priority", "timeout", "binary_data_output", "content_type", "triton_enable_empty_final_response"}
    | {"sequence_id", "sequence_start", "sequence_end"}
)


class Decoded(NamedTuple):
    """A JSON body that TorchServe has parsed already, as it does under `decode_input_request=true`."""

    document: Any


class Message(NamedTuple):
    """One HTTP request, decompressed. Header names are in lower case."""

    content: Body | Decoded
    headers: Mapping[str, str] = EMPTY
    id: str = ""
    # Those of its `Call`.
    verb: str = "predict"
    dialect: str = ""
    route: str = ""

    @property
    def body(self) -> Body:
        content = self.content
        return json.dumps(content.document).encode() if isinstance(content, Decoded) else content

    @property
    def media_type(self) -> str:
        """The Content-Type in lower case, without its parameters; empty if there is none."""
        content_type = self.headers.get("content-type", "")
        return content_type if content_type == JSON else content_type.partition(";")[0].strip().lower()

    def json(self) -> Any:
        """The body as `json.loads` reads it. Anything else is a `RequestError`."""
        content = self.content
        return content.document if isinstance(content, Decoded) else read_json(content)


class Request(NamedTuple):
    """What a dialect found in a message.

    `inputs` are tensors by name. For a row handler, `rows` may hold ready-made rows instead; the results then reach
    `format_output` as one tensor of JSON texts. `row_fields` adds keys to the rows of an input. `reply_options` is
    the dialect's own: whatever `format_output` must remember about this request.
    """

    inputs: Mapping[str, Tensor] = EMPTY
    parameters: Parameters = NO_PARAMETERS
    reply_options: Any = None
    row_fields: Mapping[str, Mapping[str, Any]] = EMPTY
    rows: Sequence[Any] | None = None


class Reply(NamedTuple):
    """One HTTP response. Header names are in lower case."""

    body: bytes
    headers: Mapping[str, str] = JSON_HEADERS
    status: int = 200

    def json(self) -> Any:
        return json.loads(self.body)


def check_parameter_names(parameters: Mapping[str, Any], taken: Collection[str] = ()) -> None:
    for name, value in parameters.items():
        if value is not None and name not in taken and name not in _PROTOCOL_PARAMETERS:
            takes = ", ".join(taken) or "none"
            raise RequestError(f"parameter {quote(name)} is not supported by this model; it takes {takes}")


def error_reply(status: int, message: str) -> Reply:
    # The standard library escapes the lone surrogates that a quoted request may hold; orjson refuses them.
    return Reply(json.dumps({"error": message}).encode(), JSON_HEADERS, status)


def error_text(status: int, body: bytes) -> str:
    """The message in an error body: ours, OpenAI's or TorchServe's."""
    try:
        document = json.loads(body)
        error = document.get("error") or document
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, AttributeError, RecursionError):
        return " ".join(body[:500].decode(errors="replace").split()) or f"the model answered with status {status}"
