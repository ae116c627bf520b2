"""The commonest v2 request, read and answered in few steps: a small body of flat lists of numbers, and nothing else.

Such requests are bound by the count of Python calls. Whatever these functions decline goes the long way, through
`oip`, which alone words errors; what they accept, they read and write exactly as `oip` does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from envelopes._core.datatypes import Array
from envelopes._core.json_writer import write_json
from envelopes._core.values import flat_numbers
from envelopes._dialects.model import Model

Output = tuple[str, str, Array]  # its name, its datatype and all the rows of a call


def read(document: Any) -> tuple[str, dict[str, Array], tuple[Any, ...]] | None:
    """The request's id, its inputs, and their names, datatypes and shapes."""
    arrays = {}
    layout: tuple[Any, ...] = ()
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
    return request_id, arrays, layout  # type: ignore[return-value]


def write(ids: Sequence[str], sizes: Sequence[int], outputs: Sequence[Output], model: Model) -> list[bytes]:
    """A response for each request of a call. Request i has the next `sizes[i]` rows of each output."""
    columns = [_entries(*output, sizes) for output in outputs]
    entries = columns[0] if len(columns) == 1 else map(b",".join, zip(*columns))
    names = write_json({"model_name": model.name, "model_version": model.version})[1:-1]
    return [b'{"id":%b,%b,"outputs":[%b]}' % (write_json(id), names, one) for id, one in zip(ids, entries)]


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
