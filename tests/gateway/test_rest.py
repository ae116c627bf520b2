import gzip
import http.client
import json
import re
import shlex
import subprocess
from functools import partial

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from support.rig import together, wait_for

pytestmark = pytest.mark.server

FEATURES = {"inputs": [{"name": "features", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}]}


def get(served, path):
    return requests.get(served.url + path, timeout=30)


def post(served, path, body=None, **options):
    return requests.post(served.url + path, json=body, timeout=30, **options)


def verbatim(served, method, path):
    """`requests` would tidy the path."""
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=30)
    connection.request(method, path, b"{}")
    response = connection.getresponse()
    answer = response.status, json.loads(response.read())
    connection.close()
    return answer


def counters(served):
    families = text_string_to_metric_families(get(served, "/metrics").text)
    return {(one.name, *sorted(one.labels.items())): one.value for family in families for one in family.samples}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/", {"status": "alive"}),
        ("/ping", {"status": "Healthy"}),
        ("/v2/health/live", {"live": True}),
        ("/v2/health/ready", {"ready": True}),
        ("/v2/models/sampled/versions/9/ready", {"name": "sampled", "ready": True}),
        ("/v2/models", {"models": ["rows", "sampled", "tokens"]}),
    ],
)
def test_health_and_the_model_list(served, path, body):
    assert get(served, path).json() == body


def test_metadata_comes_from_the_schema(served):
    metadata = get(served, "/v2/models/sampled").json()
    assert metadata["versions"] == ["9.0", "10"]
    assert metadata["inputs"] == [{"name": "features", "datatype": "FP32", "shape": [-1, 3]}]
    assert get(served, "/v2/models/rows").json()["inputs"] == []


def test_tritons_config_has_a_batch_axis_only_if_every_tensor_does(served):
    config = get(served, "/v2/models/sampled/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 3])
    assert get(served, "/v2/models/tokens/config").json()["max_batch_size"] == 8


@pytest.mark.parametrize(("asked", "version"), [("", "10"), ("/versions/9.0", "9.0"), ("/versions/9", "9.0")])
def test_the_highest_version_is_the_default(served, asked, version):
    assert post(served, f"/v2/models/sampled{asked}/infer", FEATURES).json()["model_version"] == version


@pytest.mark.parametrize(("asked", "version"), [("", "10"), ("/versions/0", "10"), ("/versions/9", "9")])
def test_tfserving_counts_versions_in_whole_numbers(served, asked, version):
    body = get(served, f"/v1/models/sampled{asked}/metadata").json()
    signature = body["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert (body["model_spec"]["version"], signature["inputs"]["features"]["dtype"]) == (version, "DT_FLOAT")
    answer = post(served, f"/v1/models/sampled{asked}:predict", {"inputs": [[1, 2, 3]]}).json()
    assert answer == {"outputs": {"doubled": [[2, 4, 6]], "total": 6}}


def test_status_serves_kserve_and_tfserving_clients(served):
    body = get(served, "/v1/models/sampled").json()
    assert (body["name"], body["ready"]) == ("sampled", True)
    assert [(one["version"], one["state"]) for one in body["model_version_status"]] == [
        ("10", "AVAILABLE"),
        ("9", "AVAILABLE"),
    ]
    assert len(get(served, "/v1/models/sampled/versions/9").json()["model_version_status"]) == 1


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/v2/models/absent/ready", 404, "'absent' is not found"),
        ("POST", "/v1/models/sampled/versions/3:predict", 404, "no version '3'"),
        ("GET", "/v1/models/sampled/labels/stable", 400, "label 'stable'"),
        ("GET", "/v2/models/sampled/infer", 405, "takes POST"),
        ("POST", "/invocations", 400, "X-Amzn-SageMaker-Target-Model"),
        ("POST", "/v2/models/sampled/infer", 400, '"inputs"'),
        ("POST", "/v1/models/rows:predict", 400, '"instances"'),
        ("GET", "/models", 404, "no route"),
        ("DELETE", "/models/rows", 404, "no route"),
        ("GET", "/token?type=management", 404, "no route"),
        ("POST", "/v2/models/..%2Fping/infer", 404, "not found"),
        ("POST", "/v2/models/sampled%2F10/infer", 404, "not found"),
        ("POST", "/v2/models/rows%3Fx=1/infer", 404, "not found"),
        ("POST", "/v2/models/rows%0D%0AX:%20y/infer", 404, r"rows\r\nX"),
        ("POST", "/v2/models/%ff%00/infer", 404, "not found"),
        ("GET", "/v2/models/sampled/versions/all", 404, "no version"),
        ("POST", "/predictions/sampled/10%2Fset-default", 404, "no version"),
    ],
)
def test_refusals(served, method, path, status, words):
    found, body = verbatim(served, method, path)
    assert (found, words in body["error"]) == (status, True), body


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tritons_client_round_trips_a_large_binary_tensor(served, compression):
    array = np.arange(2_500_000, dtype="float32").reshape(2, -1)
    with triton.InferenceServerClient(served.url.removeprefix("http://")) as client:
        tensor = triton.InferInput("x", list(array.shape), "FP32").set_data_from_numpy(array)
        result = client.infer("tokens", [tensor], request_compression_algorithm=compression)
    assert np.array_equal(result.as_numpy("x"), array)


