import asyncio
import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from support.wire import CSV, NPY, Echo, data, entry, error, npy, outputs, predicting, v2, v2_binary

from envelopes import Envelope, OipEnvelope, Schema, Tensor, TensorHandler
from envelopes.testing import LocalModel, message

X = np.ones((1, 2), "float32")


def call_sizes(requests, schema=None, **config):
    sizes = []

    def predict(inputs, parameters):
        sizes.append(len(next(iter(inputs.values()))))
        return inputs

    envelope = {"share_calls": True, **config.pop("envelope", {})}
    model = LocalModel(predicting(predict, schema), config={"batchSize": 8, "envelope": envelope, **config})
    assert {reply.status for reply in model.send_batch(requests)} == {200}
    return sizes


def row(name="x", width=2, datatype="FP32", **fields):
    return v2(entry(name, [1] * width, [1, width], datatype), **fields)


def test_callers_in_every_dialect_share_one_call():
    sent = [
        row("input-0", datatype="INT64"),
        message({"instances": [[1, 2]]}),
        message("1,2\n3,4", CSV),
        message(npy(np.ones((1, 2), int)), NPY),
    ]
    assert call_sizes(sent) == [5]


@pytest.mark.parametrize(
    "other",
    [
        row("y"),
        row(width=3),
        row(datatype="INT8"),
        row(parameters={"k": True}),
        row(parameters={"k": 1.0}),
        row(headers={"explain": "True"}),
    ],
    ids=["name", "width", "datatype", "true is not 1", "1.0 is not 1", "explain"],
)
def test_only_like_requests_are_joined(other):
    assert call_sizes([row(parameters={"k": 1}), other, row(parameters={"k": 1})]) == [2, 1]


def test_what_is_never_joined():
    uneven = v2(entry("a", [1], [1, 1]), entry("b", [1, 2], [2, 1]))
    assert call_sizes([v2(entry("x", [1, 2]))] * 2) == [2, 2]
    assert call_sizes([uneven] * 2) == [1, 1]
    assert call_sizes([row()] * 2, batchSize=1) == [1, 1]
    assert call_sizes([row()] * 2, envelope={"share_calls": False}) == [1, 1]
    assert call_sizes([row()] * 2, Schema([{"name": "x", "datatype": "FP32", "shape": [1, 2]}])) == [1, 1]


def test_vectors_of_text_are_joined_and_sharing_stops_at_max_call_rows():
    assert call_sizes([v2(entry("x", ["a", "b"], datatype="BYTES"))] * 3, envelope={"max_call_rows": 5}) == [4, 2]


@pytest.mark.parametrize("padding", range(8))
def test_inputs_are_writable_aligned_and_contiguous(padding):
    model = LocalModel(predicting(lambda inputs, _: [array.flags.carray for array in inputs.values()]))
    assert data(model.send(v2_binary("x" * (padding + 1), bytes(16), [2], "FP64"))) == [True]
    assert model.send(npy(np.ones((2, 3), order="F")), {**NPY, "Accept": "application/json"}).json() == [True]


@pytest.mark.parametrize("padding", range(8))
def test_a_large_binary_input_survives_being_aligned_in_place(padding):
    array = np.arange(1 << 18, dtype="float64")
    model = LocalModel(predicting(lambda inputs, _: [np.array_equal(one, array) for one in inputs.values()]))
    assert data(model.send(v2_binary("x" * (padding + 1), array.tobytes(), [array.size], "FP64"))) == [True]


@pytest.mark.parametrize(
    ("result", "names"),
    [
        (X, ["output-0"]),
        ((X, torch.ones(1)), ["output-0", "output-1"]),
        (namedtuple("Pair", "left right")(X, X), ["left", "right"]),
        (Tensor("own", X), ["own"]),
        ({"a": X, "label": ["cat"]}, ["a", "label"]),
        ({"cat": 0.5, "dog": 0.5}, ["output-0"]),
    ],
)
def test_output_names(result, names):
    assert [output["name"] for output in outputs(LocalModel(predicting(lambda *_: result)).send(row()))] == names


def test_a_list_is_cut_before_its_datatype_is_inferred():
    model = LocalModel(
        predicting(lambda inputs, _: [json.loads(text) for text in inputs["x"]]), config={"batchSize": 4}
    )
    model.assert_same_in_batch([{"x": [text]} for text in ("1", "1.5", '{"a": 1}', '"word"')])


def test_a_handler_may_reuse_its_output_buffer():
    buffer = np.zeros(1)

    def predict(inputs, _):
        buffer[0] = inputs["x"][0]
        return buffer

    assert [
        data(reply) for reply in LocalModel(predicting(predict)).send_batch([v2(entry("x", [n])) for n in (1, 2)])
    ] == [[1], [2]]


