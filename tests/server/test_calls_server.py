"""Streams, uploads, overlapping calls and the batch's timeout, on a plain TorchServe with no envelope setting."""

import json
from functools import partial

import pytest
import requests
from support.rig import HANDLERS, together, torchserve
from support.wire import data, entry, events

pytestmark = pytest.mark.server

EVENTS = {"Accept": "text/event-stream"}
BATCH = {"maxBatchDelay": 3000}
MODELS = {
    "slow": {"handler": HANDLERS / "probe_calls:slow"},
    "gated": {"handler": HANDLERS / "probe_calls:gated"},
    "overlapping": {"handler": HANDLERS / "probe_calls:overlapping", "config": {"asyncCommunication": True}},
    "generator": {"handler": HANDLERS / "text_models:generator", "config": {**BATCH, "batchSize": 3}},
}


@pytest.fixture(scope="module")
def server():
    listed = {"slow": {"1.0": {**BATCH, "batchSize": 8, "responseTimeout": 5}}}
    with torchserve(MODELS, models=json.dumps(listed)) as started:
        yield started


def post(server, model, text, name="text", **options):
    body = {"inputs": [entry(name, [text], datatype="BYTES")]}
    return requests.post(f"{server.url}/v2/models/{model}/infer", json=body, timeout=60, **options)


def test_our_own_calls_never_cost_the_worker(server):
    (before,) = server.workers("slow")
    responses = together(*[partial(post, server, "slow", "", f"unshared-{n}") for n in range(8)])
    refused = [response for response in responses if response.status_code != 200]
    assert 0 < len(refused) < 7
    assert {(one.status_code, "responseTimeout" in one.json()["error"]) for one in refused} == {(503, True)}
    assert server.workers("slow")[0]["pid"] == before["pid"]


def test_a_piece_leaves_before_the_next_is_made(server, tmp_path):
    with post(server, "gated", str(tmp_path / "gate"), "gate", headers=EVENTS, stream=True) as response:
        lines = filter(None, response.iter_lines(None))
        assert b'"first"' in next(lines)
        (tmp_path / "gate").touch()
        assert [b'"second"' in line for line in lines] == [True]


def test_streams_and_whole_answers_in_one_batch(server):
    marked = {**EVENTS, "envelopes-end-mark": "MARK"}
    sent = [("a b", EVENTS), ("c d", {}), ("e crash", marked)]
    streamed, whole, broken = together(*[partial(post, server, "generator", text, headers=one) for text, one in sent])
    assert ([one["outputs"][0]["data"] for one in events(streamed)], data(whole)) == ([["A "], ["B "]], ["C D "])
    head, _, last = broken.content.partition(b"MARK")[2].partition(b"\n")
    assert (json.loads(head)["status"], last.startswith(b"event: error\n")) == (500, True)


def test_overlapping_calls_keep_their_own_context_and_every_upload(server):
    def ask(user):
        files = [("image", ("a", b"1")), ("image", ("b", b"2"))]
        url = f"{server.url}/predictions/overlapping"
        return requests.post(url, files=files, headers={"x-user": user}, timeout=60).json()

    assert together(partial(ask, "first"), partial(ask, "second")) == [["first1+2"], ["second1+2"]]


def test_every_upload_reaches_an_ordinary_worker(server, tmp_path):
    files = [("gate", ("a", str(tmp_path).encode(), "text/plain")), ("gate", ("b", b"absent"))]
    assert requests.post(f"{server.url}/predictions/gated", files=files, timeout=60).json() == ["firstsecond"]
