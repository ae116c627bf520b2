import base64
import gzip
import json
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.strategies import any_arrays
from support.wire import JSON, Echo, data, entry, error, outputs, per_row, predicting, v2, v2_binary

from envelopes import Message, Outputs, Tensor
from envelopes._protocols import v2 as codec
from envelopes.testing import LocalModel, message

ECHO = LocalModel(Echo, name="echo", version="3")
ROWS = LocalModel(per_row(lambda row: row["data"]), "oip")
BODY = json.dumps({"inputs": [entry("x", [1, 2], datatype="INT64")]})


def exact(array):
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def round_trip(arrays, binary):
    tensors = [Tensor(f"t{index}", array) for index, array in enumerate(arrays)]
    reply = ECHO.send(Message(*codec.write_request(tensors, binary=binary)))
    return [tensor.numpy() for tensor in codec.read_response(Message(reply.body, reply.headers)).outputs.values()]


@given(st.lists(any_arrays(), min_size=1, max_size=3))
def test_binary_round_trips_every_bit(arrays):
    assert list(map(exact, round_trip(arrays, binary=True))) == list(map(exact, arrays))


@given(st.lists(any_arrays(finite=True), min_size=1, max_size=3))
def test_json_round_trips_every_finite_value(arrays):
    assert list(map(exact, round_trip(arrays, binary=False))) == list(map(exact, arrays))


def test_the_response_names_the_request_and_the_model():
    assert ECHO.send(v2(entry("x", [0.1]), id="mine")).json() == {
        "id": "mine",
        "model_name": "echo",
        "model_version": "3",
        "outputs": [entry("x", [0.1])],
    }
    assert ECHO.send(v2(entry("x", [1]))._replace(id="servers")).json()["id"] == "servers"


def test_null_fields_are_absent():
    assert data(ROWS.send(v2(entry("x", [1], parameters=None), id=None, parameters=None, outputs=None))) == [1]


@pytest.mark.parametrize(
    ("sent", "shape"),
    [
        (entry("x", [1, 2, 3, 4], [-1, 2]), [2, 2]),
        (entry("x", [[1], [2]], -1), [2, 1]),
        (entry("x", [1, 2], 2), [2]),
        (entry("x", "héllo", -1, "BYTES"), [1]),
        (entry("x", ["héllo"], [6], "bytes"), [1]),
        (entry("x", [], [0, 3]), [0, 3]),
    ],
)
def test_the_layouts_of_torchserves_samples(sent, shape):
    assert outputs(ECHO.send(v2(sent)))[0]["shape"] == shape


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (entry("x", [256], datatype="UINT8"), "overflows UINT8"),
        (entry("x", [2**64], datatype="UINT64"), "overflows UINT64"),
        (entry("x", [65520.0], datatype="FP16"), "overflows FP16"),
        (entry("x", [1e39], datatype="BF16"), "overflows BF16"),
        (entry("x", [0, 1.5], datatype="INT8"), "element 1, 1.5, is not a whole number"),
        (entry("x", [True]), "not a number"),
        (entry("x", [1], datatype="BOOL"), "not true or false"),
        (entry("x", ["\ud800"], datatype="BYTES"), "surrogate"),
        (entry("x", [[1, 2, 3], [4, 5, 6]], [3, 2]), "nested as [2, 3]"),
        (entry("x", [1], [10**18] * 3), "needs"),
        (entry("x", [1], [10**4000] * 3), "past 64 bits"),
        (entry("x", [1, 2], [-1, -1]), "single -1"),
        (entry("x", [1], [True]), "whole numbers"),
        (entry("x", [1], [1] * 33), "33 dimensions"),
        (entry("x", [1], parameters={"k": [1]}), "parameter 'k'"),
        (entry("x", ["?"], datatype="BYTES", parameters={"content_type": "base64"}), "base64"),
    ],
)
@pytest.mark.parametrize("model", [ECHO, ROWS], ids=["tensors", "rows"])
def test_a_bad_tensor_is_named_with_its_cause(model, sent, cause):
    said = error(model.send(v2(sent)), 400)
    assert said.startswith("input 'x': ")
    assert cause in said


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (v2_binary("x", bytes(7), [2], "FP32"), "not a whole number of FP32"),
        (v2_binary("x", bytes(4), [10**9], "FP32"), "needs"),
        (v2_binary("x", b"\2", [1], "BOOL"), "other than 0 and 1"),
        (v2_binary("x", b"\xff\xff\xff\xffa", [1], "BYTES"), "cut short"),
        (v2(entry("x", None, [1], parameters={"binary_data_size": 4})), "no Inference-Header-Content-Length"),
    ],
)
def test_bad_binary_data(request_, cause):
    assert cause in error(ECHO.send(request_), 400)


