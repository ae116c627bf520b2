"""Models change under load, on both engines, and no request is lost."""

import zipfile

import pytest
from support.guarded import refusal_at_start
from support.rig import free_ports, wait_for
from support.rollouts import managed, pack, said, saying, traffic

from benchmarks.rollouts import roll

pytestmark = pytest.mark.server

# It may fail only while a file is there, and prints what TorchServe does when a worker dies.
FRAGILE = """
import os
print("Backend worker process died.")
if os.path.exists(os.environ["BROKEN"]):
    raise ValueError("the disk is away")

def handle(rows, context):
    if rows and rows[0]["body"] == b"exit":
        os._exit(3)
    return rows and ["alive"]
"""


@pytest.fixture(scope="module", params=["native", "torchserve"])
def served(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("rollouts") / "store"
    pack(store, saying("one"))
    with managed(store, "--engine", request.param, environment={"BROKEN": str(store / ".broken")}) as (server, manage):
        yield store, server, manage


def statuses(manage, path):
    return [worker["status"] for worker in manage("GET", f"/models/{path}").json()[0]["workers"]]


def test_the_same_version_is_replaced_only_by_one_that_loads(served):
    store, server, manage = served
    with traffic(server.url) as answers:
        pack(store, "raise RuntimeError('no weights')")
        failed = manage("POST", "/v2/repository/models/m/load")
        assert (failed.status_code, "no weights" in failed.json()["error"]) == (500, True)
        assert said(server.url) == "one m 1.0"
        pack(store, saying("edited"))
        assert manage("POST", "/v2/repository/models/m/load").ok
        assert said(server.url) == said(server.url, "m/1.0") == "edited m 1.0"
    assert set(answers) <= {"one m 1.0", "edited m 1.0"}
    assert [one["modelVersion"] for one in manage("GET", "/models/m/all").json()] == ["1.0"]
    wait_for(lambda: len(server.workers()) == 1, 30)


def test_scaling_up_and_down_and_a_rollback_cost_no_request(served):
    store, server, manage = served
    pack(store, saying("two"), "2.0", "m2.mar")
    with traffic(server.url):
        assert manage("POST", "/models?url=m2.mar&initial_workers=2&synchronous=false").status_code == 202
        assert manage("PUT", "/models/m/2.0/set-default").ok  # it waits for a worker
        assert said(server.url) == "two m 2.0"
        wait_for(lambda: statuses(manage, "m") == ["READY"] * 2)
        assert manage("PUT", "/models/m?min_worker=1&synchronous=true").ok
        assert statuses(manage, "m") == ["READY"]
        assert manage("PUT", "/models/m/1.0/set-default").ok
        assert manage("PUT", "/models/m/2.0?min_worker=0&synchronous=true").ok
        assert "scaled to zero" in said(server.url, "m/2.0")
        assert manage("DELETE", "/models/m/2.0").ok
    assert "A worker" not in server.output()


def test_a_version_with_no_workers_gets_some_before_it_gets_traffic(served):
    store, server, manage = served
    pack(store, saying("two"), "2.0", "m2.mar")
    pack(store, "raise RuntimeError('no weights')", "3.0", "m3.mar")
    with traffic(server.url):
        assert [manage("POST", f"/models?url=m{number}.mar").status_code for number in (2, 3)] == [200, 200]
        refused = manage("PUT", "/models/m/3.0/set-default")
        assert (refused.status_code, "no weights" in refused.text, statuses(manage, "m/3.0")) == (409, True, [])
        assert manage("PUT", "/models/m/2.0/set-default").ok
        assert (said(server.url), statuses(manage, "m")) == ("two m 2.0", ["READY"])
        assert manage("PUT", "/models/m/1.0/set-default").ok
        assert [manage("DELETE", f"/models/m/{number}.0").status_code for number in (2, 3)] == [200, 200]


def test_a_management_port_that_grpc_has_is_named(rows_store):
    (port,) = map(str, free_ports(1))
    assert "this server's gRPC" in refusal_at_start(rows_store, "--grpc-port", port, "--management-port", port)


def test_a_dead_model_is_tried_again_past_its_retry_timeout(served):
    store, server, manage = served
    pack(store, FRAGILE, file_name="fragile.mar", name="fragile", config={"maxRetryTimeoutInSec": 1})
    (store / ".broken").touch()
    with traffic(server.url, callers=1):
        assert manage("POST", "/models?url=fragile.mar&initial_workers=1&synchronous=false").ok
        wait_for(lambda: server.output().count("] Backend worker process died.") >= 3, 120, server.output)
        assert "ValueError: the disk is away" in server.output()
        (store / ".broken").unlink()
        wait_for(lambda: said(server.url, "fragile") == "alive", 120, server.output)
        assert manage("DELETE", "/models/fragile").ok


def test_bad_input_is_named_and_changes_nothing(served):
    store, server, manage = served
    outside = pack(store.parent / "elsewhere", saying("other"), name="other")
    (store / "link.mar").symlink_to(outside)
    (store / "half.mar").write_bytes(outside.read_bytes()[:200])
    (store / "climbs.mar").write_bytes(outside.read_bytes())
    with zipfile.ZipFile(store / "climbs.mar", "a") as climbing:
        climbing.writestr("../out.py", "")
    before = manage("GET", "/models").json(), statuses(manage, "m")
    for method, path, words in [
        ("POST", "/models?url=link.mar", "leads out"),
        ("POST", f"/models?url={outside}", "not inside"),
        ("POST", f"/models?url={server.url}/m.mar", "is a URL"),
        ("POST", "/models?url=.", "not inside"),
        ("POST", "/models?url=a%00b", "not found"),
        ("POST", "/models?url=half.mar", "not a model archive"),
        ("POST", "/models?url=climbs.mar", "climbs out"),
        ("POST", "/models?url=m.mar&model_name=a/b", "model_name"),
        ("POST", "/models?url=m.mar&model_name=a&handler=../x.py", "handler"),
        ("POST", "/models?url=m.mar&model_name=a&batch_size=0", "batch_size"),
        ("POST", "/models?url=m.mar&model_name=a&initial_worker=1", "did you mean initial_workers"),
        ("PUT", "/models/m?min_worker=two", "min_worker"),
        ("PUT", "/models/m?min_worker=1&min_worker=2", "twice"),
        ("PUT", "/models/m?min_worker=99999", "up to 256"),
        ("PUT", "/models/m?synchronous=yes", "true or false"),
        ("DELETE", "/models/m?timeout=soon", "timeout"),
        ("DELETE", "/models/m/1", "does not exist"),
        ("POST", "/v2/repository/models/absent/load", "no archive"),
        ("POST", "/v2/repository/models/m/unload?force=1", "force"),
    ]:
        response = manage(method, path)
        assert (response.status_code // 100, words in response.text) == (4, True), (path, response.text)
    assert manage("POST", "/v2/repository/models/m/load", json={"parameters": {"config": "{}"}}).status_code == 400
    assert (manage("GET", "/models").json(), statuses(manage, "m")) == before


def test_memory_descriptors_and_processes_return_to_where_they_began():
    outcome = roll(5, "native", callers=3)
    before, after = outcome.before, outcome.after
    assert set(outcome.answers) == {"one m 1.0", "two m 2.0"}
    assert after._replace(megabytes=0) == before._replace(megabytes=0)
    assert after.megabytes < before.megabytes + 15
