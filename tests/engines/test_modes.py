"""Workflows, sequence batching and continuous batching. Tests that take `url` also run on a real TorchServe."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import requests
import tritonclient.grpc
import tritonclient.http
import yaml
from support.gateway import gateway
from support.rig import HANDLERS, SCRIPTS, archive, free_ports, run_archiver, together, torchserve, wait_for
from support.wire import data, entry

pytestmark = pytest.mark.server

MODES = Path(__file__).parent / "handlers" / "modes.py"
TOTALS, COUNTDOWN, STEP = (MODES.with_name(f"modes:{name}") for name in ("totals", "countdown", "step"))
SEQUENCES = {"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000, "maxSequenceJobQueueSize": 10, "maxBatchDelay": 5}
PAIR = {"minWorkers": 2, "maxWorkers": 2}
CONTINUOUS = {"continuousBatching": True, "batchSize": 2, "maxBatchDelay": 5}
BOTH = {
    "totals": (TOTALS, {**SEQUENCES, **PAIR, "batchSize": 4, "maxNumSequence": 50}),
    "one": (TOTALS, {**SEQUENCES, "continuousBatching": True}),
    "countdown": (COUNTDOWN, CONTINUOUS),
}
OURS = {"unhurried": (TOTALS, {"sequenceBatching": True, "maxBatchDelay": 1, **PAIR})}
FLOWS = {
    "joins": {"models": {"model": {"url": "node.mar"}}, "dag": {"first": ["model", "last"], "model": ["last"]}},
    "forks": {"models": {"retry-attempts": 0}, "dag": {"first": ["left", "last"]}},
}


def workflow(store, name, spec, steps="first = left = last = step"):
    (scratch := store.parent / name).mkdir()
    (scratch / "flow.yaml").write_text(yaml.safe_dump(spec))
    (scratch / "steps.py").write_text(f"{MODES.read_text()}\n{steps}\n")
    command = [SCRIPTS / "torch-workflow-archiver", "--workflow-name", name, "--spec-file", "flow.yaml"]
    run_archiver([*command, "--handler", "steps.py", "--export-path", store], cwd=scratch)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("modes") / "store"
    for name, model in {**BOTH, "node": (STEP, None)}.items():
        archive(store, name, *model)
    for name, spec in FLOWS.items():
        workflow(store, name, spec)
    return store


@pytest.fixture(scope="module")
def management():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


@pytest.fixture(scope="module")
def ours(store, management):
    own = shutil.copytree(store, store.parent / "own" / "store")
    for name, model in OURS.items():
        archive(own, name, *model)
    archive(own, "sampled", HANDLERS / "sampled.py")
    steps = "def relay(rows, context):\n    return rows and [rows[0]['body']]"
    workflow(own, "typed", {"models": {"model": {"url": "sampled.mar"}}, "dag": {"relay": ["model"]}}, steps)
    with gateway(own, "--management-port", management.rpartition(":")[2]) as running:
        assert "java" not in [process.name() for process in running.family()]
        yield running
        assert "never retrieved" not in running.output()


@pytest.fixture(scope="module")
def theirs(store):
    with torchserve({}, store=store, wait=BOTH) as oracle:
        for name in FLOWS:
            shutil.copy(store / f"{name}.war", oracle.log.parent / "store")
            requests.post(f"{oracle.management}/workflows?url={name}.war", timeout=120).raise_for_status()
        yield oracle


@pytest.fixture(params=["ours", "theirs"])
def url(request):
    return request.getfixturevalue(request.param).url


def send(url, model, text, sequence=None, route="predictions", headers=None, **options):
    headers = {"Content-Type": "application/octet-stream", "ts_request_sequence_id": sequence, **(headers or {})}
    return requests.post(f"{url}/{route}/{model}", str(text), headers=headers, timeout=30, **options)


@pytest.mark.parametrize("name", FLOWS)
@pytest.mark.parametrize("text", ["a", "fail"])
def test_a_workflow_answers_and_fails_in_torchserves_bytes(ours, theirs, name, text):
    first, second = (send(one.url, name, text, None, "wfpredict", {"x-own": "mine"}) for one in (ours, theirs))
    assert first.status_code == second.status_code == (500 if text == "fail" else 200)
    assert (first.json(), first.headers["content-type"]) == (second.json(), second.headers["content-type"])


def test_a_workflows_callers_each_get_their_own_answer_and_its_nodes_are_hidden(ours):
    answers = together(*(partial(send, ours.url, "joins", f"<{number}>") for number in range(4)))
    assert [[one.text.count(f"<{number}>") for number in range(4)] for one in answers] == (2 * np.eye(4)).tolist()
    assert send(ours.url, "joins__first", "a").status_code == 404


def test_a_tensor_handler_reads_its_parents_answer_whatever_the_caller_sent(ours):
    body = json.dumps({"inputs": [entry("features", [1, 2, 3], [1, 3])]})
    assert send(ours.url, "typed", body, headers={"Content-Type": "text/csv"}).json()["outputs"][0]["data"] == [2, 4, 6]


def test_a_workflow_is_unloaded_with_its_nodes_and_loaded_again(ours, management):
    before = len(ours.workers())
    assert requests.post(f"{management}/v2/repository/models/forks/unload", timeout=30).ok
    assert (send(ours.url, "forks", "a").status_code, len(ours.workers())) == (404, before - 3)
    assert requests.post(f"{management}/v2/repository/models/forks/load", timeout=30).ok
    assert send(ours.url, "forks", "a").ok


def test_each_sequence_stays_with_its_worker(url):
    def count(step):
        return [send(url, "totals", step, f"s{step}").json() for _ in range(4)]

    steps = [1, 10, 100, 1000]
    assert together(*(partial(count, step) for step in steps)) == [[step * n for n in range(1, 5)] for step in steps]


def test_a_request_with_no_id_starts_a_sequence(url):
    key = send(url, "totals", 2).headers["ts_request_sequence_id"]
    assert (key[:7], send(url, "totals", 3, key).json()) == ("ts-seq-", 5)


def test_a_sequence_keeps_its_place_until_its_handler_ends_it(url):
    assert send(url, "one", 1, "a").ok
    assert (send(url, "one", 1, "b").status_code, send(url, "one", 0, "a").json()) == (503, 1)
    wait_for(lambda: send(url, "one", 0, "b").ok, 5)


def test_with_no_idle_time_a_sequence_holds_no_place_but_keeps_its_worker(ours):
    assert [send(ours.url, "unhurried", 1, f"s{n}").json() for _ in range(3) for n in range(5)] == sorted([1, 2, 3] * 5)


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
def test_tritons_sequence_id_needs_no_header(ours, protocol):
    address = ours.grpc if protocol is tritonclient.grpc else ours.url.removeprefix("http://")
    with protocol.InferenceServerClient(address) as client:

        def add(key, starts=False):
            tensor = protocol.InferInput("x", [1], "INT32").set_data_from_numpy(np.int32([2]))
            return client.infer("totals", [tensor], sequence_id=key, sequence_start=starts).as_numpy("x").item()

        assert [add(7, True), add("b", True), add(7), add("b"), add(7), add(7, True)] == [2, 2, 4, 4, 6, 2]


def test_a_header_and_a_parameter_that_differ_are_refused(ours):
    body = {"inputs": [entry("x", [1])], "parameters": {"sequence_id": 8}}
    post = partial(requests.post, f"{ours.url}/v2/models/totals/infer", json=body, timeout=30)
    assert (post(headers={"ts_request_sequence_id": "9"}).status_code, data(post())) == (400, [1])


def test_a_sequence_whose_worker_has_died_is_refused_until_it_starts_again(ours):
    assert [send(ours.url, "unhurried", number, "doomed").status_code for number in (5, -1, 5)] == [200, 500, 409]
    assert send(ours.url, "unhurried", 1, "doomed", headers={"ts_request_sequence_start": "true"}).json() == 1


def test_a_sequence_stays_with_its_version(ours, store, management):
    assert send(ours.url, "totals", 5, "early").json() == 5
    archive(store.parent / "own" / "store", "totals", TOTALS, SEQUENCES, "2.0", file_name="newer.mar")
    assert requests.post(f"{management}/models?url=newer.mar&initial_workers=1", timeout=30).ok
    assert requests.put(f"{management}/models/totals/2.0/set-default", timeout=30).ok
    assert [send(ours.url, model, 1, "early").json() for model in ("totals", "totals/2.0", "totals")] == [6, 1, 7]
    assert requests.put(f"{management}/models/totals/1.0/set-default", timeout=30).ok


def test_a_request_joins_a_running_batch_and_continues_with_an_empty_row(url):
    with send(url, "countdown", 40, stream=True) as long:
        assert send(url, "countdown", 2).text == "2/2/1 1/2/0 0/2/0 "
        steps = [step.split("/") for step in long.text.split()]
    assert [int(step[0]) for step in steps] == list(range(40, -1, -1))
    assert [step[1] for step in steps].count("2") == 3


def test_a_handlers_own_chunks_do_not_make_a_request_continue(url):
    assert send(url, "countdown", "alone").text == "first last"


def test_callers_who_leave_give_up_their_places_in_the_batch(ours):
    with ThreadPoolExecutor() as pool:
        leavers = [send(ours.url, "countdown", 100_000, stream=True) for _ in range(2)]
        waiting = pool.submit(send, ours.url, "countdown", 1)
        for leaver in leavers:
            leaver.close()
        assert waiting.result().text.split()[-1].startswith("0/")
    wait_for(lambda: send(ours.url, "countdown", 0).text == "0/1/1 ", 5)
