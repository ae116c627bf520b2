"""Canaries and shadows."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import requests
import tritonclient.grpc as triton
from support.rig import together, wait_for
from support.rollouts import managed, pack

from envelopes._protocols import tfserving_grpc, v2_grpc
from envelopes._protocols.model import Model
from envelopes._server.comparer import compare
from envelopes._tensors.tensor import Outputs, Tensor

# Each version adds its own OFFSET. The shadows misbehave when asked to.
ADDS = """
import os, time
import numpy as np
from envelopes import TensorHandler

class Adds(TensorHandler):
    def predict(self, inputs, parameters):
        if "text" in inputs:
            return ({"generated_text": [word]} for word in ("it is ", str(OFFSET)))
        if OFFSET and parameters.get("shadow") == "crash":
            os._exit(1)
        while OFFSET and os.path.exists(parameters.get("shadow", "")):
            time.sleep(0.01)
        return {"y": np.full(parameters.get("size", 1), OFFSET + 1, np.float32)}
"""
PIPELINE = """
from envelopes import Model, TensorHandler

class Outer(TensorHandler):
    part = Model("m")

    def predict(self, inputs):
        return {"y": self.part.infer(inputs)["y"]}
"""
COUNTS = """
from envelopes import TensorHandler

class Counts(TensorHandler):
    steps = {}

    def predict(self, inputs, parameters):
        key = parameters["sequence_id"]
        self.steps[key] = self.steps.get(key, 0) + 1
        return {"y": [self.steps[key]]}
