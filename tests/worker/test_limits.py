"""Memory follows the bytes sent. tracemalloc sees numpy's and Python's allocations; the benchmark measures the rest."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
from support.wire import CSV, JSON, NPY, Echo, entry, error, npy, per_row, predicting, v2, v2_binary

from envelopes import Schema
from envelopes.testing import LocalModel, message

ROWS = LocalModel(per_row(lambda row: 0))
SUM = LocalModel(predicting(lambda inputs, _: next(iter(inputs.values())).sum()))


def peak_bytes(model, request):
    tracemalloc.start()
    try:
        return model.send(request), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("model", "make", "setting"),
    [
        (SUM, lambda: v2(*[entry(f"t{index}", [1]) for index in range(1025)]), "max_inputs"),
        (SUM, lambda: v2(entry("x", [""] * 100_001, datatype="BYTES")), "max_rows"),
        (SUM, lambda: v2_binary("x", bytes(4_000_000), [1_000_000], "BYTES"), "max_rows"),
        (SUM, lambda: message({"instances": [0] * 100_001}), "max_rows"),
        (SUM, lambda: message("1\n" * 100_001, CSV), "max_rows"),
        (SUM, lambda: v2(entry("x", [], [0, 10**12])), "max_request_bytes"),
        (SUM, lambda: message(npy(np.zeros((10**9, 0))), NPY), "max_rows"),
        (SUM, lambda: message(gzip.compress(bytes(1 << 20)) * 300, {"Content-Encoding": "gzip"}), "max_request_bytes"),
        (SUM, lambda: v2(entry("x", [], [0, 30_000_000])), "max_request_bytes"),
        (ROWS, lambda: v2(*[entry(f"t{index}", [], [100_000, 0]) for index in range(100)]), "max_rows"),
        (ROWS, lambda: v2(entry("x", [], [10**9, 0])), "max_rows"),
        (ROWS, lambda: v2_binary("x", bytes(100_000), [100_000] + [1] * 31, "UINT8"), "max_rows"),
        (
            ROWS,
            lambda: v2(entry("x", [""] * 20_000, datatype="BYTES", **dict.fromkeys(map(str, range(20_000))))),
            "max_rows",
        ),
    ],
)
def test_past_a_limit_the_refusal_names_its_setting_and_costs_little(model, make, setting):
    reply, peak = peak_bytes(model, make())
    assert f"envelope.{setting}" in error(reply, 413)
    assert peak < 48 << 20


def test_millions_of_tiny_lists_are_refused_unread():
    reply, peak = peak_bytes(SUM, message(b"[" + b"[]," * 5_000_000 + b"[]]", JSON))
    assert "count of arrays and objects" in error(reply, 413)
    assert peak < 48 << 20


def test_an_oversized_reply_is_refused_for_its_request_alone():
    model = LocalModel(Echo, config={"envelope": {"max_response_bytes": 1000}})
    large, small = model.send_batch([v2(entry("x", [1] * 1000)), v2(entry("x", [1]))])
    assert "max_response_bytes" in error(large, 413)
    assert small.status == 200


@pytest.mark.parametrize("name", ["x", "xyz"])
def test_a_binary_body_is_not_copied(name):
    request = v2_binary(name, bytes(8 << 20), [2 << 20], "FP32")
    reply, peak = peak_bytes(SUM, request)
    assert reply.status == 200
    assert peak < 1.1 * len(request.body)  # the one copy is the body itself


def test_a_json_body_makes_no_python_floats():
    pytest.importorskip("simdjson")
    body = json.dumps({"inputs": [entry("x", np.random.default_rng(0).random(200_000).tolist())]})
    reply, peak = peak_bytes(SUM, message(body, JSON))
    assert reply.status == 200
    assert peak < 2 * len(body)


def test_a_schema_leaves_its_example_out_to_stay_within_the_reply_limit():
    class Sampled(Echo):
        schema = Schema.from_samples({"x": np.zeros((1, 3000), "float32")})

    def schema_under(limit):
        model = LocalModel(Sampled, config={"envelope": {"max_response_bytes": limit}})
        return model.send(b"", {"describe": "True", "envelopes-dialect": "schema"}).body

    assert len(schema_under(8000)) < 8000 < len(schema_under(60_000))
    assert Schema.from_json(schema_under(8000)).inputs == Sampled.schema.inputs


@pytest.mark.parametrize("width", [1, 1000], ids=["reference", "fast path"])
def test_max_rows_bounds_the_rows_of_bare_json_but_not_a_vector(width):
    model = LocalModel(Echo, config={"envelope": {"max_rows": 3}})
    assert "max_rows" in error(model.send([[1.5] * width] * 4), 413)
    assert model.send([1.5] * width * 4).status == 200


def test_max_rows_bounds_csv_texts_and_repeated_parameters():
    limited = {"envelope": {"max_rows": 3}}
    assert "max_rows" in error(LocalModel(Echo, config=limited).send("a,b,c,d", CSV), 413)
    request = v2(entry("x", ["a", "b", "c"], datatype="BYTES"), parameters={f"k{n}": n for n in range(100)})
    assert "parameters" in error(LocalModel(per_row(lambda row: 0), config=limited).send(request), 413)
