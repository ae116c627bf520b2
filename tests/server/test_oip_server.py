"""service_envelope=oip on a real TorchServe, with its default limits and request decoding."""

import json
import os
import signal
import time
from functools import partial

import grpc
import numpy as np
import pytest
import requests
import tritonclient.http as triton
from support.rig import HANDLERS, together, torchserve, wait_for
from support.wire import data, entry, error

pytestmark = pytest.mark.server

BATCH = {"batchSize": 4, "maxBatchDelay": 3000}
COMMANDS = HANDLERS / "probe_rows:commands"
MODELS = {
    "rows": {"handler": COMMANDS, "config": {"responseTimeout": 3, "jobQueueSize": 2}},
    "my__rows": {"handler": COMMANDS},
    "rows4": {"handler": COMMANDS, "config": BATCH},
    "tensors": {"handler": HANDLERS / "probe_tensors.py", "version": "7"},
    "opted_in": {"handler": HANDLERS / "opted_in.py"},
    "streams": {"handler": HANDLERS / "probe_rows:streams", "config": {**BATCH, "batchSize": 2}},
    "awaits": {"handler": HANDLERS / "probe_rows:awaits", "config": {"asyncCommunication": True}},
    "sequences": {
        "handler": HANDLERS / "probe_rows:accumulates",
        "config": {
            "sequenceBatching": True,
            "batchSize": 2,
            "maxNumSequence": 2,
            "sequenceMaxIdleMSec": 60_000,
            "maxSequenceJobQueueSize": 4,
        },
    },
}
REFUSED = {
    "misspelt": {"handler": COMMANDS, "config": {"envelope": {"splitt": True}, "maxRetryTimeoutInSec": 1}},
    "continuous": {"handler": COMMANDS, "config": {"continuousBatching": True, "maxRetryTimeoutInSec": 1}},
}


@pytest.fixture(scope="module")
def server():
    with torchserve(MODELS | REFUSED, "oip", wait=MODELS) as started:
        yield started


@pytest.fixture
def infer(server):
    def send(model, *entries, headers=None):
        return requests.post(
            f"{server.url}/v2/models/{model}/infer", json={"inputs": entries}, headers=headers, timeout=60
        )

    return send


def resumes(infer):
    return wait_for(lambda: infer("rows", entry("x", [1])).ok, 90)


def test_tritons_client(server):
    array = np.arange(6, dtype="float16").reshape(2, 3)
    sent = triton.InferInput("x", [2, 3], "FP16").set_data_from_numpy(array)
    result = triton.InferenceServerClient(server.url.removeprefix("http://")).infer(
        "tensors", [sent], request_id="mine"
    )
    assert np.array_equal(result.as_numpy("x"), array)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("mine", "7")


def test_a_batch_shares_one_call(infer):
    assert [data(response) for response in together(*[partial(infer, "rows4", entry("count", [0]))] * 4)] == [[4]] * 4


def test_faults_in_a_batch_cost_their_own_callers(infer):
    sent = [entry("crash", [0]), entry("x", [1], [2]), entry("large", [7e6]), entry("odd-header", [5])]
    crashed, misshapen, oversized, served = together(*[partial(infer, "rows4", one) for one in sent])
    assert crashed.headers["x-request-id"] in error(crashed, 500)
    assert "secret" not in crashed.text
    assert "needs 2 elements" in error(misshapen, 400)
    assert "limit of 6,553,500" in error(oversized, 413)
    assert (data(served), served.headers["x-count"]) == ([5], "1")


def test_trace_headers_reach_the_handler_and_come_back(infer):
    response = infer("rows", entry("trace", [0]), headers={"TraceParent": "00-ab-cd-01"})
    assert (data(response), response.headers["traceparent"]) == (["00-ab-cd-01"], "00-ab-cd-01")


def test_a_callers_own_explain_header_changes_nothing(server):
    def send(verb, claimed):
        body = {"inputs": [entry("explained", [0])]}
        return data(
            requests.post(f"{server.url}/v2/models/rows4/{verb}", json=body, headers={"Explain": claimed}, timeout=20)
        )

    calls = [partial(send, verb, claimed) for verb in ("explain", "infer") for claimed in ("True", "False")]
    assert together(*calls) == [["True"], ["True"], ["False"], ["False"]]


def test_a_models_name_does_not_make_it_a_workflow_step(server):
    body = {"inputs": [entry("x", [1])]}
    assert data(requests.post(f"{server.url}/models/my__rows/invoke", json=body, timeout=20)) == [1]


