import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.wire import CSV, NPY, Echo, data, entry, error, npy, outputs, per_row, predicting, v2, v2_binary

from envelopes import Schema, Tensor, Translator
from envelopes.testing import LocalModel

MATRIX = np.zeros((4, 3), "float32")
STORED_IN_FORMAT_1 = (
    '{"format_version":1,"input":{"tensors":[{"name":"x","datatype":"INT16","shape":[-1,2]}],'
    '"media_type":"application/x-npz","sample_kind":"dict","translator":null},'
    '"output":{"tensors":[{"name":"output-0","datatype":"BYTES","shape":[-1]}],'
    '"media_type":"text/plain","sample_kind":"text","translator":null},'
    '"example":[{"name":"x","shape":[1,2],"datatype":"INT16","parameters":{},"raw_base64":"AQACAA=="}]}'
)


class Spaced(Translator):
    content_type = "text/x-spaced"

    def encode(self, value):
        return " ".join(map(str, np.ravel(value))).encode()

    def decode(self, body):
        return np.array([[int(word) for word in body.split()]])


def described(specs):
    return [(spec.name, spec.datatype, spec.shape) for spec in specs]


def declaring(inputs=None, outputs=None):
    def listed(specs):
        return specs and [dict(zip(("name", "datatype", "shape"), spec)) for spec in specs]

    return {"envelope": {"inputs": listed(inputs), "outputs": listed(outputs)}}


@pytest.mark.parametrize(
    ("sample", "specs", "media_type"),
    [
        (MATRIX, [("input-0", "FP32", (-1, 3))], "application/x-npy"),
        (torch.zeros(1, 2, dtype=torch.int8), [("input-0", "INT8", (-1, 2))], "tensor/pt"),
        ({"a": MATRIX, "b": torch.ones(4).bool()}, [("a", "FP32", (-1, 3)), ("b", "BOOL", (-1,))], "application/x-npz"),
        (pd.DataFrame({"age": [3], "city": ["Oslo"]}), [("age", "INT64", (-1,)), ("city", "BYTES", (-1,))], "text/csv"),
        ("some text", [("input-0", "BYTES", (-1,))], "text/plain"),
        (b"\xff", [("input-0", "BYTES", (-1,))], "application/octet-stream"),
        (Path(__file__), [("input-0", "BYTES", (-1,))], "application/octet-stream"),
        ([[1.5, 2]], [("input-0", "FP32", (-1, 2))], "application/json"),
        ({"query": {"top": 3}}, [("input-0", "BYTES", (-1,))], "application/json"),
    ],
    ids=["array", "torch", "dict", "table", "str", "bytes", "path", "json array", "json object"],
)
def test_a_sample_sets_names_datatypes_shapes_and_format(sample, specs, media_type):
    schema = Schema.from_samples(sample)
    assert (described(schema.inputs), schema.formats()["input"]) == (specs, media_type)
    stored = Schema.from_json(schema.to_json())
    assert stored == schema
    assert [one.numpy().tolist() for one in stored.example.values()] == [
        one.numpy().tolist() for one in schema.example.values()
    ]


def test_format_1_stays_readable():
    schema = Schema.from_json(STORED_IN_FORMAT_1)
    assert schema == Schema.from_samples({"x": np.array([[1, 2]], "int16")}, "text")
    assert schema.example["x"].numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "words"), [(STORED_IN_FORMAT_1.replace(":1,", ":99,", 1), "upgrade"), ("{}", "damaged")]
)
def test_a_schema_that_cannot_be_read_says_why(text, words):
    with pytest.raises(ValueError, match=words):
        Schema.from_json(text)


