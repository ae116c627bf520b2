"""Workers that come and go with the load."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import requests
from engines.test_modes import TOTALS, workflow
from support.gateway import gateway
from support.rig import HANDLERS, archive, free_ports, together, wait_for

pytestmark = pytest.mark.server

OBEYS = HANDLERS / "fates:obeys"
DECLARED = [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
BLOCKS = """
import time

class Blocks:
    def initialize(self, context):
        pass

    async def handle(self, rows, context):
        time.sleep(0.2)
        return ["done"] * len(rows)
"""


class Fleet:
    def __init__(self, running, management, home):
        self.running, self.url, self.management, self.home = running, running.url, management, home

    def order(self, model, text, **headers):
        return requests.post(f"{self.url}/predictions/{model}", text, headers=headers, timeout=30)

    def workers(self, model):
        return len(requests.get(f"{self.management}/models/{model}", timeout=30).json()[0]["workers"])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("fleet"), free_ports(1)
    store = home / "store"
    check = f"import os\nif os.path.exists({str(home / 'fault')!r}):\n    raise OSError('the disk is gone')\n"
    (home / "flaky.py").write_text(check + (HANDLERS / "fates.py").read_text())
    archive(store, "flaky", home / "flaky:obeys")
    archive(store, "elastic", OBEYS, {"minWorkers": 1, "maxWorkers": 3})
    (home / "blocks.py").write_text(BLOCKS)
    archive(store, "blocks", home / "blocks.py", {"minWorkers": 1, "maxWorkers": 2, "asyncCommunication": True})
    archive(store, "declared", OBEYS, {"envelope": {"inputs": DECLARED}})
    archive(store, "totals", TOTALS, {"sequenceBatching": True, "maxBatchDelay": 1})
    for name in ("plain", "swapped"):
        archive(store, name, OBEYS)
    workflow(store, "flow", {"models": {}, "dag": {"first": ["last"]}})
    flags = "--on-demand", "--autoscale", "--idle-seconds", 1, "--management-port", port
    with gateway(store, *flags, environment={"CALLS": str(home / "calls")}) as running:
        assert running.workers() == []
        yield Fleet(running, f"http://127.0.0.1:{port}", home)
        assert "Traceback" not in running.output().replace("    Traceback", "")


def test_a_model_that_sleeps_is_ready_and_has_its_archives_metadata(fleet):
    assert requests.get(f"{fleet.url}/v2/models/declared/ready", timeout=30).ok
    assert requests.get(f"{fleet.url}/v2/models/declared", timeout=30).json()["inputs"] == DECLARED
    assert fleet.workers("declared") == 0


def test_no_request_is_lost_as_a_model_wakes_and_sleeps(fleet):
    pids = set()
    for pause in (0, 1, 1.1, 1.6):
        time.sleep(pause)
        (pid,) = {answer.text for answer in together(*[partial(fleet.order, "plain", "pid")] * 4)}
        pids.add(int(pid))
    assert len(pids) > 1
    wait_for(lambda: not pids & {worker.pid for worker in fleet.running.workers()}, 10)


def test_a_trickle_or_a_long_call_keeps_a_model_awake(fleet):
    before = fleet.order("plain", "pid").text
    assert fleet.order("plain", "sleep1.3").ok
    assert {time.sleep(0.2) or fleet.order("plain", "pid").text for _ in range(7)} == {before}


def test_a_failed_load_gives_its_callers_the_cause_and_is_tried_again(fleet):
    (fleet.home / "fault").touch()
    for answer in [*together(*[partial(fleet.order, "flaky", "a")] * 3), fleet.order("flaky", "a")]:
        assert (answer.status_code, "OSError: the disk is gone" in answer.text) == (503, True)
    assert requests.get(f"{fleet.url}/v2/health/ready", timeout=30).ok
    (fleet.home / "fault").unlink()
    wait_for(lambda: fleet.order("flaky", "a").text == "a", 10)


def test_an_archive_that_has_changed_is_not_served_under_the_old_version(fleet):
    archive(fleet.home / "store", "swapped", OBEYS, version="2.0")
    assert "has changed since it was read" in fleet.order("swapped", "a").text


def test_workers_follow_the_queue_without_flapping(fleet):
    counts = []
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(fleet.order, "elastic", "sleep0.2") for _ in range(40)]
        while not (all(answer.done() for answer in answers) and counts[-1:] == [0]):
            counts.append(fleet.workers("elastic"))
            time.sleep(0.1)
    peak = counts.index(3)
    assert (counts[:peak], counts[peak:]) == (sorted(counts[:peak]), sorted(counts[peak:], reverse=True))
    assert (max(counts), [answer.result().text for answer in answers]) == (3, ["sleep0.2"] * 40)


def test_an_async_worker_whose_loop_is_busy_gets_company(fleet):
    assert {answer.text for answer in together(*[partial(fleet.order, "blocks", "a")] * 8)} == {"done"}
    assert "blocks 1.0 goes from 1 to 2 workers" in fleet.running.output()


def test_one_caller_needs_one_worker(fleet):
    assert len({fleet.order("elastic", text).text for text in ["pid", "sleep0.3"] * 3}) == 2


def test_a_worker_that_holds_a_sequence_stays_until_that_ends(fleet):
    add = partial(fleet.order, "totals", ts_request_sequence_id="a", **{"Content-Type": "a/b"})
    assert [add("2").text, time.sleep(1.4), add("3").text, add("0").text] == ["2", None, "5", "5"]
    wait_for(lambda: fleet.workers("totals") == 0, 10)


def test_a_workflows_nodes_wake_in_turn(fleet):
    assert list(fleet.order("flow", "a").json()) == ["flow__last", "header"]
