"""The gateway in front of a TorchServe that somebody else runs, with tokens on and no envelope."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import requests
from support.gateway import gateway
from support.rig import HANDLERS, SCRIPTS, archive, free_ports, java_environment, stop, torchserve, wait_for
from support.rollouts import pack, said, saying, traffic

pytestmark = pytest.mark.server

FEATURES = {"inputs": [{"name": "features", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}]}
DECLARED = [{"name": "other", "datatype": "INT32", "shape": [1]}]


class Guarded:
    """A TorchServe whose tokens last 3 seconds."""

    def __init__(self, home):
        inference, management, metrics, *grpc = free_ports(5)
        self.home = home
        self.urls = f"http://127.0.0.1:{inference}", f"http://127.0.0.1:{management}"
        self.key_file = home / "key_file.json"
        (home / "config.properties").write_text(
            f"inference_address={self.urls[0]}\nmanagement_address={self.urls[1]}\n"
            f"metrics_address=http://127.0.0.1:{metrics}\ngrpc_inference_port={grpc[0]}\n"
            f"grpc_management_port={grpc[1]}\ndisable_system_metrics=true\ntoken_expiration_min=0.05\n"
            "default_workers_per_model=1\n"
        )
        self.start()

    def start(self, *flags):
        home = self.home
        (home / ".model_server.pid").unlink(missing_ok=True)
        command = [SCRIPTS / "torchserve", "--start", "--foreground", "--ncs", "--enable-model-api", *flags]
        self.process = subprocess.Popen(
            [*command, "--model-store", "store", "--ts-config", "config.properties"],
            cwd=home,
            env={**os.environ, **java_environment(), "TMPDIR": str(home), "TEMP": str(home)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def wait(self):
        wait_for(lambda: requests.get(f"{self.urls[1]}/models", timeout=5).status_code == 400, 120)

    def token(self, kind):
        return json.loads(self.key_file.read_text() or "{}")[kind]["key"]

    def manage(self, method, path):
        """Relies on the gateway to renew the token."""

        def is_accepted():
            headers = {"Authorization": f"Bearer {self.token('management')}"}
            return requests.request(method, self.urls[1] + path, headers=headers, timeout=120).ok

        wait_for(is_accepted)


@pytest.fixture(scope="module")
def guarded():
    with tempfile.TemporaryDirectory(prefix="ts") as folder:
        store = Path(folder, "store")
        archive(store, "m", HANDLERS / "sampled.py", version="1", file_name="sampled.mar")
        archive(store, "m", HANDLERS / "rows:shouts", version="1", file_name="shouts.mar")
        declared = {"envelope": {"inputs": DECLARED}}
        archive(store, "m", HANDLERS / "probe_tensors.py", declared, "1", file_name="declared.mar")
        server = Guarded(Path(folder))
        try:
            server.wait()
            yield server
        finally:
            stop(server.process)


def test_without_the_key_file_it_says_what_to_give(guarded):
    with gateway(None, "--attach", *guarded.urls, wait=None) as running:
        assert running.process.wait(60) == 1
        assert "--key-file" in running.output()


def test_swapped_addresses_are_noticed(guarded):
    with gateway(None, "--attach", *guarded.urls[::-1], "--key-file", guarded.key_file, wait=None) as running:
        assert running.process.wait(60) == 1
        assert "inference address and then" in running.output()


def test_it_follows_models_renews_tokens_and_ends_with_torchserve(guarded):
    with gateway(None, "--attach", *guarded.urls, "--key-file", guarded.key_file, wait="/v2/health/live") as running:

        def get(path):
            return requests.get(running.url + path, timeout=60)

        first_token = guarded.token("inference")
        assert get("/v2/health/ready").status_code == 503
        guarded.manage("POST", "/models?url=sampled.mar&initial_workers=1")
        running.wait_for("/v2/health/ready")
        assert get("/v2/models/m").json()["inputs"][0]["name"] == "features"

        def infers_with_a_new_token():
            assert requests.post(f"{running.url}/v2/models/m/infer", json=FEATURES, timeout=30).status_code == 200
            return guarded.token("inference") != first_token

        wait_for(infers_with_a_new_token)

        # A restart that falls between two looks. The new worker has the old one's id.
        running.process.send_signal(signal.SIGSTOP)
        stop(guarded.process)
        guarded.start("--models", "declared.mar")
        guarded.wait()
        running.process.send_signal(signal.SIGCONT)
        running.wait_for("/v2/health/ready")
        wait_for(lambda: get("/v2/models/m").json()["inputs"] == DECLARED, 30)

        guarded.manage("DELETE", "/models/m/1")
        wait_for(lambda: get("/v2/models/m").status_code == 404)
        guarded.manage("POST", "/models?url=shouts.mar&initial_workers=1")
        running.wait_for("/v2/health/ready")
        assert get("/v2/models/m").json()["inputs"] == []
        assert requests.post(f"{running.url}/invocations", b"hi", timeout=30).text == "HI"

        stop(guarded.process)
        assert requests.post(f"{running.url}/invocations", b"hi", timeout=30).status_code == 503
        assert running.process.wait(60) == 1


def test_a_rollout_a_rollback_and_a_dead_model_behind_it(tmp_path):
    store, broken = tmp_path / "store", tmp_path / "broken"
    pack(store, saying("one"))
    with torchserve({}, store=store, wait=["m"]) as server, gateway(None, "--attach", *server[:2]) as running:

        def manage(method, path):
            assert requests.request(method, server.management + path, timeout=120).ok

        pack(server.log.parent / "store", saying("two"), "2.0", "m2.mar")
        fragile = f"import os\nassert not os.path.exists({str(broken)!r})\n{saying('alive')}"
        # If a busy gateway misses the failures, it waits out the startup timeout.
        timeouts = {"maxRetryTimeoutInSec": 1, "startupTimeout": 60}
        pack(server.log.parent / "store", fragile, file_name="f.mar", name="f", config=timeouts)
        broken.touch()
        with traffic(running.url) as answers:
            manage("POST", "/models?url=m2.mar&initial_workers=1")
            manage("PUT", "/models/m/2.0/set-default")
            wait_for(lambda: "two m 2.0" in answers)
            manage("PUT", "/models/m/1.0/set-default")
            manage("DELETE", "/models/m/2.0")
            manage("POST", "/models?url=m2.mar&initial_workers=1")  # before the gateway has seen it go
            wait_for(lambda: said(running.url) == "one m 1.0", 10)
            manage("POST", "/models?url=f.mar&initial_workers=1&synchronous=false")
            wait_for(lambda: "f 1.0 has had no worker" in running.output(), 120, running.output)
        assert set(answers) == {"one m 1.0", "two m 2.0"}
        broken.unlink()
        wait_for(lambda: said(running.url, "f") == "alive f 1.0", 120, running.output)
