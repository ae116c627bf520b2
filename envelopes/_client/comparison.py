"""Posts one file to two servers, and tells where their answers differ.

An answer is read as plain JSON values, without what is bound to differ between two servers or two calls. Our own v2
codec would refuse, or tidy up, the very faults that a comparison should show.
"""

from __future__ import annotations

import contextlib
import csv
import enum
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import requests

from envelopes._client.input_files import media_type_of
from envelopes._client.transport import Transport, error_text, message_of
from envelopes._protocols import npy, v2
from envelopes._protocols.csv_format import is_number
from envelopes._protocols.streams import EVENT_STREAM
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._tensors.datatypes import DTYPES, FLOATS, python_values
from envelopes._tensors.errors import quote
from envelopes._tensors.json_writer import text_or_base64
from envelopes._tensors.media import JSON_LINES_TYPES, NPZ
from envelopes._tensors.messages import Message
from envelopes._tensors.tensor import Tensor
from envelopes._tensors.values import NUMBERS

TOLERANCE = 1e-5

_SHOWN_DIFFERENCES = 10
# Any other error that both give, such as a 404 or a 401, says nothing about the two models.
_REFUSALS_OF_THE_FILE = (400, 406, 413, 415, 422)
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)
_CODE = re.compile(r"[+-]?0\d")
_ID_KEYS = ("id", "request_id", "requestId")
_V2_NAMES = ("model_name", "model_version")
_OPENAI_STAMPS = ("model", "created", "system_fingerprint")
_HOW_IT_TRAVELLED = ("content_type", "binary_data_size")
_SHOWN_BEFORE = 20  # characters, before the place where two long texts part
_SHORT_TEXT = 60


class Server(NamedTuple):
    transport: Transport
    headers: Mapping[str, str]  # the user's, which the transport sends

    def post(self, body: bytes, media_type: str) -> requests.Response:
        return self.transport.send("", body, {"content-type": self.headers.get("content-type", media_type)})


class Difference(NamedTuple):
    text: str
    gap: float = 0  # between numbers


class Verdict(enum.Enum):
    SAME = "same"
    DIFFERENT = "different"
    REFUSED = "refused by both"
    EMPTY = "empty on both"
    FAILED = "failed on both"


def compare_file(path: Path, a: Server, b: Server, tolerance: float) -> tuple[Verdict, list[str]]:
    """Two errors are compared by their status alone, since no two servers word them alike."""
    body = path.read_bytes()
    answers = [server.post(body, media_type_of(path.name, body)) for server in (a, b)]
    status, other_status = (answer.status_code for answer in answers)
    errors = [
        f"{side} answered {answer.status_code}: {error_text(answer)}"
        for side, answer in zip("AB", answers)
        if answer.status_code >= 300
    ]
    if status != other_status:
        return Verdict.DIFFERENT, [f"status: A has {status}, B has {other_status}", *errors]
    if errors:
        return Verdict.REFUSED if status in _REFUSALS_OF_THE_FILE else Verdict.FAILED, errors
    content, other = (content_of(message_of(answer, answer.content), body) for answer in answers)
    found = differences(content, other, tolerance)
    shown = [one.text for one in islice(found, _SHOWN_DIFFERENCES)]
    if more := sum(1 for _ in found):
        shown.append(f"and {more:,} more")
    if shown:
        return Verdict.DIFFERENT, shown
    last = (
        content[-1]
        if isinstance(content, list) and content and answers[0].content.startswith((b"data:", b"event:"))
        else content
    )
    is_page = all(answer.headers.get("content-type", "").startswith("text/html") for answer in answers)
    if is_page or (isinstance(last, dict) and last.get("error")):  # a proxy's login, or a stream that broke
        return Verdict.FAILED, [f"both answered {status} with {quote(last)}"]
    return Verdict.SAME if _holds_a_value(content) else Verdict.EMPTY, []


def _holds_a_value(content: Any) -> bool:
    if isinstance(content, dict):
        return any(map(_holds_a_value, [content["outputs"]] if "outputs" in content else content.values()))
    return any(map(_holds_a_value, content)) if isinstance(content, list) else content not in (None, b"")


