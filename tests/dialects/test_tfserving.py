import numpy as np
import pytest
from support.wire import Echo, error, per_row, predicting

from envelopes.testing import LocalModel

ECHO = LocalModel(Echo)
SHOW = LocalModel(per_row(repr), "tfserving")


@pytest.mark.parametrize(
    "instances",
    [
        [1, 2],
        [[1.5], [2.5]],
        ["a", "é"],
        [True],
        [{"a": [1], "b": "x"}, {"a": [2], "b": "y"}],
        [{"n": 1, "image_bytes": {"b64": "aGk="}}],
    ],
)
def test_rows_come_back(instances):
    assert ECHO.send({"instances": instances}).json() == {"predictions": instances}


@pytest.mark.parametrize("inputs", [3, [[1, 2]], {"a": [1, 2, 3], "b": [["x"]]}])
def test_columns_come_back(inputs):
    assert ECHO.send({"inputs": inputs}).json() == {"outputs": inputs}


def test_untyped_values_get_the_default_datatypes_and_name():
    model = LocalModel(predicting(lambda inputs, _: [f"{name} {array.dtype}" for name, array in inputs.items()]))
    assert [model.send({"instances": [value]}).json()["predictions"] for value in (1, 1.0)] == [
        ["input-0 int64"],
        ["input-0 float32"],
    ]


def test_non_finite_values_are_literals():
    assert ECHO.send({"instances": [float("nan"), float("-inf")]}).body == b'{"predictions":[NaN,-Infinity]}'
    assert LocalModel(per_row(lambda row: row)).send({"instances": [float("nan")]}).body == b'{"predictions":[NaN]}'


def test_keys_beside_instances_are_parameters():
    model = LocalModel(predicting(lambda inputs, parameters: inputs["input-0"] * parameters["factor"]))
    assert model.send({"instances": [2], "factor": 3, "signature_name": "serving_default"}).json() == {
        "predictions": [6]
    }


def test_a_row_handler_gets_each_instance_as_a_row():
    body = {"instances": [{"data": {"b64": "aGk="}, "target": 1}, [1, [2]], {"b64": "aGk="}]}
    assert SHOW.send(body).json()["predictions"] == ["{'data': b'hi', 'target': 1}", "[1, [2]]", "b'hi'"]
    stock = LocalModel(per_row(repr), "tfserving", config={"envelope": {"stock": True}})
    assert stock.send(body).json()["predictions"] == list(map(repr, body["instances"]))


def test_a_row_handlers_bytes_names_are_base64():
    model = LocalModel(per_row(lambda row: {"mask_bytes": b"hi", "label": b"hi"}))
    assert model.send({"instances": [1]}).json() == {"predictions": [{"mask_bytes": {"b64": "aGk="}, "label": "hi"}]}


def test_explain_has_its_own_method_and_key():
    class Explaining(Echo):
        def explain(self, inputs):
            return -inputs["input-0"]

    assert LocalModel(Explaining).send({"instances": [2]}, {"explain": "True"}).json() == {"explanations": [-2]}


def test_outputs_that_are_not_rows_point_to_the_columnar_form():
    model = LocalModel(predicting(lambda inputs, _: np.zeros(5)))
    assert '"inputs"' in error(model.send({"instances": [1, 2]}), 400)
    assert model.send({"inputs": [1, 2]}).json() == {"outputs": [0] * 5}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"instances": []}, "one or more"),
        ({"instances": [1], "inputs": [1]}, "either"),
        ({"instances": [{"a": 1}, {"b": 1}]}, "row 1"),
        ({"instances": [[1], [2, 3]]}, "ragged"),
        ({"instances": [{"b64": "*"}]}, "base64"),
        ({"instances": [1], "signature_name": "other"}, "'other' is unknown"),
    ],
)
def test_bad_requests(body, words):
    assert words in error(ECHO.send(body), 400)


def test_a_nan_does_not_change_how_its_neighbours_print():
    assert ECHO.send({"instances": [0.1, None]}).body == b'{"predictions":[0.1,NaN]}'


@pytest.mark.parametrize("count", [1, 2])
def test_a_list_of_objects_has_a_row_for_each_instance(count):
    model = LocalModel(predicting(lambda inputs, _: {"y": [{"a": 1}] * count, "z": inputs["input-0"]}))
    assert model.send({"instances": [7] * count}).json() == {"predictions": [{"y": {"a": 1}, "z": 7}] * count}


@pytest.mark.parametrize(
    ("instance", "row"),
    [
        ([1, 2], [1.0, 2.0]),
        ({"x": [1, 2]}, {"x": [1.0, 2.0]}),
        ({"data": [1, 2], "target": 3}, {"data": [1.0, 2.0], "target": 3}),
    ],
)
def test_a_row_handlers_schema_converts_instances_and_keeps_their_form(instance, row):
    model = LocalModel(
        per_row(repr), config={"envelope": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]}}
    )
    assert model.send({"instances": [instance]}).json() == {"predictions": [repr(row)]}
    assert "expects 'x'" in error(model.send({"instances": [{"data": [1]}]}), 400)
    assert model.send({"inputs": "text"}).body.startswith(b"{'body': bytearray")
