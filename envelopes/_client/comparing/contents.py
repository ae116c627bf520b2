"""An answer of any server as plain JSON values, without what is bound to differ between two servers or two calls.

JSON is not read with our own v2 codec. That would refuse, or tidy up, the very faults that a comparison should show.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
import re
from typing import Any

from envelopes._protocols import npy, v2
from envelopes._protocols.csv_cells import is_number
from envelopes._protocols.streams import EVENT_STREAM
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._protocols.v2_tensors import UNLIMITED
from envelopes._tensors.datatypes import DTYPES, FLOATS, python_values
from envelopes._tensors.json_writer import text_or_base64
from envelopes._tensors.media import JSON_LINES_TYPES, NPZ
from envelopes._tensors.messages import Message
from envelopes._tensors.tensor import Tensor

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)
_CODE = re.compile(r"[+-]?0\d")
_ID_KEYS = ("id", "request_id", "requestId")
_V2_NAMES = ("model_name", "model_version")
_OPENAI_STAMPS = ("model", "created", "system_fingerprint")
_HOW_IT_TRAVELLED = ("content_type", "binary_data_size")


def content_of(answer: Message, request_body: bytes) -> Any:
    """The body's bytes, if it is in no format that is known, or is not what it claims to be."""
    body, media_type = bytes(answer.body), answer.media_type
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if JSON_LENGTH_HEADER in answer.headers or media_type == SAGEMAKER_BINARY:
            found = v2.read_response(answer)
            entries = [{"name": name, **_entry(tensor)} for name, tensor in found.outputs.items()]
            return _steady({"id": found.id, "outputs": entries, "parameters": found.outputs.parameters}, request_body)
        if body.startswith(npy.NPY_MAGIC):
            return _entry(npy.read_npy("", body, UNLIMITED))
        if media_type == NPZ:
            return {name: _entry(tensor) for name, tensor in npy.read_npz(body, UNLIMITED).items()}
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


def _entry(tensor: Tensor) -> dict[str, Any]:
    flat = tensor.numpy().ravel()
    data = list(map(text_or_base64, flat)) if flat.dtype == DTYPES["BYTES"] else python_values(flat)
    return {"datatype": tensor.datatype, "shape": list(tensor.shape), "data": data}


def _cell(text: str) -> Any:
    if not is_number(text) or _CODE.match(text):
        return text
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)
