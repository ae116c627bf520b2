"""Which handlers `pack` lets requests share a call of."""

from pathlib import Path

import numpy as np
import pytest
import requests
from packing.tools import loaded, succeeds
from support.rig import together, torchserve

from envelopes import Message, Tensor, TensorHandler
from envelopes._archive import read_archive
from envelopes._pack.trial.sharing import _obstacle_to_joining
from envelopes._protocols import v2
from envelopes.testing import LocalModel

ONE_BY_CHANCE = np.float32([[1, 20]])
FILTER = """import envelopes

class Filter(envelopes.TensorHandler):
    def predict(self, inputs):
        return {"y": inputs["x"][inputs["x"] > 10]}
"""
CENTRED_ROWS = """import numpy as np

def handle(rows, context):
    if rows:
        values = np.array([row["data"] for row in rows])
        return (values - values.mean()).tolist()
"""
WEIGHTS = np.random.default_rng(0).random((2, 3), np.float32)


def obstacle(function, sample):
    model = LocalModel(type("Handler", (TensorHandler,), {"predict": lambda self, inputs: function(inputs["x"])}))

    def run(call):
        reply = model.send(*v2.write_request(call.values(), binary=True))
        return v2.read_response(Message(bytearray(reply.body), reply.headers)).outputs

    return _obstacle_to_joining(run, {"x": Tensor("x", sample)}, 0)


def padded(texts):
    return np.array([list(text.ljust(max(map(len, texts)))) for text in texts]).mean(1)


@pytest.mark.parametrize(
    ("function", "sample", "expected"),
    [
        (lambda x: x[x > 10], ONE_BY_CHANCE, "one row for each"),
        (lambda x: x[x[:, 0] > 0], ONE_BY_CHANCE, "one row for each"),
        (lambda x: {"p": x, "labels": ["cat", "dog"]}, np.ones((2, 2)), "one row for each"),
        (lambda x: [{"value": float(one)} for one in x[x > 10]], ONE_BY_CHANCE, "one row for each"),
        (lambda x: x.T, np.ones((2, 2)), "one row for each"),
        (lambda x: x - x.mean(0), np.zeros((2, 2)), "changes with the rows beside it"),
        (lambda x: x / x.max(), np.int64([[1, 1]]), "changes with the rows beside it"),
        (lambda x: np.sort(x, 0), ONE_BY_CHANCE, "changes with the rows beside it"),
        (padded, [b"a text"], "changes with the rows beside it"),
        (lambda x: x + np.random.default_rng().random(), ONE_BY_CHANCE, "same answer twice"),
    ],
)
def test_what_does_not_keep_rows_is_found(function, sample, expected):
    assert expected in obstacle(function, sample)


@pytest.mark.parametrize(
    ("function", "sample"),
    [
        (lambda x: x @ WEIGHTS, ONE_BY_CHANCE),
        (lambda x: (x * np.float32(1 + 1e-6 * len(x))).tolist(), ONE_BY_CHANCE),
        (lambda x: [{"cat": float(row.sum()) + 1e-7 * len(x)} for row in x], ONE_BY_CHANCE),
        (lambda x: [text.upper() for text in x], [b"a text"]),
        (lambda x: [text.decode().split() for text in x], [b"a text"]),
        (lambda x: [row[row > 10].tolist() for row in x], ONE_BY_CHANCE),
        (lambda x: ~x, np.array([[True, False]])),
    ],
)
def test_what_keeps_rows_may_share_whatever_its_last_digits(function, sample):
    assert obstacle(function, sample) == ""


@pytest.fixture
def _in_folder_with_a_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ONE_BY_CHANCE)


@pytest.mark.usefixtures("_in_folder_with_a_sample")
@pytest.mark.parametrize("source", [FILTER, CENTRED_ROWS], ids=["tensors", "rows"])
def test_the_finding_holds_in_an_archive_with_no_config(source):
    Path("h.py").write_text(source)
    succeeds("pack", "h.py", "--sample-input", "x=x.npy")
    assert "configFile" not in read_archive(Path("model_store/h.mar")).manifest["model"]
    loaded("model_store/h.mar").assert_same_in_batch([{"x": np.float32([[1, 2]])}, {"x": np.float32([[30, 40]])}])


@pytest.mark.usefixtures("_in_folder_with_a_sample")
def test_the_users_own_word_stands_with_a_note():
    Path("h.py").write_text(FILTER)
    Path("c.yaml").write_text("envelope: {share_calls: true}")
    assert "although 'y' does not have" in succeeds(
        "pack", "h.py", "--sample-input", "x=x.npy", "--config-file", "c.yaml"
    )
    assert read_archive(Path("model_store/h.mar")).config == {"envelope": {"share_calls": True}}


@pytest.mark.server
@pytest.mark.usefixtures("_in_folder_with_a_sample")
def test_on_torchserve_the_servers_settings_and_the_finding_both_hold():
    Path("h.py").write_text(CENTRED_ROWS)
    succeeds("pack", "h.py", "--sample-input", "x=x.npy")
    models = '{"h": {"1.0": {"minWorkers": 1, "maxWorkers": 1, "batchSize": 2, "maxBatchDelay": 9000}}}'

    def ask(*values):
        body = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": values}]}
        return requests.post(f"{server.url}/v2/models/h/infer", json=body, timeout=30).json()["outputs"][0]["data"]

    with torchserve({}, "oip", store="model_store", wait=["h"], models=models, default_response_timeout=77) as server:
        (described,) = requests.get(f"{server.management}/models/h", timeout=10).json()
        assert (described["batchSize"], described["responseTimeout"]) == (2, 77)
        assert together(lambda: ask(1, 3), lambda: ask(30, 40)) == [[-1, 1], [-5, 5]]
