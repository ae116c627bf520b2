"""Fuzzes every parser with atheris: no crash, no hang, no 500, and the fast path agrees with `json.loads`.

    pip install atheris
    python fuzz/fuzz_requests.py CORPUS_FOLDER -max_total_time=600

An input's first byte picks the model, its second the headers, and the rest is the body.
"""

from __future__ import annotations

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import atheris
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))
with atheris.instrument_imports(include=["envelopes"]):
    from support import oracle
    from support.wire import entry, npy

    from envelopes.testing import message

MODELS = oracle.models()
MEDIA_TYPES = (
    "application/json",
    "text/csv",
    "application/x-npy",
    "application/x-npz",
    "application/jsonlines",
    "text/plain",
    "",
)
KINDS = (*MEDIA_TYPES, "binary", "gzip", "deflate", "own headers")
ACCEPTED = ("*/*", "text/csv", "application/x-npy", "application/x-npz", "application/jsonlines", "text/plain")


def headers_and_body(choice: int, body: bytes) -> tuple[dict[str, str], bytes]:
    kind = KINDS[choice % len(KINDS)]
    headers = {"accept": ACCEPTED[choice // len(KINDS) % len(ACCEPTED)]}
    if kind == "binary":
        head, _, tail = body.partition(b"\n")
        return {"inference-header-content-length": str(len(head))}, head + tail
    if kind == "own headers":
        content_type, accept, rest = [*body.split(b"\n", 2), b"", b""][:3]
        return {"content-type": content_type.decode("latin-1"), "accept": accept.decode("latin-1")}, rest
    return {**headers, "content-type" if kind in MEDIA_TYPES else "content-encoding": kind}, body


def check(data: bytes) -> None:
    if len(data) >= 2:
        headers, body = headers_and_body(data[1], data[2:])
        oracle.check(MODELS[data[0] % len(MODELS)], message(body, headers))


def seeds() -> Iterator[tuple[str, bytes]]:
    wanted = [{"name": "x", "parameters": {"classification": 1, "binary_data": True}}]
    documents = [
        {"id": "a", "inputs": [entry("x", [[1, 2.5]], [1, 2], "FP16")], "outputs": wanted, "parameters": {"k": 1}},
        {
            "inputs": [
                entry("x", ["aGk="], -1, "BYTES", parameters={"content_type": "base64"}),
                entry("y", [1, -2], 2, "INT8", t=1),
            ]
        },
        {"inputs": [entry("x", [True], [1], "BOOL"), entry("y", [], [0, 2], "UINT64")]},
        {"instances": [{"a": 1, "b": 0.5, "c": {"b64": "aGk="}}], "k": [1]},
        {"inputs": {"x": [[1, 2], [3, None]]}},
        {"query": {"a": [1, {"b": 2}]}},
        [[1, 2], [3, 4]],
    ]
    for document in documents:
        yield "application/json", json.dumps(document).encode()
    yield "gzip", gzip.compress(json.dumps(documents[0]).encode())
    yield "deflate", zlib.compress(json.dumps(documents[0]).encode())
    for datatype, raw in [("BYTES", b"\1\0\0\0a\0\0\0\0"), ("BF16", bytes(4)), ("BOOL", b"\0\1")]:
        head = {"inputs": [entry("x", None, [1, 2], datatype, parameters={"binary_data_size": len(raw)})]}
        yield "binary", json.dumps(head).encode() + b"\n" + raw
    for array in (np.ones((1, 2), ">f4"), np.array(["a", "é"]), np.array([b"a"]), np.eye(2, dtype=bool, order="F")):
        yield "application/x-npy", npy(array)
    for save in (np.savez, np.savez_compressed):
        file = io.BytesIO()
        save(file, a=np.ones(1, "i1"), b=np.ones(1), c=np.array(["x"]))
        yield "application/x-npz", file.getvalue()
    yield from [("text/csv", b'Title\r\nA;b;c\r\n1;2.5;"x"\r\n'), ("text/csv", b"1,2e3\n-3,4\n")]
    yield from [("application/jsonlines", b'{"a":1,"b":2,"c":"x"}\n'), ("application/jsonlines", b"[1,2]\n[3,4]")]
    yield "own headers", b"text/csv; charset=utf-16\ntext/*;q=0.5, application/json\n" + "1,2".encode("utf-16")
    yield "own headers", b"application/vnd.sagemaker-triton.binary+json;json-header-size=2\n*/*\n{}"


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, (kind, body) in enumerate(seeds()):
        for model in range(len(MODELS)):
            (corpus / f"seed-{number}-{model}").write_bytes(bytes([model, KINDS.index(kind)]) + body)
    atheris.Setup([sys.argv[0], "-timeout=10", "-max_len=1024", *sys.argv[1:]], check)
    atheris.Fuzz()