@pytest.mark.parametrize("config", [{}, {"asyncCommunication": True}])
def test_predict_may_be_async(config):
    class Sleepy(TensorHandler):
        async def predict(self, inputs):
            await asyncio.sleep(0.001)
            return inputs

    model = LocalModel(Sleepy, config=config)
    assert [data(model.send(row())) for _ in range(2)] == [[1, 1]] * 2


def test_a_handler_with_its_own_init_and_handle_is_not_wrapped_twice():
    class Counting(Echo):
        def __init__(self):
            self.batches = 0

        def handle(self, rows, context):
            self.batches += 1
            return super().handle(rows, context)

    handler = Counting()
    assert (data(LocalModel(handler, OipEnvelope).send(row())), handler.batches) == ([1, 1], 1)


def test_predict_may_be_a_static_method():
    class Static(TensorHandler):
        @staticmethod
        def predict(inputs, parameters):
            return inputs["x"] * parameters["k"]

    assert data(LocalModel(Static).send(row(parameters={"k": 2}))) == [2, 2]


def test_without_a_model_file_there_is_still_a_device():
    handler = Echo()
    LocalModel(handler)
    assert (handler.device, handler.model) == (torch.device("cpu"), None)


def test_the_testing_module_catches_a_handler_that_mixes_its_rows():
    model = LocalModel(predicting(lambda inputs, _: inputs["x"] - inputs["x"].mean(axis=0)), config={"batchSize": 2})
    with pytest.raises(AssertionError, match="request 0 is answered"):
        model.assert_same_in_batch([{"x": X}, {"x": 2 * X}])


def test_a_tuple_with_an_item_for_each_row_is_not_sliced():
    model = LocalModel(predicting(lambda inputs, _: tuple(inputs["x"])), config={"batchSize": 2})
    model.assert_same_in_batch([{"x": X}, {"x": 100 * X}])


def test_a_parameter_that_predict_cannot_get_is_refused():
    class Plain(TensorHandler):
        def predict(self, inputs):
            return inputs

    model = LocalModel(Plain)
    assert model.infer({"x": np.ones(1)}, {"priority": 3, "timeout": 5})["x"] == 1
    for sent in (
        v2(entry("x", [1]), parameters={"top_k": 1}),
        v2(entry("x", [1], parameters={"top_k": 1})),
        {"instances": [1], "top_k": 1},
    ):
        assert "'top_k' is not supported" in error(model.send(sent), 400)


def test_an_inputs_parameters_reach_predict_unless_two_inputs_disagree():
    model = LocalModel(predicting(lambda _, parameters: [parameters["k"], len(parameters)]))
    x, y = (entry(name, [1], parameters={"k": k, "content_type": "np"}) for name, k in (("x", 3), ("y", 4)))
    assert data(model.send(v2(x, parameters={"k": 1}))) == [3, 1]
    assert "different values" in error(model.send(v2(x, y)), 400)


def test_an_argument_with_a_default_is_not_taken_for_the_parameters():
    class Scaling(TensorHandler):
        def predict(self, inputs, scale=2):
            return inputs["x"] * scale

    assert data(LocalModel(Scaling, Envelope).send(row())) == [2, 2]


@pytest.mark.parametrize("named", [lambda heads: heads, lambda heads: {"y": heads}, lambda heads: {"y": (*heads,)}])
def test_a_list_of_whole_batches_is_not_sliced(named):
    heads = predicting(lambda inputs, _: named([inputs["x"] + 1, inputs["x"] * 2]))
    LocalModel(heads, config={"batchSize": 2}).assert_same_in_batch([{"x": X}, {"x": 100 * X}])


def test_notes_are_in_no_reply():
    def predict(inputs, _):
        rows = len(inputs["x"])
        return {**inputs, "envelopes.prompt_tokens": np.arange(rows), "envelopes.finish_reason": ["stop"] * rows}

    model = LocalModel(predicting(predict), config={"batchSize": 2})
    first, second = model.send_batch([row(), message({"instances": [{"x": [1.5, 2]}]})])
    assert ([output["name"] for output in outputs(first)], second.json()) == (["x"], {"predictions": [[1.5, 2]]})


def test_the_plain_route_is_for_row_handlers_only():
    sent = row(headers={"envelopes-dialect": "plain"})
    assert data(LocalModel(Echo).send(sent)) == [1, 1]
    assert LocalModel(lambda rows, _: rows and [rows[0]["body"]]).send(sent).body == sent.body
