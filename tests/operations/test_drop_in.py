"""One configuration, store and script of calls, on a real TorchServe and under `--drop-in`."""

import contextlib
import json
import os
import subprocess
import zipfile
from functools import partial

import pytest
import requests
from support.rig import SCRIPTS, free_ports, java_environment, stop, together, wait_for
from support.rollouts import pack, saying

pytestmark = pytest.mark.server

LEGACY = """
def handle(rows, context):
    if rows and context.get_request_header(0, "describe") == "True":
        return [{"labels": ["a<b"], "none": None}]
    if rows and rows[0].get("body") == "fail":
        raise ValueError("asked to")
    size = context.system_properties["batch_size"]
    return rows and [{"row": repr(row), "name": context.model_name, "batch": size} for row in rows]
"""
TORCHSERVE = SCRIPTS / "torchserve", "--start", "--foreground", "--ncs", "--model-store", "store"
DROP_IN = SCRIPTS / "envelopes", "serve", "--drop-in", *TORCHSERVE[1:]
INFER, MANAGE = "inference", "management"
TEXT = {"headers": {"Content-Type": "text/plain"}}
SCRIPT = [
    (INFER, "POST", "/predictions/legacy", {"json": {"instances": [1, 2]}}),  # it waits for the worker
    (INFER, "GET", "/ping", {}),
    (INFER, "PUT", "/predictions/legacy/1.0", {"data": "words", **TEXT}),
    (INFER, "POST", "/predictions/legacy", {"data": {"field": "value"}}),
    (INFER, "POST", "/predictions/legacy", {"data": "fail", **TEXT}),
    (INFER, "POST", "/invocations?model_name=legacy", {"json": {"instances": [1]}}),
    (INFER, "POST", "/legacy/predict", {"data": "old", **TEXT}),
    (INFER, "POST", "/predictions/m", {}),
    (INFER, "POST", "/predictions/legacy/9", {}),
    (INFER, "GET", "/metrics", {}),
    (MANAGE, "GET", "/models", {}),
    (MANAGE, "GET", "/models/legacy?customized=true", {}),
    (MANAGE, "GET", "/models/absent", {}),
    (MANAGE, "GET", "/models/legacy/9", {}),
    (MANAGE, "GET", "/elsewhere", {}),
    (MANAGE, "PUT", "/models", {}),
    (MANAGE, "POST", "/models", {}),
    (MANAGE, "POST", "/models?url=absent.mar", {}),
    (MANAGE, "POST", "/models?url=../m.mar", {}),
    (MANAGE, "POST", "/models?url=m.mar&initial_workers=0", {}),
    (MANAGE, "POST", "/models?url=m.mar", {}),
    (INFER, "POST", "/predictions/m", {}),
    (INFER, "POST", "/predictions/m/1.0", {}),
    (MANAGE, "GET", "/models/m?customized=true", {}),
    (MANAGE, "POST", "/models?url=m2.mar&batch_size=4&max_batch_delay=7", {}),
    (MANAGE, "GET", "/models/m/all", {}),
    (MANAGE, "GET", "/models?limit=1", {}),
    (MANAGE, "GET", "/models?limit=5&next_page_token=1", {}),
    (MANAGE, "GET", "/models?limit=&next_page_token=", {}),
    (MANAGE, "GET", "/models?limit=-1", {}),
    (MANAGE, "GET", "/models?limit=1&next_page_token=-1", {}),
    (MANAGE, "PUT", "/models/legacy?number_gpu=10&timeout=0&min_worker=&synchronous=true", {}),
    (MANAGE, "POST", "/models?url=m.mar&model_name=zero&startup_timeout=0&initial_workers=-1&batch_size=", {}),
    (MANAGE, "DELETE", "/models/zero/?timeout=0", {}),
    (MANAGE, "GET", "/workflows", {}),
    (MANAGE, "PUT", "/models/m/3.0/set-default", {}),
    (MANAGE, "PUT", "/models/m/2.0/set-default", {}),
    (INFER, "POST", "/predictions/m", {}),
    (MANAGE, "DELETE", "/models/m", {}),
    (MANAGE, "PUT", "/models/m?min_worker=2&max_worker=1", {}),
    (MANAGE, "PUT", "/models/m/2.0?min_worker=1&max_worker=3&synchronous=true", {}),
    (MANAGE, "PUT", "/models/m?min_worker=0", {}),
    (MANAGE, "DELETE", "/models/m/3.0", {}),
    (MANAGE, "DELETE", "/models/m/1.0", {}),
    (MANAGE, "DELETE", "/models/m", {}),
    (MANAGE, "DELETE", "/models/m", {}),
    (MANAGE, "POST", "/models?url=old.mar&model_name=again&batch_size=2&response_timeout=9&synchronous=false", {}),
    (INFER, "POST", "/predictions/again", {"data": "x", **TEXT}),
    (MANAGE, "GET", "/models/again", {}),
]


