import json

import numpy as np
import pytest
import torch
from support.wire import JSON, data, entry, error, npy, outputs, per_row, v2, v2_binary
from ts.torch_handler.base_handler import BaseHandler

from envelopes.testing import LocalModel, message

SHOW = LocalModel(per_row(repr))


def rows_of(reply):
    return [row for output in outputs(reply) for row in output["data"]]


def returning(result):
    return outputs(LocalModel(per_row(lambda row: result)).send(v2(entry("x", [0]))))


def bare(module, **config):
    class Bare(BaseHandler):
        def initialize(self, context):
            self.device, self.model = torch.device("cpu"), module

    return LocalModel(Bare, config=config)


def test_a_numeric_input_is_one_row_of_nested_lists():
    sent = entry("x", [1, 2], [2, 1], "INT8", target=3, parameters={"k": 2})
    row = {
        "target": 3,
        "name": "x",
        "shape": [2, 1],
        "datatype": "INT8",
        "data": [[1], [2]],
        "parameters": {"k": 2, "j": 1},
    }
    assert rows_of(SHOW.send(v2(sent, parameters={"k": 1, "j": 1}))) == [repr(row)]


def test_bytes_elements_are_rows_of_str_from_json_and_bytes_from_binary():
    model = LocalModel(per_row(lambda row: [type(row["data"]).__name__] * 3))
    (output,) = outputs(model.send(v2(entry("x", ["a", "b"], [2, 1], "BYTES"))))
    assert (output["shape"], output["data"]) == ([2, 1, 3], ["str"] * 6)
    assert data(model.send(v2_binary("x", b"\1\0\0\0a", [1], "BYTES"))) == ["bytes"] * 3


def test_no_elements_need_no_call():
    assert outputs(LocalModel(per_row(lambda row: 1 / 0)).send(v2(entry("x", [], datatype="BYTES"))))[0]["shape"] == [0]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (7, entry("x", [7], datatype="INT64")),
        (True, entry("x", [True], datatype="BOOL")),
        ([[0.5], [1]], entry("x", [0.5, 1], [2, 1], "FP64")),
        (np.arange(4, dtype="uint8").reshape(2, 2).T, entry("x", [0, 2, 1, 3], [2, 2], "UINT8")),
        ([torch.ones(1, requires_grad=True)] * 2, entry("x", [1, 1], [2, 1])),
        ("word", entry("x", ["word"], datatype="BYTES")),
        (["a", b"b"], entry("x", ["a", "b"], datatype="BYTES")),
    ],
)
def test_a_regular_result_keeps_its_shape_and_datatype(result, expected):
    assert returning(result) == [expected]


@pytest.mark.parametrize("result", [{"cat": 0.5}, [[1], [2, 3]], [1, "a"], None, [{"box": [1, 2]}], 10**30])
def test_any_other_result_is_json_text(result):
    (output,) = returning(result)
    assert (output["parameters"], output["shape"], json.loads(output["data"][0])) == (
        {"content_type": "json"},
        [1],
        result,
    )


def test_a_dict_of_arrays_is_stacked_for_each_key():
    model = LocalModel(per_row(lambda row: {"length": np.array(len(row["data"])), "ones": torch.ones(2)}))
    found = outputs(model.send(v2(entry("x", ["a", "bc"], datatype="BYTES"))))
    assert found == [entry("length", [1, 2], datatype="INT64"), entry("ones", [1] * 4, [2, 2])]


def test_a_result_that_json_cannot_hold_is_a_500():
    assert "cannot be sent" in error(LocalModel(per_row(lambda row: object())).send(v2(entry("x", [0]))), 500)


def test_split_makes_a_row_of_each_index():
    model = LocalModel(per_row(lambda row: [sum(row["data"]), *row["shape"]]), config={"envelope": {"split": True}})
    assert outputs(model.send(v2(entry("x", [1, 2, 3, 4], [2, 2], "INT8")))) == [
        entry("x", [3, 2, 7, 2], [2, 2], "INT64")
    ]


def test_base_handlers_own_preprocess_gets_bare_values():
    model = bare(torch.nn.Flatten(), batchSize=3)
    sent = [
        v2(entry("x", [1, 2], [1, 2, 1])),
        v2(entry("x", [3, 4], [1, 2, 1], "INT64")),
        message({"instances": [[[5], [6]]]}),
    ]
    floats, integers, instances = model.send_batch(sent)
    assert outputs(floats) == [entry("x", [1, 2], [1, 2], "FP64")]
    assert outputs(integers) == [entry("x", [3, 4], [1, 2], "INT64")]
    assert instances.json() == {"predictions": [[5, 6]]}


def test_a_vector_reaches_a_bare_model_as_it_was_sent():
    linear = torch.nn.Linear(3, 2)
    model = bare(linear, batchSize=2)
    assert np.allclose(model.infer({"x": np.ones(3, "float32")})["x"], linear(torch.ones(3)).detach())
    bare(torch.nn.Softmax(0), batchSize=2).assert_same_in_batch([{"x": np.ones(2)}, {"x": np.ones(3)}])