def test_our_server_can_say_by_which_route_a_call_came(server):
    def answer(path, **headers):
        headers["Content-Type"] = "text/plain"
        return requests.post(server.url + path, '{"inputs": [{}]}', headers=headers, timeout=20).content

    claimed = answer("/predictions/tensors", **{"envelopes-route": "sagemaker"})
    assert claimed == answer("/models/tensors/invoke") != answer("/predictions/tensors")


def test_forms(server):
    url, body = f"{server.url}/v2/models/rows/infer", json.dumps({"inputs": [entry("x", [1])]})
    curls_default = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "Content-Type: application/json" in error(requests.post(url, body, headers=curls_default, timeout=20), 400)
    assert data(requests.post(url, files={"data": ("request.json", body, "application/json")}, timeout=20)) == [1]


def test_handlers_with_their_own_envelope_are_not_wrapped_twice(server, infer):
    assert data(infer("opted_in", entry("x", [2]))) == [4]
    for model, instance, prediction in [("opted_in", {"data": [2]}, [4]), ("tensors", [2], [2])]:
        response = requests.post(f"{server.url}/v1/models/{model}:predict", json={"instances": [instance]}, timeout=20)
        assert response.json() == {"predictions": [prediction]}


def test_describe_gives_metadata_for_a_handler_that_cannot_describe_itself(server):
    (described,) = requests.get(f"{server.management}/models/rows?customized=true", timeout=20).json()
    assert described["customizedMetadata"]["name"] == "rows"


def test_torchserves_own_grpc_service_is_told_of_errors(server):
    def predict(body):
        def field(number, value):
            return bytes([number << 3 | 2, len(value)]) + value

        with grpc.insecure_channel(server.grpc) as channel:
            call = channel.unary_unary("/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions")
            return call(field(1, b"rows") + field(3, field(1, b"data") + field(2, body)), timeout=20)

    assert b'"data":[1]' in predict(json.dumps({"inputs": [entry("x", [1], datatype="INT8")]}).encode())
    with pytest.raises(grpc.RpcError, match="not valid JSON"):
        predict(b"{")


def test_streams_of_one_batch_go_to_their_own_callers(infer):
    responses = together(*[partial(infer, "streams", entry("x", [text], datatype="BYTES")) for text in "ab"])
    assert [response.text.partition("{")[0] for response in responses] == ["a0 a1 ", "b0 b1 "]


def test_an_async_handler_overtakes_and_fails_alone(infer):
    def timed(seconds):
        return infer("awaits", entry("x", [seconds])), time.monotonic()

    (slow, slow_end), (quick, quick_end), (failed, _) = together(
        *[partial(timed, seconds) for seconds in (2, 0.125, 0)]
    )
    assert (data(slow), data(quick), quick_end < slow_end) == ([0.5], [8], True)
    assert "ZeroDivisionError" in error(failed, 500)


def test_sequences_keep_their_state(infer):
    def totals(step):
        first = infer("sequences", entry("x", [step]), headers={"ts_request_sequence_start": "true"})
        sequence = {"ts_request_sequence_id": first.headers["ts_request_sequence_id"]}
        return [data(first), *(data(infer("sequences", entry("x", [step]), headers=sequence)) for _ in range(2))]

    assert together(partial(totals, 1), partial(totals, 10)) == [[[1], [2], [3]], [[10], [20], [30]]]


@pytest.mark.parametrize(
    "reason", ["envelope.splitt is not a setting", "continuousBatching cannot run behind an envelope"]
)
def test_a_model_is_refused_at_load_with_the_reason(server, reason):
    assert wait_for(lambda: reason in server.log.read_text(errors="replace"))


def test_a_full_queue(infer):
    responses = together(*[partial(infer, "rows", entry("sleep", [0.5]))] * 8)
    assert {response.status_code for response in responses} == {200, 503}
    assert resumes(infer)


@pytest.mark.parametrize("sent", [entry("die", [0]), entry("sleep", [60])], ids=["dies", "times out"])
def test_a_lost_worker_is_an_error_and_is_replaced(infer, sent):
    response = infer("rows", sent)
    assert (response.status_code, "Worker died" in response.json()["message"]) == (500, True)
    assert resumes(infer)


def test_a_worker_killed_while_idle_is_replaced(server, infer):
    os.kill(server.workers("rows")[0]["pid"], signal.SIGKILL)
    assert resumes(infer)