def content_of(answer: Message, request_body: bytes) -> Any:
    """The body's bytes, if it is in no format that is known, or is not what it claims to be."""
    body, media_type = bytes(answer.body), answer.media_type
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if JSON_LENGTH_HEADER in answer.headers or media_type == SAGEMAKER_BINARY:
            found = v2.read_response(answer)
            entries = [{"name": name, **entry_of(tensor)} for name, tensor in found.outputs.items()]
            return _steady({"id": found.id, "outputs": entries, "parameters": found.outputs.parameters}, request_body)
        if body.startswith(npy.NPY_MAGIC):
            return entry_of(npy.read_npy("", body, UNLIMITED))
        if media_type == NPZ:
            return {name: entry_of(tensor) for name, tensor in npy.read_npz(body, UNLIMITED).items()}
        if media_type == "text/csv":
            return [list(map(_cell, row)) for row in csv.reader(io.StringIO(body.decode(), newline=""))]
        if media_type in JSON_LINES_TYPES:
            return [json.loads(line) for line in body.splitlines() if line.strip()]
        if media_type == EVENT_STREAM:
            events = [line[len(b"data:") :].strip() for line in body.splitlines() if line.startswith(b"data:")]
            return [content_of(Message(event), request_body) for event in events]
        return _steady(json.loads(body), request_body)
    return body


def _steady(document: Any, request_body: bytes) -> Any:
    """An id is the server's own unless the request holds it. Outside a protocol's reply it must also look made up."""
    if not isinstance(document, dict):
        return document
    entries = document.get("outputs")
    is_v2 = isinstance(entries, list) and all(isinstance(one, dict) and {"name", "data"} <= {*one} for one in entries)
    is_openai = "object" in document and not {"choices", "data"}.isdisjoint(document)
    steady = dict(document)
    for key in _ID_KEYS:
        value = steady.get(key)
        is_id = isinstance(value, str) and (is_v2 or is_openai or _UUID.fullmatch(value))
        if is_id and not _is_in(request_body, value):
            del steady[key]
    if is_v2 and len({str(one["name"]) for one in steady["outputs"]}) == len(steady["outputs"]):
        outputs = {str(one["name"]): _steady_entry(one) for one in steady["outputs"]}
        return {**_without(steady, _V2_NAMES), "outputs": outputs}
    return _without(steady, _OPENAI_STAMPS) if is_openai else steady


def _is_in(body: bytes, text: Any) -> bool:
    return any(json.dumps(text, ensure_ascii=way).encode(errors="replace") in body for way in (True, False))


def _steady_entry(entry: dict[str, Any]) -> dict[str, Any]:
    data = _flat(entry["data"])
    if str(entry.get("datatype")) in FLOATS:
        data = [float("nan") if value is None else value for value in data]
    parameters = entry.get("parameters")
    if isinstance(parameters, dict):
        if parameters.get("content_type") == "base64":
            data = [{"b64": value} for value in data]
        parameters = _without(parameters, _HOW_IT_TRAVELLED)
    return {**_without({**entry, "parameters": parameters}, ("name",)), "data": data}