def test_a_body_passes_through_chunked_and_still_compressed(served):
    packed = gzip.compress(json.dumps(FEATURES).encode())
    response = post(
        served, "/v2/models/sampled/infer", data=iter([packed[:9], packed[9:]]), headers={"Content-Encoding": "gzip"}
    )
    assert response.json()["outputs"][0]["data"] == [2, 4, 6]


def test_callers_at_once_each_get_their_own_answer(served):
    def call_often(caller):
        with requests.Session() as session:
            for value in range(caller * 100, caller * 100 + 25):
                sent = -4 if value % 5 == 0 else value
                body = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "INT32", "data": [sent]}]}
                response = session.post(
                    f"{served.url}/v2/models/tokens/infer", json=body, headers={"X-Request-Id": str(value)}
                )
                assert response.headers["x-request-id"] == str(value)
                assert response.status_code == 400 if sent < 0 else response.json()["outputs"][0]["data"] == [value]

    together(*(partial(call_often, caller) for caller in range(12)))


def test_a_plain_request_reaches_a_row_handler_as_it_is(served):
    headers = {"Authorization": "Bearer mine", "Describe": "True", "Envelopes-Dialect": "schema", "X-Name": "é"}
    seen = requests.put(f"{served.url}/predictions/rows/1.0/v1/a%20b", b"hello", headers=headers, timeout=30).json()
    assert seen["row"] == {"body": "hello"}
    assert (seen["headers"]["authorization"], seen["headers"]["url_path"]) == ("Bearer mine", "v1/a b")
    assert seen["headers"]["x-name"] == "é"
    assert not {"describe", "envelopes-dialect"} & seen["headers"].keys()
    assert post(served, "/predictions/rows", data={"field": "value"}).json()["row"] == {"field": "value"}
    assert post(served, "/explanations/rows", data=b"x").json()["headers"]["explain"] == "True"


def test_torchserves_route_keeps_its_error_shape(served):
    body = post(served, "/predictions/absent").json()
    assert (body["code"], body["type"]) == (404, "ModelNotFoundException")


def test_invocations(served):
    headers = {"Content-Type": "text/csv", "X-Amzn-SageMaker-Target-Model": "tokens"}
    assert post(served, "/invocations", data="1,2\n", headers=headers).text.strip() == "1,2"
    assert post(served, "/invocations?model_name=rows&k=a%26b", data=b"x").json()["row"]["k"] == "a&b"
    assert post(served, "/models/rows/invoke", data=b"x").json()["row"] == {"body": "x"}


def test_the_log_is_quiet(served):
    earlier = served.output().count("a secret")
    assert post(served, "/v2/models/sampled/infer", FEATURES).ok
    post(
        served,
        "/v2/models/rows/infer",
        {"inputs": [{**FEATURES["inputs"][0], "name": "crash"}]},
    )
    wait_for(lambda: served.output().count("a secret") > earlier)
    assert "[sampled_" not in served.output()


def test_metrics_count_by_model_version_and_method(served):
    before = counters(served)
    for body in (FEATURES, FEATURES, {}):
        post(served, "/v2/models/sampled/versions/9/infer", body)
    post(served, "/v2/models/invented/infer", FEATURES)
    grown = {key: value - before.get(key, 0) for key, value in counters(served).items()}
    labels = ("method", "v2.infer"), ("model", "sampled"), ("version", "9.0")
    assert (
        grown[("envelopes_requests_total", *labels)]
        == grown[("envelopes_request_duration_seconds_count", *labels)]
        == 3
    )
    assert grown[("envelopes_request_errors_total", *sorted([*labels, ("status", "400")]))] == 1
    assert grown["envelopes_requests_total", labels[0], ("model", ""), ("version", "")] == 1
    assert "invented" not in get(served, "/metrics").text


def test_the_printed_example_runs(served):
    command = wait_for(lambda: re.search(r"^    (curl .*)$", served.output(), re.MULTILINE))[1]
    assert "outputs" in json.loads(subprocess.run(shlex.split(command), capture_output=True, check=True).stdout)
