"""The program that compares a shadow's answers with the callers', by the rules of `envelopes compare`."""

from __future__ import annotations

import contextlib
import json
import marshal
import math
import os
import resource
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from envelopes._client.comparison import TOLERANCE, content_of, differences, entry_of
from envelopes._protocols import tfserving_grpc, v2_grpc
from envelopes._protocols.protobuf import messages, parsed
from envelopes._protocols.streams import V2_PIECES, read_pieces
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._tensors.errors import EnvelopeError
from envelopes._tensors.json_writer import text_or_base64
from envelopes._tensors.messages import Message
from envelopes._tensors.raw import read_raw
from envelopes._tensors.tensor import trusted_tensor

_MOST_BYTES = 1 << 30


def compare(dialect: str, *answers: tuple[Mapping[str, str], list[bytes]]) -> tuple[bool, float]:
    """Whether two answers differ, and the largest finite gap between their numbers."""
    differs, largest = False, 0.0
    first, second = (_content(dialect, *answer) for answer in answers)
    for difference in differences(first, second, TOLERANCE):
        differs, largest = True, max(largest, difference.gap if math.isfinite(difference.gap) else 0)
    return differs, largest


def _content(dialect: str, headers: Mapping[str, str], pieces: list[bytes]) -> Any:
    answer = Message(b"".join(pieces), headers)
    with contextlib.suppress(EnvelopeError, ValueError, LookupError):
        if answer.media_type == v2_grpc.MEDIA_TYPE:
            read = _predict_response if dialect == tfserving_grpc.NAME else _infer_response
            return [dict(read(piece)) for piece in pieces]
        if answer.media_type == V2_PIECES:
            return [content_of(piece, b"") for piece in read_pieces(bytes(answer.body))]
    return content_of(answer, b"")


def _predict_response(body: bytes) -> Iterator[tuple[str, Any]]:
    for tensor in tfserving_grpc.read_inputs(parsed(messages().PredictResponse, body).outputs, UNLIMITED):
        yield tensor.name, entry_of(tensor)


def _infer_response(body: bytes) -> Iterator[tuple[str, Any]]:
    response = parsed(messages().ModelInferResponse, body)
    yield "", _parameters(response)
    for position, output in enumerate(response.outputs):
        if response.raw_output_contents:
            array = read_raw(bytearray(response.raw_output_contents[position]), output.datatype, sys.maxsize)
            data = entry_of(trusted_tensor(output.name, array, output.datatype))["data"]
        else:
            values = [value for _, field in output.contents.ListFields() for value in field]
            data = list(map(text_or_base64, values)) if output.datatype == "BYTES" else values
        yield (
            output.name,
            {"datatype": output.datatype, "shape": list(output.shape), "data": data, "": _parameters(output)},
        )


def _parameters(message: Any) -> dict[str, Any]:
    return {name: [value for _, value in one.ListFields()] for name, one in message.parameters.items()}


def _serve() -> None:
    """It yields the processor to the workers. Out of memory, it ends, and the server counts that pair as dropped."""
    os.nice(10)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # all but Linux
        Path("/proc/self/oom_score_adj").write_text("1000")
        limit = psutil.Process().memory_info().data + _MOST_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    pipe = sys.stdin.buffer
    with contextlib.suppress(EOFError, BrokenPipeError, MemoryError):
        while True:
            dialect, sides = marshal.load(pipe)
            verdict = compare(dialect, *((headers, list(map(pipe.read, sizes))) for headers, sizes in sides))
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve()
