"""Fuzzes gRPC's framing and protobuf skimming with atheris: every call gets a status, no 500, and nothing stays held.

    pip install atheris
    python fuzz/fuzz_grpc.py CORPUS_FOLDER -max_total_time=600

An input's first byte picks the method, its second the encoding and whether the rest is framed for it, and its third
the size of the pieces in which the rest is sent.
"""

from __future__ import annotations

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parent.parent / "tests"))
with atheris.instrument_imports(include=["envelopes"]):
    from support.grpc_wire import INFER, STREAM, check_call, check_skimming, framed, messages, request

    from envelopes._server.grpc.services import METHODS

PATHS = list(METHODS)
ENCODINGS = ("gzip", "deflate", "identity", "other")


def check(data: bytes) -> None:
    if len(data) >= 3:
        form, piece_size, body = data[1], data[2] + 1, data[3:]
        sent = body if form & 4 else framed(body)
        check_call(PATHS[data[0] % len(PATHS)], ENCODINGS[form % 4], sent, max(piece_size, len(sent) // 16))
        check_skimming(body, piece_size)


def seeds() -> Iterator[tuple[bytes, bytes]]:
    for model in ("echo", "translated"):
        wanted = [{"name": "x", "parameters": {"classification": {"int64_param": 1}}}]
        typed = [{"name": "x", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"a"]}}]
        for path in (INFER, STREAM):
            yield path, request(model, id="a", outputs=wanted, parameters={"sequence_id": {"string_param": "s"}})
            yield path, messages.ModelInferRequest(model_name=model, inputs=typed).SerializeToString()
        tensor = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 2}]}, "float_val": [1]}
        predict = messages.PredictRequest(model_spec={"name": model}, inputs={"x": tensor}, output_filter=["x"])
        yield b"/tensorflow.serving.PredictionService/Predict", predict.SerializeToString()
    for path in PATHS:
        yield path, b"\x0a\x04echo"


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, (path, message) in enumerate(seeds()):
        for form, body in [(0, message), (4, framed(message) + framed(gzip.compress(message), True))]:
            (corpus / f"seed-{number}-{form}").write_bytes(bytes([PATHS.index(path), form, 7]) + body)
    atheris.Setup([sys.argv[0], "-timeout=10", "-max_len=512", *sys.argv[1:]], check)
    atheris.Fuzz()