def test_non_finite_values_are_null_in_json():
    assert data(ECHO.send(v2(entry("x", [float("nan"), float("inf"), None, 1])))) == [None, None, None, 1]


def test_base64_is_never_guessed():
    text = base64.b64encode(b"\xff\0").decode()
    marked = entry("x", [text], datatype="BYTES", parameters={"content_type": "base64"})
    assert outputs(ECHO.send(v2(marked))) == [marked]
    assert outputs(ECHO.send(v2(entry("x", [text], datatype="BYTES")))) == [entry("x", [text], datatype="BYTES")]


def test_outputs_are_selected_ordered_and_classified():
    wanted = [{"name": "b", "parameters": {"classification": 2}}, {"name": "a"}]
    found = outputs(ECHO.send(v2(entry("a", [1]), entry("b", [1, 3, 2], [1, 3]), entry("c", [1]), outputs=wanted)))
    assert found == [entry("b", ["3.000000:1", "2.000000:2"], [1, 2], "BYTES"), entry("a", [1])]
    assert "'z' is unknown" in error(ECHO.send(v2(entry("a", [1]), outputs=[{"name": "z"}])), 400)


def test_a_handler_sets_response_parameters():
    model = LocalModel(predicting(lambda inputs, parameters: Outputs(inputs, {"took": np.int64(3), **parameters})))
    assert model.send(v2(entry("x", [1]), parameters={"k": "v"})).json()["parameters"] == {"took": 3, "k": "v"}


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (BODY.encode(), {}),
        (BODY.encode("utf-8-sig"), JSON),
        (BODY.encode("utf-16"), JSON),
        (gzip.compress(BODY.encode()), {"Content-Encoding": "GZIP"}),
        (zlib.compress(BODY.encode()), {"Content-Encoding": "deflate"}),
        (zlib.compress(BODY.encode()), {}),
    ],
    ids=["no type", "bom", "utf-16", "gzip", "deflate", "unlabelled zlib"],
)
@pytest.mark.parametrize("model", [ECHO, ROWS], ids=["tensors", "rows"])
def test_encodings(model, body, headers):
    assert data(model.send(body, headers)) == [1, 2]


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (message(BODY, {"Content-Type": "application/xml"}), 415, "application/xml"),
        (message(BODY, {"Content-Encoding": "br"}), 415, "'br'"),
        (message(BODY, {"Content-Encoding": "gzip"}), 400, "not valid gzip"),
        (message(BODY, {"Accept": "text/csv"}), 406, "text/csv"),
        (message(BODY, {"Content-Type": "application/x-www-form-urlencoded"}), 400, "Content-Type"),
        (message("", JSON), 400, "empty"),
        (message("[" * 100_000, JSON), 400, "nested too deeply"),
        (v2(entry("x", [1]), id=7), 400, "id must be a string"),
    ],
)
def test_a_bad_message(request_, status, words):
    assert words in error(ROWS.send(request_), status)


