"""v2 with the envelope's libraries and nothing else: no checks, no batching, one FP32 input."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import orjson
import simdjson

_parser = simdjson.Parser()


def echo(rows: Any, context: Any) -> Any:
    return rows and [_answer(row["body"], context, index, lambda x: x) for index, row in enumerate(rows)]


def mean(rows: Any, context: Any) -> Any:
    return rows and [_answer(row["body"], context, index, lambda x: x.mean((-2, -1))) for index, row in enumerate(rows)]


def _answer(body: bytearray, context: Any, index: int, predict: Callable[[Any], Any]) -> bytes:
    length = int(context.get_request_header(index, "Inference-Header-Content-Length") or 0)
    document = _parser.parse(body[:length] if length else body)
    if "instances" in document:
        x = _floats(document["instances"]).reshape(1, 3, 224, 224)
        return orjson.dumps({"predictions": predict(x)}, option=orjson.OPT_SERIALIZE_NUMPY)
    tensor = document["inputs"][0]
    x = np.frombuffer(body, "float32", offset=length) if length else _floats(tensor["data"])
    y = predict(x.reshape(tensor["shape"].as_list()))
    output = {"name": "y", "shape": y.shape, "datatype": "FP32", "data": y.ravel()}
    return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


def _floats(array: Any) -> Any:
    return np.frombuffer(array.as_buffer(of_type="d")).astype("float32")