def _without(document: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Also without the optional fields that some servers write as null or empty."""
    return {key: value for key, value in document.items() if key not in keys and value not in (None, {})}


def _flat(data: Any) -> list[Any]:
    values = data if isinstance(data, list) else [data]
    while values and all(isinstance(item, list) for item in values):
        values = [value for item in values for value in item]
    return values


def entry_of(tensor: Tensor) -> dict[str, Any]:
    flat = tensor.numpy().ravel()
    data = list(map(text_or_base64, flat)) if flat.dtype == DTYPES["BYTES"] else python_values(flat)
    return {"datatype": tensor.datatype, "shape": list(tensor.shape), "data": data}


def _cell(text: str) -> Any:
    if not is_number(text) or _CODE.match(text):
        return text
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def differences(a: Any, b: Any, tolerance: float, path: str = "") -> Iterator[Difference]:
    """Floats may be `tolerance` apart. Integers, which may be classes or ids, must be equal."""
    where = path or "the body"
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            inner = f"{path}.{key}" if path else str(key)
            if key not in a or key not in b:
                yield Difference(
                    f"{inner}: only in {'A' if key in a else 'B'}, as {quote(a[key] if key in a else b[key])}"
                )
            elif key == "shape" and a[key] != b[key]:
                yield Difference(f"{inner}: {_versus(a[key], b[key])}")
            else:
                yield from differences(a[key], b[key], tolerance, inner)
    elif isinstance(a, list) and isinstance(b, list):
        yield from _list_differences(a, b, tolerance, path)
    elif type(a) in NUMBERS and type(b) in NUMBERS:
        if gap := _gap(a, b, tolerance):
            yield Difference(f"{where}: {_versus(a, b)}", gap)
    elif type(a) is not type(b):
        yield Difference(f"{where}: {_versus(a, b)}")
    elif a != b:
        documents = _document(a), _document(b)
        if None not in documents:  # JSON text in a BYTES element, whose floats get the tolerance too
            yield from differences(*documents, tolerance, path)
        else:
            yield Difference(f"{where}: {_text_difference(a, b) if isinstance(a, (str, bytes)) else _versus(a, b)}")


def _list_differences(a: list[Any], b: list[Any], tolerance: float, path: str) -> Iterator[Difference]:
    where = path or "the body"
    (shape, values), (other_shape, others) = _as_grid(a), _as_grid(b)
    if shape != other_shape and (len(a) != len(b) or _are_numbers(values + others)):
        yield Difference(f"{where}: shape {_versus(shape, other_shape)}")
    elif _are_numbers(values + others):
        gaps = {at: gap for at, (x, y) in enumerate(zip(values, others)) if x != y and (gap := _gap(x, y, tolerance))}
        if gaps:
            worst = max(gaps, key=gaps.__getitem__)
            place = "".join(f"[{index}]" for index in np.unravel_index(worst, shape))
            yield Difference(
                f"{where}: {len(gaps):,} of {len(values):,} values differ, by up to {gaps[worst]:.3g}; "
                f"at {place}, {_versus(values[worst], others[worst])}",
                max(filter(math.isfinite, gaps.values()), default=math.inf),
            )
    else:
        for index, (x, y) in enumerate(zip(a, b)):
            yield from differences(x, y, tolerance, f"{path}[{index}]")


def _as_grid(values: list[Any]) -> tuple[list[int], list[Any]]:
    """The shape as far as the nesting is even, and what lies at that depth."""
    shape = [len(values)]
    while values and all(type(item) is list and len(item) == len(values[0]) for item in values):
        shape.append(len(values[0]))
        values = [value for item in values for value in item]
    return shape, values


def _are_numbers(values: list[Any]) -> bool:
    return NUMBERS.issuperset(map(type, values))


def _gap(a: float, b: float, tolerance: float) -> float:
    """How far apart two numbers are; 0 if they count as the same."""
    if a == b or (a != a and b != b):
        return 0
    try:
        gap = float(abs(a - b))
    except OverflowError:
        return math.inf
    if type(a) is int and type(b) is int:
        return gap
    if gap == 0:
        return 0 if tolerance >= 1 else 1  # an integer that is too long for a float to equal
    if not math.isfinite(gap):
        return math.inf
    if gap <= tolerance:
        return 0
    is_within_fp32 = gap <= abs(a) * 2**-23 + 2**-149  # which spares most pairs the slow test
    return 0 if is_within_fp32 and (_is_short_for(a, b) or _is_short_for(b, a)) else gap


def _is_short_for(short: float, long: float) -> bool:
    """Servers write one FP32 as 1234.5677 or as 1234.5677490234375."""
    with np.errstate(over="ignore"):
        single = np.float32(long)
    return type(short) is type(long) and float(single) == long and float(str(single)) == short


def _document(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _text_difference(a: Any, b: Any) -> str:
    start = next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b))) - _SHOWN_BEFORE
    if start <= 0 or max(len(a), len(b)) <= _SHORT_TEXT:
        return _versus(a, b)
    return f"from position {start:,}, {_versus(a[start : start + _SHORT_TEXT], b[start : start + _SHORT_TEXT])}"


def _versus(a: Any, b: Any) -> str:
    return f"A has {_shown(a)}, B has {_shown(b)}"


def _shown(value: Any) -> str:
    return quote(value).removeprefix("b") if isinstance(value, bytes) else quote(value)
