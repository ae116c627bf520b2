"""The commonest v2 requests, read and answered in few steps: small bodies of numbers, as flat lists or in binary.

Such requests are bound by the count of Python calls. Whatever these functions decline goes the long way, through
`oip`, which alone words errors; what they accept, they read and write exactly as `oip` does.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import orjson

from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import write_frame
from envelopes._tensors.datatypes import DTYPES, Array
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import Body, Reply
from envelopes._tensors.values import flat_numbers

Output = tuple[str, str, Array]  # its name, its datatype and all the rows of a call
Layout = tuple[Hashable, ...]  # each input's name, datatype and shape, and last, whatever else the request says
Found = tuple[str, dict[str, Array], Layout]  # the request's id, its inputs and its layout


def read(document: Any) -> Found | None:
    arrays = {}
    layout: Layout = ()
    try:
        entries, request_id = document["inputs"], ""
        if len(document) > 1:
            request_id = document["id"]
            if len(document) > 2 or type(request_id) is not str:
                return None
        for entry in entries:
            name, datatype, data, shape = entry["name"], entry["datatype"], entry["data"], entry["shape"]
            if len(entry) > 4 or type(name) is not str or type(data) is not list or type(shape) is not list:
                return None
            arrays[name] = array = flat_numbers(data, shape, datatype)
            if array is None:
                return None
            layout += (name, datatype, array.shape)
    except (LookupError, TypeError):
        return None
    return request_id, arrays, (*layout, None)  # type: ignore[return-value]


def read_binary(body: Body, json_length: str) -> Found | None:
    """Raises `LookupError`, `TypeError` or `ValueError` for some of what it declines."""
    if not (json_length.isascii() and json_length.isdigit()):
        return None
    start = int(json_length)
    document = orjson.loads(body[:start])
    request_id = document.pop("id", "") if type(document) is dict else None
    if type(request_id) is not str:
        return None
    layout, places, size = _binary_layout(orjson.dumps(document))
    if start + size != len(body):
        return None
    arrays = {name: np.ndarray(shape, dtype, body, start + offset) for name, shape, dtype, offset in places}
    return request_id, arrays, layout


@lru_cache(maxsize=256)
def _binary_layout(text: bytes) -> tuple[Layout, list[tuple[Any, ...]], int]:
    """With each input's place in the binary section, and that section's size."""
    document = orjson.loads(text)
    if set(document.get("parameters", ())) - {"binary_data_output"}:
        raise ValueError("the handler must see the parameters")
    layout: Layout = ()
    places, offset = [], 0
    for entry in document["inputs"]:
        name, datatype, shape = entry["name"], entry["datatype"], tuple(entry["shape"])
        if datatype in ("BOOL", "BYTES") or not all(type(size) is int and size > 0 for size in shape):
            raise ValueError("the data must be checked")
        size = math.prod(shape) * DTYPES[datatype].itemsize
        if entry["parameters"] != {"binary_data_size": size}:
            raise ValueError("the input is not simply binary")
        layout += (name, datatype, shape)
        places.append((name, shape, DTYPES[datatype], offset))
        offset += size
    return (*layout, text), places, offset


def write(ids: Sequence[str], sizes: Sequence[int], outputs: Sequence[Output], model: Model) -> list[bytes]:
    """A response for each request of a call. Request i has the next `sizes[i]` rows of each output."""
    columns = [_entries(*output, sizes) for output in outputs]
    entries = columns[0] if len(columns) == 1 else map(b",".join, zip(*columns))
    names = write_json({"model_name": model.name, "model_version": model.version})[1:-1]
    return [b'{"id":%b,%b,"outputs":[%b]}' % (write_json(id), names, one) for id, one in zip(ids, entries)]


def write_binary(ids: Sequence[str], sizes: Sequence[int], outputs: Sequence[Output], model: Model) -> list[Reply]:
    """As `write`, with every output in binary."""
    replies = []
    for id, size, end in zip(ids, sizes, accumulate(sizes)):
        entries, section = [], []
        for name, datatype, array in outputs:
            rows = array[end - size : end]
            parameters = {"binary_data_size": rows.nbytes}
            entries.append({"name": name, "shape": rows.shape, "datatype": datatype, "parameters": parameters})
            section.append(rows.tobytes())
        document = {"id": id, "model_name": model.name, "model_version": model.version, "outputs": entries}
        replies.append(Reply(*write_frame(document, section)))
    return replies


def _entries(name: str, datatype: str, array: Array, sizes: Sequence[int]) -> list[bytes]:
    array = np.ascontiguousarray(array)
    openings = {
        size: write_json({"name": name, "shape": (size, *array.shape[1:]), "datatype": datatype})[:-1]
        for size in set(sizes)
    }
    if len(openings) == 1:
        texts = write_json(array.reshape(len(sizes), -1))[2:-2].split(b"],[")
    else:
        texts = [write_json(array[end - size : end].ravel())[1:-1] for size, end in zip(sizes, accumulate(sizes))]
    return [b'%b,"data":[%b]}' % (openings[size], text) for size, text in zip(sizes, texts)]