@contextlib.contextmanager
def started(home, *command, settings=""):
    ports = dict(zip((INFER, MANAGE, "metrics"), free_ports(3)))
    urls = {role: f"http://127.0.0.1:{port}" for role, port in ports.items()}
    (home / "config.properties").write_text(
        "".join(f"{role}_address={url}\n" for role, url in urls.items())
        + "grpc_inference_port=0\ngrpc_management_port=0\nmodel_store=store\nload_models=legacy=old.mar\n"
        + "default_workers_per_model=1\nenable_model_api=true\ndisable_token_authorization=true\n"
        + "disable_system_metrics=true\n"
        + settings
    )
    variables = {**os.environ, **java_environment(), "TMPDIR": str(home), "TEMP": str(home)}
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(
            [*command, "--ts-config", "config.properties"], cwd=home, env=variables, stdout=log, stderr=log
        )
    try:
        wait_for(lambda: requests.get(f"{urls['metrics']}/metrics", timeout=5).ok, 120, (home / "log").read_text)
        yield urls
    finally:
        stop(process)


def transcript(urls, script=SCRIPT):
    lines = []
    for role, method, path, options in script:
        response = requests.request(method, urls[role] + path, timeout=120, **options)
        answer = response.text
        if answer.startswith("[") and role == MANAGE:  # the workers' own numbers differ from run to run
            answer = sorted(response.json(), key=lambda model: model["modelVersion"])
            for model in answer:
                model["workers"] = [(list(one), one["status"], one["gpu"]) for one in model["workers"]]
            answer = [list(model.items()) for model in answer]
        lines.append((method, path, response.status_code, answer))
    return lines


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    home = tmp_path_factory.mktemp("ts", numbered=False)
    pack(home / "store", LEGACY, file_name="old.mar", name="old")
    pack(home / "store", saying("one"))
    pack(home / "store", saying("two"), "2.0", "m2.mar", config={"jobQueueSize": 7, "minWorkers": 1, "maxWorkers": 2})
    with started(home, *TORCHSERVE) as urls:
        return home, transcript(urls)


@pytest.mark.parametrize("engine", ["native", pytest.param("torchserve", marks=pytest.mark.slow)])
def test_a_script_cannot_tell_it_from_torchserve(recorded, engine):
    home, theirs = recorded
    with started(home, *DROP_IN, "--engine", engine) as urls:
        ours = transcript(urls)
        chosen = requests.get(f"{urls['metrics']}/metrics?name[]=envelopes_requests_total", timeout=10).text
    differences = [f"{one}\n{other}" for one, other in zip(theirs, ours) if one != other]
    assert not differences, "\n\n".join(differences)
    assert ("envelopes_requests_total{" in chosen, "duration" in chosen) == (True, False)
    assert (home / "log").read_text().count("grpc_management_port") == 1