"""
OFFSETS = {"1.0": 0, "2.0": 0.5, "3.0": 1e-6}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    store = tmp_path_factory.mktemp("traffic") / "store"
    for version, offset in OFFSETS.items():
        pack(store, f"OFFSET = {offset}\n{ADDS}", version, f"{version}.mar", config={"jobQueueSize": 40})
    pack(store, PIPELINE, file_name="outer.mar", name="outer")
    for version in "12":
        config = {"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000, "maxNumSequence": 20}
        pack(store, COUNTS, version, f"counts{version}.mar", "counts", config)
    with managed(store) as served:
        yield served


@pytest.fixture
def served(running):
    server, manage = running

    def split(**body):
        response = manage("PUT", "/models/m/traffic", json=body)
        assert response.ok, response.text

    def counts(total):
        def settled():
            found = manage("GET", "/models/m/traffic").json()
            return found if found["compared"] + found["skipped"] + found["dropped"] >= total else None

        return {
            key: value for key, value in wait_for(settled, 30).items() if value and key not in ("weights", "shadow")
        }

    return server, manage, split, counts


def answer(server, headers=None, path="m", **parameters):
    body = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}], "parameters": parameters}
    response = requests.post(f"{server.url}/v2/models/{path}/infer", json=body, headers=headers, timeout=30)
    assert response.ok, response.text
    return response.json()["model_version"], response.json()["outputs"][0]["data"][0]


def over_http(*arguments, **keywords):
    return answer(*arguments, **keywords)[0]


def over_grpc(client):
    tensor = triton.InferInput("x", [1], "FP32")
    tensor.set_data_from_numpy(np.ones(1, np.float32))
    return client.infer("m", [tensor]).get_response().model_version


def completion(server, stream=False):
    body = {"model": "m", "prompt": "a", "stream": stream}
    response = requests.post(f"{server.url}/v1/completions", json=body, timeout=30)
    assert response.ok, response.text
    return response.text if stream else response.json()["choices"][0]["text"]


@pytest.mark.server
def test_a_canary_gets_its_share_on_every_route_until_a_default_is_set(served):
    server, manage, split, _ = served
    split(weights={"1.0": 3, "2.0": 1, "3.0": 0})
    with triton.InferenceServerClient(server.grpc) as client:
        for call, canary in [
            (partial(over_http, server), "2.0"),
            (partial(over_grpc, client), "2.0"),
            (partial(completion, server), "it is 0.5"),
            (partial(answer, server, path="outer"), ("1.0", 1.5)),
        ]:
            seen = Counter(call() for _ in range(160))
            assert (len(seen), 10 < seen[canary] < 75) == (2, True), seen
    sequences = [{over_http(server, {"ts_request_sequence_id": str(one)}) for _ in range(4)} for one in range(16)]
    assert {*map(frozenset, sequences)} == {frozenset(["1.0"]), frozenset(["2.0"])}
    assert over_http(server, path="m/versions/3.0") == "3.0"
    assert manage("PUT", "/models/m/3.0/set-default").ok
    assert {over_http(server) for _ in range(20)} == {"3.0"}
    assert manage("GET", "/models/m/traffic").json()["weights"] == {"3.0": 100}


@pytest.mark.server
@pytest.mark.parametrize(
    ("shadow", "found"), [("2.0", {"differing": 5, "largest_difference": 0.5}), ("3.0", {"differing": 2})]
)
def test_a_shadow_is_compared_within_the_tolerance_and_never_heard(served, shadow, found):
    server, _, split, counts = served
    split(weights={"1.0": 100}, shadow=shadow)
    with triton.InferenceServerClient(server.grpc) as client:
        assert (over_http(server), over_grpc(client), completion(server)) == ("1.0", "1.0", "it is 0")
    assert str(OFFSETS[shadow]) not in completion(server, stream=True)
    assert requests.post(f"{server.url}/v2/models/m/infer", "{", timeout=30).status_code == 400
    over_http(server, path="m/versions/1.0")
    assert answer(server, path="outer") == ("1.0", 1)
    assert counts(6) == {"compared": 5, "skipped": 1, **found}


@pytest.mark.server
def test_a_shadow_that_hangs_holds_a_bounded_number_of_copies_and_bytes(served, tmp_path):
    server, _, split, counts = served
    (hold := tmp_path / "hold").touch()
    split(weights={"1.0": 100}, shadow="2.0")
    assert {over_http(server, shadow=str(hold)) for _ in range(50)} == {"1.0"}
    assert counts(30) == {"dropped": 30}
    hold.unlink()
    assert counts(50)["compared"] == 20

    hold.touch()
    split(weights={"1.0": 100}, shadow="2.0")
    body = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}
    body["parameters"] = {"shadow": str(hold), "size": 5 << 20, "binary_data_output": True}
    assert all(requests.post(f"{server.url}/v2/models/m/infer", json=body, timeout=30).ok for _ in range(5))
    assert counts(2) == {"dropped": 2}
    split(weights={})
    hold.unlink()


@pytest.mark.server
def test_a_default_that_crashes_as_a_shadow_fails_no_caller_and_no_probe(served):
    server, _, split, counts = served
    split(weights={"1.0": 100}, shadow="3.0")
    for _ in range(3):
        assert over_http(server, shadow="crash") == "1.0"
        probes = ["health/ready", "models/m/ready"] * 10
        assert all(requests.get(f"{server.url}/v2/{probe}", timeout=10).ok for probe in probes)
    assert counts(3) == {"compared": 3, "differing": 3, "errors": 3}


@pytest.mark.server
def test_a_canary_that_crashes_fails_no_probe(served):
    server, _, split, _ = served
    split(weights={"1.0": 9, "2.0": 1})
    body = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}], "parameters": {"shadow": "crash"}}
    for _ in range(3):
        assert requests.post(f"{server.url}/v2/models/m/versions/2.0/infer", json=body, timeout=30).status_code == 500
        assert all(requests.get(f"{server.url}/v2/health/ready", timeout=10).ok for _ in range(10))


@pytest.mark.server
def test_a_sequence_stays_with_its_version_while_the_split_changes(served):
    server, manage, _, _ = served
    steps = []
    for step, weights in enumerate([{"1": 1, "2": 1}, {"1": 1, "2": 1}, {"1": 1}, {"2": 1}]):
        assert manage("PUT", "/models/counts/traffic", json={"weights": weights}).ok
        steps.append([answer(server, path="counts", sequence_id=one, sequence_start=not step) for one in range(1, 19)])
    assert {*zip(*steps)} == {tuple((version, count) for count in (1, 2, 3, 4)) for version in "12"}


@pytest.mark.server
def test_a_bad_split_is_named_and_changes_nothing(served):
    _, manage, split, _ = served
    split(weights={"1.0": 1}, shadow="2.0")
    before = manage("GET", "/models/m/traffic").json()
    for body, status, words in [
        ({}, 400, "send JSON"),
        ({"weight": {}}, 400, "did you mean weights"),
        ({"weights": {"1.0": 0}}, 400, "not 0 to all"),
        ({"weights": {"1.0": -1, "2.0": 2}}, 400, "a number"),
        ({"weights": {"1.0": True}}, 400, "a number"),
        ({"weights": {"1.0": float("nan")}}, 400, "a number"),
        ({"weights": ["1.0"]}, 400, "a number"),
        ({"weights": {"1.0": 1, "1": 0}}, 404, "does not exist"),
        ({"shadow": "9"}, 404, "does not exist"),
        ({"shadow": 2.0}, 400, "must be text"),
        ({"shadow": "1.0"}, 400, "cannot be the shadow"),
    ]:
        response = manage("PUT", "/models/m/traffic", data=json.dumps(body))
        assert (response.status_code, words in response.text) == (status, True), (body, response.text)
    assert manage("PUT", "/models/m/traffic", json=before).json() == before
    assert manage("PUT", "/models/m/traffic", json={"shadow": None}).json() == {**before, "shadow": None}


@pytest.mark.server
def test_removing_a_version_that_has_traffic_loses_no_request(served):
    server, manage, split, _ = served
    split(weights={"1.0": 1, "2.0": 1}, shadow="3.0")

    def call_on():
        seen = [over_http(server)]
        while manage("GET", "/models/m/2.0").ok or len(seen) < 20:
            seen.append(over_http(server))
        return over_http(server)

    removed, *last = together(partial(manage, "DELETE", "/models/m/2.0"), *[call_on] * 4)
    assert (removed.ok, last) == (True, ["1.0"] * 4)
    assert manage("GET", "/models/m/traffic").json()["weights"] == {"1.0": 1}
    assert manage("POST", "/models?url=2.0.mar&initial_workers=1").ok


@pytest.mark.server
def test_a_removal_never_hands_callers_to_the_shadow(served):
    server, manage, split, _ = served
    assert manage("PUT", "/models/m/3.0/set-default").ok
    split(weights={"1.0": 1}, shadow="3.0")
    assert manage("DELETE", "/models/m/1.0").status_code == 403
    split(weights={"1.0": 9, "3.0": 1}, shadow="2.0")
    assert manage("DELETE", "/models/m/3.0").ok  # the canary, though it is the default
    split(weights={})
    assert over_http(server) == "1.0"
    assert manage("POST", "/models?url=3.0.mar&initial_workers=1").ok


@pytest.mark.server
def test_a_shadow_that_is_turned_off_leaves_no_split(served):
    server, manage, split, _ = served
    assert manage("PUT", "/models/m/1.0/set-default").ok
    split(shadow="2.0")
    split(shadow=None)
    store = Path(server.process.args[server.process.args.index("--model-store") + 1])
    assert "weights" not in json.loads((store / ".envelopes-state.json").read_text())["models"]["m"]


@pytest.mark.server
def test_a_shadow_that_hangs_can_be_removed(served, tmp_path):
    server, manage, split, _ = served
    (hold := tmp_path / "hold").touch()
    split(weights={"1.0": 1}, shadow="2.0")
    assert {over_http(server, shadow=str(hold)) for _ in range(3)} == {"1.0"}
    assert manage("DELETE", "/models/m/2.0").ok
    assert "past its responseTimeout" not in server.output()
    assert manage("POST", "/models?url=2.0.mar&initial_workers=1").ok


@pytest.mark.parametrize(("codec", "is_raw"), [(v2_grpc, True), (v2_grpc, False), (tfserving_grpc, False)])
def test_protobuf_is_compared_by_its_values(codec, is_raw):
    def answer(version, number=1.0, text=b"a", shape=(2,)):
        outputs = Outputs({"y": Tensor("y", np.full(shape, number, np.float32)), "z": Tensor("z", [text])})
        return v2_grpc.HEADERS, [codec.Answer(Model("m", version), version, (), is_raw).piece(outputs)]

    others = (
        answer("2", 1.000001),
        answer("2", 3),
        answer("2", np.nan),
        answer("2", text=b"\xff"),
        answer("2", shape=(1, 2)),
    )
    verdicts = [compare(codec.NAME, answer("1"), other) for other in others]
    assert verdicts == [(False, 0), (True, 2), (True, 0), (True, 0), (True, 0)]
