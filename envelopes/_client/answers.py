"""Reads a model's answer, whole or as a stream.

A tensor handler's stream is server-sent events, each a v2 response or an error. A row handler's has no framing: its
raw chunks are followed by one last body, which is the handler's result as v2, or an error. The status has long gone
out by then, and a proxy may have merged or cut the chunks, so that body is known by how it starts and by being last.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import requests

from envelopes._client.errors import ClientError
from envelopes._client.transport import message_of
from envelopes._protocols import v2
from envelopes._protocols.streams import EVENT_STREAM
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import Message
from envelopes._tensors.tensor import Outputs, Tensor

_START_OF_LAST_BODY = re.compile(
    rb'\{"error": "|\{\s*"code": \d+,\s*"type":|\{"id":"(?:[^"\\]|\\.){0,256}","model_name":'
)


def read_outputs(message: Message, model: str) -> Outputs[Tensor]:
    try:
        return v2.read_response(message).outputs
    except RequestError as error:
        raise ClientError(200, f"the answer of {model!r} is not KServe v2: {error}") from None


def arrays_of(outputs: Outputs[Tensor]) -> Outputs[Array]:
    return Outputs({name: tensor.numpy() for name, tensor in outputs.items()}, outputs.parameters)


def read_stream(response: requests.Response, chunks: Iterator[bytes], model: str) -> Generator[Any, None, None]:
    with response:
        if response.headers.get("content-type", "").lower().startswith(EVENT_STREAM):
            yield from _event_pieces(chunks, model)
        elif "content-length" in response.headers:
            yield arrays_of(read_outputs(message_of(response, b"".join(chunks)), model))
        else:
            yield from _raw_pieces(chunks, model)


def _event_pieces(chunks: Iterable[bytes], model: str) -> Iterator[Any]:
    lines: list[bytes] = []
    for line in _lines(chunks):
        if line:
            lines.append(line)
            continue
        data = [one[len(b"data:") :].removeprefix(b" ") for one in lines if one.startswith(b"data:")]
        lines.clear()
        if data:
            yield _piece(b"\n".join(data), model)
    if rest := b"\n".join(line for line in lines if not line.startswith(b":")):
        if not _START_OF_LAST_BODY.match(rest):
            raise ClientError(None, f"the stream of {model!r} ended in the middle of an event: {quote(rest)}")
        yield as_last_chunk(_piece(rest, model))


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    line = bytearray()
    for chunk in chunks:
        *ends, start = chunk.split(b"\n")
        for end in ends:
            yield bytes(line + end).removesuffix(b"\r")
            line.clear()
        line += start
    if line:
        yield bytes(line)


def _raw_pieces(chunks: Iterable[bytes], model: str) -> Iterator[Any]:
    held = bytearray()  # what may be the last body
    has_chunks = False
    try:
        for chunk in chunks:
            starts = [match.start() for match in _START_OF_LAST_BODY.finditer(chunk)]
            if held and not starts and _document(held) is None:
                held += chunk
                continue
            cut = starts[-1] if starts else len(chunk)
            for raw in filter(None, (bytes(held), chunk[:cut])):
                has_chunks = True
                yield raw
            held = bytearray(chunk[cut:])
    except ClientError:
        _piece(bytes(held), model)  # our gateway hangs up after an error, which this raises
        raise
    if held:
        piece = _piece(bytes(held), model)
        yield as_last_chunk(piece) if has_chunks else piece


def as_last_chunk(piece: Any) -> Any:
    """By TorchServe's convention, the text that a streaming row handler returns is its last chunk."""
    arrays = list(piece.values()) if isinstance(piece, Outputs) else []
    return arrays[0].item() if len(arrays) == 1 and arrays[0].dtype == object and arrays[0].size == 1 else piece


def _piece(body: bytes, model: str) -> Any:
    """Outputs; or `body` itself, if it is a handler's own."""
    document = _document(body) or {}
    if "outputs" in document:
        return arrays_of(read_outputs(Message(bytearray(body)), model))
    if document.keys() == {"code", "type", "message"}:  # TorchServe's own
        document = {"error": document["message"], "status": document["code"]}
    if document.get("error") and document.keys() <= {"error", "status"}:
        status = document.get("status")
        raise ClientError(status if type(status) is int else 500, str(document["error"]))
    return body


def _document(body: bytes | bytearray) -> dict[str, Any] | None:
    try:
        document = json.loads(body) if body[-16:].rstrip().endswith(b"}") else None
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