def test_renderings():
    schema = Schema.from_samples({"x": MATRIX}, {"label": np.array(["a"])})
    assert schema.v2_metadata("m", ["1"])["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert schema.signature_def()["outputs"]["label"]["dtype"] == "DT_STRING"
    assert schema.triton_config("m", 8)["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3]}]
    assert schema.triton_config("m")["input"][0]["dims"] == [-1, 3]


@pytest.mark.parametrize(
    ("inputs", "fault"),
    [
        ([entry("a", [1, 2], [1, 2])], "'b' is missing"),
        ([entry("a", [1, 2], [1, 2]), entry("b", [1]), entry("c", [1])], "'c' is unknown"),
        ([entry("a", [1], [1, 1]), entry("b", [1])], "'a' has shape [1, 1]"),
        ([entry("a", [1, 2], [1, 2], "INT8"), entry("b", [1])], "'a' is INT8"),
    ],
)
def test_a_mismatch_says_what_was_expected(inputs, fault):
    model = LocalModel(Echo, config=declaring([("a", "FP32", [-1, 2]), ("b", "FP32", [-1])]))
    said = error(model.send(v2(*inputs)), 400)
    assert fault in said
    assert "'a' (FP32 [-1, 2])" in said


def test_other_formats_are_converted_without_loss():
    model = LocalModel(Echo, config=declaring([("x", "UINT8", [-1, 1])]))
    assert model.send(npy(np.array([[7.0]])), NPY).body == npy(np.array([[7]], "uint8"))
    assert "overflows UINT8" in error(model.send(npy(np.array([[300]])), NPY), 400)
    assert "whole number" in error(model.send({"instances": [[1.5]]}), 400)


def test_outputs_take_the_declared_name_and_datatype():
    model = LocalModel(per_row(lambda row: row["data"]), config=declaring(outputs=[("y", "INT8", [-1])]))
    assert outputs(model.send(v2(entry("x", [1.0, 2.0])))) == [entry("y", [1, 2], datatype="INT8")]
    assert "'y' does not fit" in error(model.send(v2(entry("x", [0.5]))), 500)


def test_a_datatype_of_the_models_own_travels_in_binary_only():
    model = LocalModel(Echo, config=declaring([("x", "INT4", [-1])]))
    reply = model.send(v2_binary("x", b"\x12\x34", [4], "INT4", parameters={"binary_data_output": True}))
    (output,) = json.loads(reply.body[:-2])["outputs"]
    assert (output["datatype"], output["shape"], reply.body[-2:]) == ("INT4", [4], b"\x12\x34")
    assert "binary only" in error(model.send(v2(entry("x", [1], datatype="INT4"))), 400)
    assert "INT4" in error(LocalModel(Echo).send(v2_binary("x", b"\x12", [2], "INT4")), 400)


def test_translators_read_and_write_their_format_beside_the_others():
    schema = Schema.from_samples(np.array([[1, 2]]), np.array([[1, 2]]), Spaced(), Spaced())
    model = LocalModel(predicting(lambda inputs, _: inputs["input-0"] * 2, schema))
    reply = model.send("3 4", {"Content-Type": "text/x-spaced"})
    assert (reply.body, reply.headers["content-type"]) == (b"6 8", "text/x-spaced")
    assert model.send("3,4", {**CSV, "Accept": "application/json"}).json() == [[6, 8]]
    assert "not valid text/x-spaced" in error(model.send("3 four", {"Content-Type": "text/x-spaced"}), 400)


def test_a_translator_that_loses_the_sample_is_refused():
    with pytest.raises(ValueError, match="input_translator Spaced does not give the input sample back"):
        Schema.from_samples(np.array([[1], [2]]), input_translator=Spaced())


def test_the_example_warms_the_model_up_and_stays_untouched():
    seen = []

    def predict(inputs, _):
        seen.append(inputs["x"].tolist())
        inputs["x"] += 1
        return inputs

    schema = Schema.from_samples({"x": np.array([[5]])})
    assert data(LocalModel(predicting(predict, schema)).send(v2(entry("x", [1], [1, 1], "INT64")))) == [2]
    assert (seen, schema.example["x"].numpy().tolist()) == ([[[5]], [[1]]], [[5]])


def test_yaml_overrides_the_handler_which_overrides_the_archive(tmp_path):
    (tmp_path / "envelopes-schema.json").write_bytes(Schema.from_samples(Tensor("stored", MATRIX)).to_json())
    own = predicting(lambda inputs, _: inputs, Schema.from_samples({"own": MATRIX}))
    for handler, config, name in [
        (Echo, None, "stored"),
        (own, None, "own"),
        (own, declaring([("yaml", "FP32", [1])]), "yaml"),
    ]:
        assert f"expects '{name}'" in error(
            LocalModel(handler, config=config, model_dir=tmp_path).send(v2(entry("?", [1]))), 400
        )


@pytest.mark.parametrize("sample", ["text", b"\xff"])
def test_a_row_handler_is_warmed_up_with_the_samples_own_type(sample):
    seen = []
    handler = per_row(lambda row: seen.append(row["data"]))
    handler.schema = Schema.from_json(Schema.from_samples(sample).to_json())
    LocalModel(handler)
    assert seen == [sample]


@pytest.mark.parametrize(
    ("datatype", "shape", "result", "expected"),
    [
        (None, None, [], entry("x", ["[]"], [1], "BYTES")),
        ("BYTES", [-1], [], entry("x", ["[]"], [1], "BYTES")),
        ("BYTES", [-1], [[1, 2]], entry("x", ["[[1,2]]"], [1], "BYTES")),
        ("BYTES", [-1], np.zeros((0, 4)), entry("x", ["[]"], [1], "BYTES")),
        ("BYTES", [-1, -1], [], entry("x", [], [1, 0], "BYTES")),
        ("INT32", [-1, -1], [], entry("x", [], [1, 0], "INT32")),
        ("FP32", [-1, -1, 4], [], entry("x", [], [1, 0, 4], "FP32")),
        ("FP32", [-1, -1, 4], torch.empty(0), entry("x", [], [1, 0, 4], "FP32")),
    ],
)
def test_a_detector_answers_in_one_form_whatever_it_finds(datatype, shape, result, expected):
    declared = {"outputs": [{"name": "x", "datatype": datatype, "shape": shape}]} if datatype else {}
    model = LocalModel(per_row(lambda row: result), config={"envelope": declared})
    (output,) = outputs(model.send(v2(entry("x", ["picture"], datatype="BYTES"))))
    assert {key: output[key] for key in expected} == expected


def test_a_tensor_handlers_empty_list_takes_the_declared_rank():
    schema = Schema(outputs=[{"name": "boxes", "datatype": "FP32", "shape": [-1, 4]}])
    model = LocalModel(predicting(lambda inputs, _: {"boxes": []}, schema))
    assert outputs(model.send(v2(entry("x", [1])))) == [entry("boxes", [], [0, 4])]


def test_notes_in_an_output_sample_are_no_outputs():
    schema = Schema.from_samples("a", {"y": np.zeros(1), "envelopes.finish_reason": ["stop"]})
    assert [spec.name for spec in schema.outputs] == ["y"]
