"""deploy/, as far as it can be run with no container engine and no cluster."""

import json
import re
import subprocess
import sys

import pytest
import requests
import yaml
from support.gateway import gateway
from support.manual import ROOT
from support.rig import HANDLERS, archive, free_ports

import envelopes

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
RUNTIME = yaml.safe_load((ROOT / "deploy/cluster-serving-runtime.yaml").read_text())
(CONTAINER,) = RUNTIME["spec"]["containers"]
HTTP, GRPC = (
    yaml.safe_load((ROOT / f"deploy/{name}.yaml").read_text())["spec"]["predictor"]
    for name in ("inference-service", "inference-service-grpc")
)


def instruction(name):
    return json.loads(re.search(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[1])


def flag(name):
    return dict(argument.split("=") for argument in CONTAINER["args"])[name]


def test_the_image_is_of_this_release_and_gets_the_files_that_it_copies():
    assert CONTAINER["image"].endswith(f":{envelopes.__version__}")
    copied = [name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()]
    admitted = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    assert [name for name in copied if not ((ROOT / name).exists() and f"!{name}" in admitted)] == []


def passes_the_grpc_services_liveness_probe(url):
    program, *arguments = GRPC["model"]["livenessProbe"]["exec"]["command"]
    assert program == "python"
    own_url = f"http://127.0.0.1:{flag('--http-port')}"
    assert own_url in arguments[-1]
    command = [sys.executable, *(argument.replace(own_url, url) for argument in arguments)]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.server
def test_the_entry_command_serves_a_folder_made_for_kserve(tmp_path):
    for version in ("1.0", "2.0"):
        archive(tmp_path / "model-store", "packed", HANDLERS / "rows:obeys", None, version, file_name=f"{version}.mar")
    (tmp_path / "model-store/unlisted.mar").write_bytes(b"junk")
    settings = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 3, "maxBatchDelay": 1, "responseTimeout": 60}
    versions = {one: {"defaultVersion": one == "1.0", "marName": f"{one}.mar", **settings} for one in ("1.0", "2.0")}
    (port,) = free_ports(1)
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.properties").write_text(
        f"inference_address=http://127.0.0.1:{port}\nmanagement_address=http://127.0.0.1:{port}\n"
        "enable_envvars_config=true\ninstall_py_dep_per_model=true\nmetrics_mode=prometheus\nNUM_WORKERS=1\n"
        "max_request_size=90000\nmodel_store=/mnt/models/model-store\n"
        f"model_snapshot={json.dumps({'name': 'startup.cfg', 'modelCount': 1, 'models': {'renamed': versions}})}\n"
    )
    init, separator, program, *module = instruction("ENTRYPOINT")
    assert (init, separator, program) == ("tini", "--", "python")
    # The later --host and ports that `gateway` adds win, so nothing listens beyond loopback.
    arguments = [argument.replace("/mnt/models", str(tmp_path)) for argument in instruction("CMD") + CONTAINER["args"]]
    arguments.remove(f"--max-bytes={flag('--max-bytes')}")  # it would beat the files' limits
    (tmp_path / "more.properties").write_text("max_request_size=50000\n")
    arguments += ["--ts-config", tmp_path / "more.properties", "--shutdown-delay=0"]
    variables = {"TS_SERVICE_ENVELOPE": "kservev2", "TS_INFERENCE_ADDRESS": f"http://127.0.0.1:{port}"}
    with gateway(None, *arguments, command=[sys.executable, *module], environment=variables) as running:

        def post(path, **options):
            return requests.post(running.url + path, timeout=30, **options)

        probes = [HTTP["model"]["livenessProbe"], HTTP["model"]["readinessProbe"], GRPC["model"]["readinessProbe"]]
        assert all(requests.get(running.url + probe["httpGet"]["path"], timeout=30).ok for probe in probes)
        assert passes_the_grpc_services_liveness_probe(running.url)
        assert not passes_the_grpc_services_liveness_probe(f"{running.url}/elsewhere")
        body = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "INT32", "data": [7]}]}
        answer = post("/v2/models/renamed/infer", json=body).json()
        assert (answer["model_name"], answer["model_version"]) == ("renamed", "1.0")
        assert post("/v1/models/renamed:predict", json={"instances": [{"a": 1}]}).json()["predictions"][0]["row"] == {
            "a": 1
        }
        # Under `auto` this would reach the handler, and the stock envelope would answer 503.
        refused = post("/predictions/renamed", json={"instances": [1]})
        assert (refused.status_code, "a v2 request" in refused.json()["error"]) == (400, True)
        assert post("/predictions/renamed", data=bytes(50_001)).status_code == 413
        assert requests.get(f"{running.url}/v2/models/renamed/config", timeout=30).json()["max_batch_size"] == 3
        metrics = requests.get(f"{running.url}/metrics", timeout=30).text
        assert ("envelopes_requests_total" in metrics, "ts_inference_requests_total" in metrics) == (True, True)
