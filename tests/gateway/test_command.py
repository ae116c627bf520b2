"""`envelopes serve` as a process: starting, failing to start, and stopping."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests
from support.gateway import gateway, survivors
from support.rig import HANDLERS, SCRIPTS, archive, wait_for
from tritonclient.grpc import service_pb2, service_pb2_grpc

pytestmark = pytest.mark.server

EITHER_ENGINE = pytest.mark.parametrize("engine", ["native", "torchserve"])
BROKEN = {
    "imports": "import no_such_package\n",
    "raises": "def handle(rows, context):\n    raise RuntimeError('the weights are missing')\n",
    "exits": "import os\nos._exit(3)\n",
}


def pack_broken(store, scratch, name):
    (scratch / f"{name}.py").write_text(BROKEN[name])
    archive(store, name, scratch / f"{name}.py")


def get(running, path):
    return requests.get(running.url + path, timeout=30)


def infer(running, body):
    return requests.post(f"{running.url}/v2/models/rows/infer", json=body, timeout=60)


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ("", {}, "--model-store"),
        ("--model-store absent", {}, "not a folder"),
        ("--model-store damaged", {}, "m.mar is not a model archive"),
        ("--model-store twice", {}, "are both 'rows'"),
        ("--model-store . --max-bytes lots", {}, "64MiB"),
        ("--model-store . --max-pending-bytes 1MiB", {}, "must hold one body"),
        ("--model-store . --http-port {taken}", {}, "another --http-port"),
        ("--model-store . --grpc-port {taken}", {}, "another --grpc-port"),
        ("--model-store .", {"ENVELOPES_STOCK": "perhaps"}, "ENVELOPES_STOCK must be true or false"),
        ("--attach 127.0.0.1:1 127.0.0.1:2", {}, "such as http://"),
        ("--attach http://127.0.0.1:{closed} http://127.0.0.1:{closed}", {}, "cannot attach"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, rows_store, arguments, variables, words):
    for name in ("damaged/m.mar", "twice/a.mar", "twice/b.mar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((rows_store / "rows.mar").read_bytes() if "twice" in name else b"junk")
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = arguments.format(taken=taken.getsockname()[1], closed=closed.getsockname()[1])
        command = [SCRIPTS / "envelopes", "serve", "--http-port=0", "--grpc-port=0", *arguments.split()]
        ended = subprocess.run(
            command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True, timeout=120
        )
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, words in line) == (1, True), line


def test_help_imports_nothing_heavy():
    script = "import sys, envelopes._cli.serve; print({'numpy', 'torch', 'uvloop', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@EITHER_ENGINE
def test_when_no_model_loads_it_prints_the_real_errors_and_exits(tmp_path, engine):
    for name in BROKEN:
        pack_broken(tmp_path / "store", tmp_path, name)
    with gateway(tmp_path / "store", "--engine", engine, wait=None) as running:
        assert running.process.wait(180) == 1
        output = running.output()
    assert "No module named 'no_such_package'" in output
    assert 'File "raises.py", line 2, in handle' in output
    assert "RuntimeError: the weights are missing" in output
    assert "ended without an error" in output
    assert not any(
        noise in output
        for noise in ("ts.torch_handler", "model_loader", "org.pytorch", "Unknown exception", "_engine/")
    )


def test_loading_and_failed_models_each_say_so_while_others_serve(tmp_path, hold):
    store = tmp_path / "store"
    archive(store, "slow", HANDLERS / "rows:loads_on_release")
    archive(store, "wrong", HANDLERS / "rows:obeys", {"envelope": {"splt": True}})
    with gateway(store, wait="/v2/health/live", environment={"HOLD_FOLDER": str(hold.folder)}) as running:
        hold.wait()
        assert get(running, "/v1/models/slow").json()["model_version_status"][0]["state"] == "LOADING"
        for response in (get(running, "/v1/models/slow/metadata"), requests.post(f"{running.url}/predictions/slow")):
            assert (response.status_code, "not loaded yet" in response.json()["error"]) == (503, True)
        with grpc.insecure_channel(running.grpc) as channel, pytest.raises(grpc.RpcError, match="not loaded") as caught:
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
                service_pb2.ModelInferRequest(model_name="slow")
            )
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        hold.release()
        wait_for(lambda: "Try:" in running.output(), 120, running.output)
        assert "\n    envelope.splt is not a setting; did you mean split?\n" in running.output()
        assert requests.post(f"{running.url}/predictions/slow", b"x", timeout=30).text == "loaded"
        assert get(running, "/v1/models/wrong").json()["model_version_status"][0]["state"] == "END"
        for path in ("/v2/health/ready", "/ping", "/v2/models/wrong/ready"):
            assert (get(running, path).status_code, "failed to load" in get(running, path).text) == (503, True)


@EITHER_ENGINE
def test_an_empty_store_is_live_but_not_ready_and_ctrl_c_ends_it(tmp_path, engine):
    deep = tmp_path / ("long" * 30)  # too long to hold a socket
    deep.mkdir()
    with gateway(tmp_path, "--engine", engine, wait="/v2/health/live", environment={"TMPDIR": str(deep)}) as running:
        wait_for(lambda: "not ready" in running.output().partition("Serving on")[2], 120, running.output)
        assert get(running, "/v2/health/ready").json() == {"ready": False, "error": "there are no models"}
        family, home = running.family(), running.home()
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(30) == 0
        assert (survivors(family), home.exists(), "Traceback" in running.output()) == ([], False, False)


def test_sigterm_drains_http_and_grpc_and_leaves_nothing(rows_store, hold):
    with gateway(rows_store) as running, ThreadPoolExecutor() as pool, grpc.insecure_channel(running.grpc) as channel:
        family = running.family()
        request = service_pb2.ModelInferRequest(model_name="rows")
        request.inputs.add(name="hold", datatype="BYTES", shape=[1]).contents.bytes_contents.append(bytes(hold.folder))
        over_grpc = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(request, timeout=60)
        hold.wait()
        uploading = socket.create_connection(("127.0.0.1", int(running.url.rpartition(":")[2])), timeout=60)
        uploading.sendall(b"POST /invocations HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert b"100 Continue" in uploading.recv(100)
        running.process.terminate()
        wait_for(lambda: pool.submit(get, running, "/ping").exception())
        uploading.sendall(b"hi")
        hold.release()
        with uploading, uploading.makefile("rb") as answer:
            assert b'"body": "hi"' in answer.read()
        assert over_grpc.result().outputs[0].contents.bytes_contents == [b"released"]
        assert (running.process.wait(30), survivors(family)) == (0, [])


def test_a_second_signal_cuts_the_draining_short(rows_store, hold):
    with gateway(rows_store) as running, ThreadPoolExecutor() as pool:
        family, in_flight = running.family(), pool.submit(infer, running, hold.request())
        hold.wait()
        running.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in running.output())
        running.process.send_signal(signal.SIGINT)
        assert (running.process.wait(20), in_flight.result().status_code, survivors(family)) == (0, 503, [])
        assert "Traceback" not in running.output()


def test_a_small_size_limit_costs_no_worker(tmp_path):
    """The schema is larger than the limit, and so is the limit that the variable names."""
    inputs = [{"name": f"input-{number}", "datatype": "FP32", "shape": [-1]} for number in range(50)]
    archive(tmp_path, "wide", HANDLERS / "rows:obeys", {"envelope": {"inputs": inputs}})
    archive(tmp_path, "rows", HANDLERS / "rows:obeys")
    archive(tmp_path, "bare", HANDLERS / "rows:obeys", {"envelope": {"enabled": False}})
    with gateway(tmp_path, "--max-bytes", "1.5kB", environment={"ENVELOPES_MAX_RESPONSE_BYTES": "9000"}) as running:
        assert get(running, "/v2/models/wide").json()["inputs"] == inputs
        refused = infer(running, {"inputs": [{"name": "large", "shape": [1], "datatype": "INT32", "data": [2000]}]})
        assert (refused.status_code, "1,500" in refused.json()["error"]) == (413, True)
        assert requests.post(f"{running.url}/predictions/bare", b"x" * 1400, timeout=30).status_code == 413
        assert "A worker" not in running.output()


def test_a_model_that_is_given_no_worker_is_not_waited_for(tmp_path, rows_store):
    settings = {"defaultVersion": True, "marName": "rows.mar", "batchSize": 1, "maxBatchDelay": 1}
    models = {"rows": {"1.0": {**settings, "minWorkers": 0, "maxWorkers": 1}}}
    (tmp_path / "ts.properties").write_text(f"model_snapshot={json.dumps({'modelCount': 1, 'models': models})}")
    with gateway(rows_store, "--ts-config", tmp_path / "ts.properties", wait=None) as running:
        assert (running.process.wait(60), "minWorkers" in running.output()) == (1, True)