def test_stock_flattens_shapes_and_inlines_objects():
    model = LocalModel(
        per_row(lambda row: {"cat": 1} if row["name"] == "o" else row["data"]), config={"envelope": {"stock": True}}
    )
    assert outputs(model.send(v2(entry("x", [1, 2, 3, 4], [2, 2]))))[0]["shape"] == [4]
    assert data(model.send(v2(entry("o", [1])))) == [{"cat": 1}]


def test_shared_memory_is_refused_rather_than_ignored():
    region = {"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 4}}
    assert "input 'x': Triton's shared memory" in error(ECHO.send(v2({**entry("x", [1]), **region})), 400)
    wanted = [{"name": "x", **region}]
    assert "output 'x': Triton's shared memory" in error(ECHO.send(v2(entry("x", [1]), outputs=wanted)), 400)


def test_a_tensor_with_only_a_shape_and_data_is_taken_for_v2():
    assert "needs a name" in error(LocalModel(Echo).send({"inputs": [{"shape": [1], "data": [1]}]}), 400)


def taking(**specs):
    inputs = [{"name": name, "datatype": datatype, "shape": shape} for name, (datatype, *shape) in specs.items()]
    return LocalModel(Echo, config={"envelope": {"inputs": inputs}})


@pytest.mark.parametrize("offset", [-5, -1, 1, 4, None])
@pytest.mark.parametrize("raw", [np.float32(1.1).tobytes(), b"abcd", bytes(4)])
@pytest.mark.parametrize("model", [ECHO, ROWS], ids=["auto", "oip"])
def test_a_wrong_or_missing_json_length_is_named_with_the_right_one(model, raw, offset):
    head = json.dumps({"inputs": [entry("x", None, [1], parameters={"binary_data_size": 4})]}).encode()
    headers = {} if offset is None else {"Inference-Header-Content-Length": str(len(head) + offset)}
    said = error(model.send(head + raw, headers), 400)
    assert "Inference-Header-Content-Length" in said
    assert str(len(head)) in said


@pytest.mark.parametrize(
    ("spec", "body", "expected"),
    [
        (("INT16", -1, 2), b"\1\0\2\0\3\0\4\0", [[1, 2], [3, 4]]),
        (("UINT8", -1, -1), b"\1\2\3", [[1, 2, 3]]),
        (("UINT8", -1), zlib.compress(b"a"), list(zlib.compress(b"a"))),
        (("BYTES", -1), b'{"a": 1}', [b'{"a": 1}']),
    ],
)
def test_tritons_raw_binary_request(spec, body, expected):
    reply = taking(x=spec).send(body, {"Inference-Header-Content-Length": "0"})
    assert "inference-header-content-length" in reply.headers
    assert codec.read_response(Message(reply.body, reply.headers)).outputs["x"].numpy().tolist() == expected


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (ECHO, "has 0 inputs"),
        (taking(x=("INT8", -1), y=("INT8", -1)), "has 2 inputs"),
        (taking(x=("INT8", -1, -1, -1)), "does not tell the shape"),
        (taking(x=("BYTES", 2)), "does not tell the shape"),
        (taking(x=("INT8", -1, 3)), "do not fill the shape"),
    ],
)
def test_a_raw_binary_request_needs_a_schema_that_explains_it(model, cause):
    assert cause in error(model.send(bytes(4), {"Inference-Header-Content-Length": "0"}), 400)


def test_a_column_may_come_as_n_by_1():
    model = taking(a=("FP64", -1), b=("BYTES", -1))
    sent = v2(entry("a", [1, 2], [2, 1], "FP64"), entry("b", ["x", "y"], [2, 1], "BYTES"))
    assert outputs(model.send(sent)) == [entry("a", [1, 2], datatype="FP64"), entry("b", ["x", "y"], datatype="BYTES")]
    assert "has shape [1, 2]" in error(taking(a=("FP32", -1)).send(v2(entry("a", [1, 2], [1, 2]))), 400)
