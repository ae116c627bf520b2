"""`serve run envelopes.ray:app` on a real cluster of two nodes: `pytest --slow -m ray`.

The test runs this file again as a program, inside namespaces of its own.
"""

import contextlib
import http.client
import importlib.util
import itertools
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
from support import ray_cluster
from support.gateway import Hold
from support.ray_cluster import URL, Cluster, can_isolate, engine_processes, raylet_of, run_isolated, wait_until_serving
from support.rig import HANDLERS, archive, wait_for

pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
    pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra"),
]

DOUBLES = """
import time
import numpy as np
import psutil
from envelopes import TensorHandler

class Doubles(TensorHandler):
    def predict(self, inputs):
        time.sleep(0.1)
        (raylet,) = [one.pid for one in psutil.Process().parents() if one.name() == "raylet"]
        return {"y": inputs["x"] * 2, "raylet": np.full(len(inputs["x"]), raylet)}
"""


def test_two_nodes(tmp_path):
    if not can_isolate():
        pytest.skip("Ray is started only in a network namespace, which unshare and ip cannot make here")
    (tmp_path / "doubles.py").write_text(DOUBLES)
    archive(tmp_path / "store", "doubles", tmp_path / "doubles.py", {"batchSize": 4, "maxBatchDelay": 1})
    archive(tmp_path / "store", "rows", HANDLERS / "rows:obeys")
    archive(tmp_path / "store", "sequences", HANDLERS / "rows:shouts", {"sequenceBatching": True})
    assert run_isolated(__file__, tmp_path, timeout=900).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "model_store=DIR"),
        ({"model_store": "s", "management_port": "1"}, "does not take management_port"),
        ({"model_store": "s", "watch": "perhaps"}, "watch: 'perhaps' is not"),
        ({"model_store": "s", "min_replicas": "2"}, "give max_replicas"),
        ({"model_store": "s", "num_replicas": "2", "max_replicas": "3"}, "leave num_replicas out"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(arguments, words):
    from envelopes.ray import app

    with pytest.raises(ValueError, match=words):
        app(arguments)


class Load:
    """Callers who check every answer, and never try again."""

    def __init__(self):
        self.by_raylet, self.failures, self.is_over = Counter(), [], threading.Event()
        self._numbers = itertools.count()

    def call(self):
        with requests.Session() as session:
            while not self.is_over.is_set():
                number = next(self._numbers)
                body = {"id": str(number), "inputs": [tensor("x", "INT64", number)]}
                response = session.post(f"{URL}/v2/models/doubles/infer", json=body, timeout=120)
                if not response.ok:
                    self.failures.append(response.status_code)
                    continue
                (doubled,), (raylet,) = [output["data"] for output in response.json()["outputs"]]
                assert (response.json()["id"], doubled) == (str(number), 2 * number)
                self.by_raylet[raylet] += 1

    def wait_for(self, *raylets):
        """Until each of these nodes has given many more answers."""
        before = self.by_raylet.copy()
        wait_for(lambda: all((self.by_raylet - before)[one] > 20 for one in raylets), 240, lambda: vars(self))


@contextlib.contextmanager
def loaded(callers=12):
    load = Load()
    with ThreadPoolExecutor(callers) as pool:
        calling = [pool.submit(load.call) for _ in range(callers)]
        try:
            yield load
        finally:
            load.is_over.set()
            for one in calling:
                one.result()


def tensor(name, datatype, value):
    return {"name": name, "shape": [1], "datatype": datatype, "data": [value]}


def check_routes(folder):
    assert requests.get(f"{URL}/v2/models", timeout=60).json() == {"models": ["doubles", "rows", "sequences"]}
    assert "/v2/models/doubles/infer" in requests.get(f"{URL}/openapi.json", timeout=60).json()["paths"]
    assert 'envelopes_workers{model="rows",version="1.0"} 1.0' in requests.get(f"{URL}/metrics", timeout=60).text
    text = "ab" * 1_000_000
    large = requests.post(f"{URL}/predictions/rows", text, headers={"x-request-id": "mine"}, timeout=60)
    assert (large.json()["row"]["body"] == text, large.headers["x-request-id"]) == (True, "mine")
    assert requests.post(f"{URL}/predictions/rows", text * 3, timeout=60).status_code == 413
    assert requests.post(f"{URL}/predictions/rows", headers={"origin": "http://a.test"}, timeout=60).status_code == 403
    # Its next request could reach another replica, which knows nothing of it.
    assert requests.post(f"{URL}/predictions/sequences", b"a", timeout=60).status_code == 501

    hold, route = Hold(folder), f"{URL}/v2/models/rows/infer"
    chunks = requests.post(route, json=hold.request("stream"), stream=True, timeout=60).iter_content(None)
    assert b"first" in next(chunks)  # while the handler is held
    hold.release()
    assert b"released" in b"".join(chunks)
    with pytest.raises((requests.exceptions.ChunkedEncodingError, http.client.IncompleteRead)):
        requests.post(route, json={"inputs": [tensor("breaks", "BYTES", "")]}, timeout=60)


def main(folder):
    started = time.monotonic()

    def note(text):
        print(f"{time.monotonic() - started:.0f} s: {text}", flush=True)
        assert ray_cluster.calls_to_the_outside() == 0

    cluster = Cluster()
    second = cluster.add_node()
    (head,) = {one.pid for one in psutil.process_iter() if one.name() == "raylet"} - {raylet_of(second)}
    note("two nodes are up")
    scaling = ["max_replicas=2", "target_ongoing_requests=2", "upscale_delay_s=0", "look_back_period_s=11"]
    with cluster.serve_run(f"model_store={folder / 'store'}", "max_bytes=4MiB", *scaling) as (process, output):
        wait_until_serving(process, output)
        check_routes(folder)
        assert len(engine_processes()) == 4  # a fork server and three workers
        note("one replica serves")
        with loaded() as load:
            load.wait_for(head, raylet_of(second))
            assert (load.failures, len(engine_processes())) == ([], 8)
            note(f"both nodes answer: {dict(load.by_raylet)}")
            cluster.kill(second)
            wait_for(lambda: len(engine_processes()) == 4, 120)
            third = cluster.add_node()
            load.wait_for(head)
            load.wait_for(head, raylet_of(third))
            lost = len(load.failures)
            load.wait_for(head, raylet_of(third))
        note(f"the replica is back: {dict(load.by_raylet)}; failed: {load.failures}")
        assert len(load.failures) == lost <= 12  # only those that were on the node as it died
        process.send_signal(signal.SIGINT)
        process.wait(120)
        wait_for(lambda: not engine_processes(), 60, engine_processes)
        assert len(list(Path.home().glob("envelopes*"))) <= 1  # the dead node's, whose processes Ray kills outright


if __name__ == "__main__":
    main(Path(sys.argv[1]))
