"""Rewrites sagemaker_sdk.json: what the SageMaker SDK's serializers write, and what its deserializers make of replies.

The SDK is too heavy for every test run. With `pip install "sagemaker<3"`, run this from the project's root:

    PYTHONPATH=tests python tests/dialects/record_sagemaker_sdk.py
"""

import base64
import io
import json
import os
from pathlib import Path

import numpy as np
import torch
from support.wire import echo_for

MATRIX = np.array([[1.5, 2], [3, -4]], "float32")


def text(body):
    return base64.b64encode(body.encode() if isinstance(body, str) else body).decode()


def record():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    import sagemaker
    from sagemaker import base_deserializers as readers
    from sagemaker import base_serializers as writers

    written = [
        (writers.NumpySerializer(), MATRIX, MATRIX.tolist()),
        (writers.NumpySerializer(), ["a", "é"], ["a", "é"]),
        (writers.TorchTensorSerializer(), torch.from_numpy(MATRIX), MATRIX.tolist()),
        (writers.CSVSerializer(), MATRIX, MATRIX.tolist()),
        (writers.CSVSerializer(), [1, 2, 3], [[1, 2, 3]]),
        (writers.CSVSerializer(), [["a,b", "c"], ["d", "e"]], [["a,b", "c"], ["d", "e"]]),
        (writers.JSONSerializer(), MATRIX, MATRIX.tolist()),
        (writers.JSONSerializer(), {"a": MATRIX, "b": [1]}, {"a": MATRIX.tolist(), "b": [1]}),
        (writers.JSONLinesSerializer(), MATRIX.tolist(), MATRIX.tolist()),
        (writers.JSONLinesSerializer(), [{"a": 1, "b": "x"}], {"a": [1], "b": ["x"]}),
        (writers.StringSerializer(), "héllo", ["héllo"]),
        (writers.IdentitySerializer(), b"\xff\0", [{"b64": "/wA="}]),
        (writers.DataSerializer(), b"\xff\0", [{"b64": "/wA="}]),
    ]
    read = [
        (readers.NumpyDeserializer(allow_pickle=False), MATRIX.tolist(), np.ndarray.tolist),
        (readers.NumpyDeserializer(accept="text/csv"), MATRIX.tolist(), np.ndarray.tolist),
        (readers.NumpyDeserializer(accept="application/json"), MATRIX.tolist(), np.ndarray.tolist),
        (readers.NumpyDeserializer(accept="application/x-npz"), {"a": [1]}, lambda npz: {"a": npz["a"].tolist()}),
        (readers.TorchTensorDeserializer(), MATRIX.tolist(), torch.Tensor.tolist),
        (readers.CSVDeserializer(), [["é,", "b"]], list),
        (readers.JSONDeserializer(), {"a": [1], "b": ["é"]}, dict),
        (readers.JSONLinesDeserializer(), MATRIX.tolist(), list),
        (readers.PandasDeserializer(), {"a": [1], "b": ["é"]}, lambda table: table.to_dict("list")),
        (
            readers.PandasDeserializer(accept="application/json"),
            {"a": [1], "b": ["é"]},
            lambda table: table.to_dict("list"),
        ),
        (readers.StringDeserializer(accept="text/plain"), ["héllo"], lambda string: [string]),
        (readers.BytesDeserializer(accept="application/octet-stream"), ["raw"], lambda raw: [raw.decode()]),
    ]
    requests = [
        {
            "by": type(writer).__name__,
            "type": writer.CONTENT_TYPE,
            "body": text(writer.serialize(value)),
            "means": means,
        }
        for writer, value, means in written
    ]
    replies = []
    for reader, value, as_json in read:
        accept = ", ".join(reader.ACCEPT)
        reply = echo_for(value).send(value, {"Accept": accept})
        media_type = reply.headers["content-type"]
        understood = as_json(reader.deserialize(io.BytesIO(reply.body), media_type))
        assert understood == value, (reader, understood)
        replies.append(
            {
                "by": type(reader).__name__,
                "accept": accept,
                "value": value,
                "type": media_type,
                "body": text(reply.body),
            }
        )
    return {"sdk": sagemaker.__version__, "requests": requests, "replies": replies}


if __name__ == "__main__":
    Path(__file__).with_name("sagemaker_sdk.json").write_text(json.dumps(record(), indent=1) + "\n")