def test_an_envelope_of_torchserves_own_answers_as_it_did(tmp_path_factory):
    home = tmp_path_factory.mktemp("v2", numbered=False)
    pack(home / "store", "def handle(rows, context):\n    return rows and [[[1, 2], [3, 4]]]\n", file_name="old.mar")
    body = {"id": "a", "inputs": [{"name": "x", "shape": [1], "datatype": "INT32", "data": [1]}]}
    script = [(INFER, "POST", path, {"json": body}) for path in ("/predictions/legacy", "/v2/models/legacy/infer")]
    transcripts = []
    for command in (TORCHSERVE, DROP_IN, (*DROP_IN, "--engine", "torchserve")):
        with started(home, *command, settings="service_envelope=kservev2") as urls:
            transcripts.append(transcript(urls, script))
    assert [status for _, _, status, _ in transcripts[0]] == [200, 200]
    assert transcripts[1:] == [transcripts[0]] * 2
    log = (home / "log").read_text()
    assert ("service_envelope=kservev2 is TorchServe's own" in log, "Traceback" in log) == (True, False)


def test_it_holds_the_bodies_that_torchserves_queue_would(tmp_path, hold):
    code = f"""import pathlib, time
def handle(rows, context):
    while rows and not pathlib.Path({str(hold.folder)!r}, "release").exists():
        time.sleep(0.01)
    return rows and [len(row["body"]) for row in rows]
"""
    pack(tmp_path / "store", code, file_name="old.mar")
    with started(tmp_path, *DROP_IN) as urls:

        def release_once_all_wait():
            def waiting():
                return requests.get(f"{urls[MANAGE]}/models/legacy", timeout=10).json()[0]["jobQueueStatus"]

            try:
                wait_for(lambda: waiting()["pendingRequests"] >= 8, 60)
            finally:
                hold.release()

        upload = partial(requests.post, f"{urls[INFER]}/predictions/legacy", bytes(6_000_000), timeout=120)
        _, *answers = together(release_once_all_wait, *[upload] * 10)
    assert [answer.text for answer in answers] == ["6000000"] * 10


def test_torchserves_flags_choose_the_models_and_registrations_outlast_a_restart(tmp_path):
    for name in "abc":
        pack(tmp_path / "store", saying(name), file_name=f"{name}.mar", name=name)
    (tmp_path / "flows").mkdir()
    with zipfile.ZipFile(tmp_path / "flows" / "flow.war", "w") as war:
        manifest = {"workflow": {"workflowName": "flow", "specFile": "spec.yaml", "handler": "steps.py"}}
        war.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        war.writestr("spec.yaml", "models:\n  first:\n    url: c.mar\ndag:\n  first: [shout]\n")
        war.writestr("steps.py", "def shout(rows, context):\n    return rows and [rows[0]['body'].upper()]\n")
    command = *DROP_IN[:3], "--start", "--models", "a.mar", "renamed=b.mar", "--workflow-store", "flows", "--dt"
    script = [(MANAGE, "GET", "/models", {}), (INFER, "POST", "/wfpredict/flow", {"data": "x"})]

    def served(urls):
        wait_for(lambda: requests.get(f"{urls[INFER]}/ping", timeout=10).ok)
        (*_, models), (*_, status, answer) = transcript(urls, script)
        return [one["modelName"] for one in json.loads(models)["models"]], answer[:2] if status == 200 else status

    with started(tmp_path, *command) as urls:
        assert served(urls) == (["a", "renamed"], 404)
        assert requests.post(f"{urls[INFER]}/wfpredict/flow", timeout=10).json()["type"] == "WorkflowNotFoundException"
        changes = [("POST", "/models?url=c.mar"), ("DELETE", "/models/a"), ("POST", "/workflows?url=flow.war")]
        assert [line[2] for line in transcript(urls, [(MANAGE, *one, {}) for one in changes])] == [200] * 3
        assert served(urls) == (["c", "renamed"], "C ")
    with started(tmp_path, *command) as urls:
        assert served(urls) == (["c", "renamed"], "C ")
    with started(tmp_path, *command, "--ncs") as urls:
        assert served(urls) == (["a", "renamed"], 404)
