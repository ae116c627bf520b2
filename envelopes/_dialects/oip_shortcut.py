"""The commonest v2 request, read and answered in few steps: a small body of flat lists of numbers, and nothing else.

Such requests are bound by the count of Python calls. Whatever these functions decline goes the long way, through
`oip`, which alone words errors; what they accept, they read and write exactly as `oip` does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envelopes._core.datatypes import Array
from envelopes._core.json_writer import write_json
from envelopes._core.values import flat_numbers
from envelopes._dialects.model import Model

# An output of a call: its name, its datatype, the shape of one row, and all its rows, each flat.
Column = tuple[str, str, tuple[int, ...], Array]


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


def write(request_id: str, columns: Sequence[Column], start: int, end: int, model: Model) -> bytes:
    """The response that holds rows `start` to `end` of each column."""
    outputs = []
    for name, datatype, row_shape, rows in columns:
        data = rows[start] if end - start == 1 else rows[start:end].ravel()
        outputs.append({"name": name, "shape": (end - start, *row_shape), "datatype": datatype, "data": data})
    return write_json({"id": request_id, "model_name": model.name, "model_version": model.version, "outputs": outputs})