@pytest.mark.parametrize(("count", "names"), [(1, ["a"]), (3, ["a", "b", "output-2"])])
def test_several_inputs_may_get_any_count_of_results(count, names):
    model = LocalModel(lambda rows, context: [0] * count)
    assert [
        one["name"] for one in outputs(model.send(v2(entry("a", [1]), entry("b", ["x"], datatype="BYTES"))))
    ] == names


def test_one_input_gets_more_results_only_if_it_never_shares():
    def twice(rows, context):
        return [1, 2]

    assert "share_calls" in error(LocalModel(twice).send(v2(entry("x", [0]))), 500)
    assert len(outputs(LocalModel(twice, config={"envelope": {"share_calls": False}}).send(v2(entry("x", [0]))))) == 2


def test_a_handler_that_reads_only_row_0_and_reuses_its_buffer():
    buffer = np.zeros(1, int)

    def first_only(rows, context):
        if rows:
            buffer[0] = len(rows[0]["data"])
        return [buffer]

    sent = [v2(entry("x", texts, datatype="BYTES")) for texts in (["a", "bb"], ["ccc"])]
    assert [data(reply) for reply in LocalModel(first_only).send_batch(sent)] == [[1, 2], [3]]


def test_the_context_is_the_same_object_and_is_indexed_by_rows():
    contexts = []

    def handle(rows, context):
        contexts.append(context)
        for index in range(len(rows or ())):
            context.set_response_header(index, "x-served", context.get_request_header(index, "x-caller"))
        return rows and [context.get_request_id(index) for index in range(len(rows))]

    sent = [
        v2(entry("x", ["."] * n, datatype="BYTES"), headers={"x-caller": f"c{n}"})._replace(id=f"id{n}") for n in (2, 1)
    ]
    replies = LocalModel(handle, config={"envelope": {"share_calls": True}}).send_batch(sent)
    assert [(data(reply), reply.headers["x-served"]) for reply in replies] == [(["id2", "id2"], "c2"), (["id1"], "c1")]
    assert len(contexts) == 2
    assert contexts[0] is contexts[1]


def test_a_status_that_the_handler_sets_reaches_its_request_alone():
    def handle(rows, context):
        for index, row in enumerate(rows or ()):
            context.set_response_status(int(row["data"][0]), "étrange\r\n", index)
        return rows and ["why not"] * len(rows)

    refused, created = LocalModel(handle).send_batch([v2(entry("x", [409])), v2(entry("x", [201]))])
    assert (error(refused, 409), created.status, created.json()["outputs"][0]["data"]) == ("why not", 201, ["why not"])


def test_headers_that_would_kill_the_worker_or_split_the_response_are_mended():
    def handle(rows, context):
        if rows:
            for name, value in {
                "x-count": 3,
                "x-text": "a\r\nb: c",
                "bad name": "x",
                "Content-Type": "text/html",
            }.items():
                context.set_response_header(0, name, value)
        return [1]

    assert LocalModel(handle).send(v2(entry("x", [1]))).headers == {
        "x-count": "3",
        "x-text": "a  b: c",
        "content-type": "application/json",
    }


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"\xff\xd8\xff", {"Content-Type": "image/jpeg"}),
        (b'{"inputs": "text"}', JSON),
        (b"{broken", JSON),
        (b"1,2", {"Content-Type": "text/csv"}),
        (b"x", {"Content-Encoding": "br"}),
        (b"", {}),
    ],
)
def test_auto_leaves_other_requests_alone(body, headers):
    reply = SHOW.send(body, headers)
    assert (reply.body.decode(), reply.headers) == (repr({"body": bytearray(body)}), {})


def test_a_model_can_opt_out():
    model = LocalModel(
        per_row(lambda row: bytes(row["body"])),
        "oip",
        config={"envelope": {"enabled": False}, "continuousBatching": True},
    )
    assert model.send(b"raw").body == b"raw"


def test_each_row_has_its_own_parameters():
    model = LocalModel(per_row(lambda row: row["parameters"].pop("k", 0)))
    assert data(model.send(v2(entry("x", ["a", "b", "c"], datatype="BYTES"), parameters={"k": 5}))) == [5, 5, 5]


@pytest.mark.parametrize("instances", [3, None])
def test_instances_that_are_no_list_are_the_handlers_own_field(instances):
    model = LocalModel(per_row(lambda row: bytes(row["body"])))
    assert model.send({"instances": instances}).json() == {"instances": instances}


def test_npy_with_no_content_type_is_held_to_the_schema():
    declared = {"envelope": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]}}
    model = LocalModel(per_row(lambda row: 0), config=declared)
    assert "expects 'x'" in error(model.send(npy(np.zeros((1, 5)))), 400)
