"""The same requests to two real TorchServes, one with our envelope and one without, must get the same answers."""

import io
from functools import partial

import pytest
import requests
import torch
from support.rig import HANDLERS, SCRIPTS, run_archiver, together, torchserve
from support.wire import data, entry

pytestmark = pytest.mark.server

PLAIN = {"handler": HANDLERS / "probe_rows:plain"}
SHOWS = {"handler": HANDLERS / "probe_rows:shows"}
TENSORS = {"handler": HANDLERS / "probe_tensors.py", "config": {"batchSize": 3, "maxBatchDelay": 3000}}
WORKFLOW = """models: {min-workers: 1, max-workers: 1, retry-attempts: 0, timeout-ms: 60000}
dag: {first: [left, right], left: [last], right: [last]}
"""
INSTANCES = [
    {"instances": [[1, 2], [3]]},
    {"instances": [{"data": {"b64": "aGk="}, "target": 1}]},
    {"instances": ["é"], "signature_name": "x"},
]


@pytest.fixture(scope="module")
def ours():
    models = {
        "plain": PLAIN,
        "plain2": {**PLAIN, "config": {"batchSize": 2, "maxBatchDelay": 3000}},
        "shows": SHOWS,
        "stock": {**SHOWS, "config": {"envelope": {"stock": True}}},
    }
    with torchserve(models, "auto") as server:
        yield server


@pytest.fixture(scope="module")
def bare():
    with torchserve({"plain": PLAIN, "tensors": TENSORS}) as server:
        yield server


def seen(response):
    return response.status_code, response.reason, response.headers.get("content-type"), response.content


@pytest.mark.parametrize(
    "sent",
    [
        {"data": b"\xff\xd8\xff", "headers": {"Content-Type": "image/jpeg"}},
        {"json": {"inputs": "Hugging Face's form"}},
        {"data": "héllo".encode(), "headers": {"Content-Type": "text/plain"}},
        {"data": {"a": "1", "b": "2"}},
        {"files": {"data": b'{"instances": [1]}', "other": b"x"}},
        {"data": b"x", "params": {"top": "3"}},
        *({"data": command} for command in (b"crash", b"decline", b"status", b"unwritable")),
    ],
    ids=str,
)
def test_what_is_in_no_dialect_is_answered_as_with_no_envelope(ours, bare, sent):
    with_envelope, without = (
        seen(requests.post(f"{server.url}/predictions/plain", **sent, timeout=20)) for server in (ours, bare)
    )
    assert with_envelope == without


def test_a_plain_tensor_result_is_saved_as_torchserve_saves_it(ours):
    body = requests.post(f"{ours.url}/predictions/plain", b"tensor", timeout=20).content
    assert torch.load(io.BytesIO(body), weights_only=True).tolist() == [1, 1]


def test_a_plain_request_fails_alone(ours):
    responses = together(
        *[partial(requests.post, f"{ours.url}/predictions/plain2", body, timeout=20) for body in (b"crash", b"fine")]
    )
    assert [response.status_code for response in responses] == [503, 200]


def test_a_handler_describes_itself_as_with_no_envelope(ours, bare):
    first, second = (
        requests.get(f"{server.management}/models/plain?customized=true", timeout=20).json()[0]
        for server in (ours, bare)
    )
    assert first["customizedMetadata"] == second["customizedMetadata"] == {"row": "{}"}


def test_a_tensor_handler_joins_dialects_with_no_server_setting(bare):
    post = partial(requests.post, timeout=20)
    v2, v1, named = together(
        partial(post, f"{bare.url}/v2/models/tensors/infer", json={"inputs": [entry("count", [0], [1, 1], "INT64")]}),
        partial(post, f"{bare.url}/v1/models/tensors:predict", json={"instances": [{"count": [0]}]}),
        partial(post, f"{bare.url}/models/tensors/invoke", json={"count": [[0]]}),
    )
    assert (data(v2), v1.json(), named.json()) == ([3], {"predictions": [3]}, [3])


def test_a_workflow_runs_and_fails_as_with_no_envelope(ours, bare, tmp_path):
    (tmp_path / "flow.yaml").write_text(WORKFLOW)
    (tmp_path / "steps.py").write_text(
        (HANDLERS / "probe_rows.py").read_text() + "\nfirst = left = right = last = exclaims\n"
    )
    answers = []
    for server in (ours, bare):
        command = [
            SCRIPTS / "torch-workflow-archiver",
            "--workflow-name",
            "flow",
            "--spec-file",
            "flow.yaml",
            "--handler",
            "steps.py",
        ]
        run_archiver([*command, "--export-path", server.log.parent / "store"], cwd=tmp_path)
        requests.post(f"{server.management}/workflows?url=flow.war", timeout=120).raise_for_status()
        responses = [
            requests.post(f"{server.url}/wfpredict/flow", body, timeout=60)
            for body in (b'{"instances": [1]}', b"crash")
        ]
        answers.append([(response.status_code, response.content) for response in responses])
    assert answers[0] == answers[1]
    assert (answers[0][0], answers[0][1][0]) == ((200, b'{"instances": [1]}!!+{"instances": [1]}!!!'), 500)


@pytest.mark.parametrize(
    ("envelope", "verbs", "ours_like_it"),
    [
        ("kserve", ["predict", "explain"], {"stock": INSTANCES}),
        # Unlike kserve, the stock json envelope decodes base64, as ours does by default.
        ("json", ["predict"], {"shows": INSTANCES[:2], "stock": INSTANCES[::2]}),
    ],
)
def test_tfserving_is_a_drop_in_for_the_stock_envelopes(ours, envelope, verbs, ours_like_it):
    def answers(server, model, bodies):
        return [
            requests.post(f"{server.url}/v1/models/{model}:{verb}", json=body, timeout=20).json()
            for verb in verbs
            for body in bodies
        ]

    with torchserve({"shows": SHOWS}, envelope) as stock:
        for model, bodies in ours_like_it.items():
            expected = answers(stock, "shows", bodies)
            assert answers(ours, model, bodies) == expected
            assert all("predictions" in answer or "explanations" in answer for answer in expected)
