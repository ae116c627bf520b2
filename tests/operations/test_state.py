"""Choices made at run time outlast a restart, and reach the replicas that share the store."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import requests
from support.gateway import gateway
from support.rig import together, wait_for
from support.rollouts import managed, pack, said, saying, traffic

from envelopes._engine.errors import LaunchError
from envelopes._server.management.state import FILE_NAME, State
from envelopes._server.run.options import Options
from envelopes._server.run.preparation import prepare

FIXTURES = Path(__file__).parent / "fixtures"
server_test = pytest.mark.server


def needing(file, word):
    """A model that loads only while `file` is there."""
    return f"open({str(file)!r})\n{saying(word)}"


def versions(manage, name="m"):
    described = manage("GET", f"/models/{name}/all")
    return {one["modelVersion"]: len(one["workers"]) for one in described.json()} if described.ok else {}


@pytest.fixture
def store(tmp_path):
    pack(tmp_path / "store", saying("one"))
    return tmp_path / "store"


def first(store, **flags):
    """The models that a server would start with, each default first."""
    return prepare(Options(model_store=store, **flags)).first


def titles(plans):
    return [f"{plan.name} {plan.version}" for plan in plans]


@server_test
def test_every_kind_of_choice_outlasts_a_restart(store):
    pack(store, saying("two"), "2.0", "m2.mar")
    pack(store, saying("gone"), file_name="gone.mar", name="gone")
    with managed(store) as (server, manage):
        assert (said(server.url), [*store.glob(".*")]) == ("two m 2.0", [])
        pack(store, saying("three"), "3.0", "m3.mar")
        pack(store, "raise RuntimeError('no weights')", "4.0", "m4.mar")
        pack(store, "raise RuntimeError('no weights')", file_name="late.mar", name="late")
        calls = [
            ("PUT", "/models/m/1.0/set-default"),
            ("PUT", "/models/m/1.0?min_worker=2&synchronous=true"),
            ("DELETE", "/models/m/2.0"),
            ("DELETE", "/models/gone"),
            ("POST", "/models?url=m3.mar"),
            ("POST", "/models?url=m4.mar&initial_workers=1"),
            ("POST", "/models?url=late.mar"),
            ("PUT", "/models/late?synchronous=true"),
            ("POST", "/models?url=m2.mar&model_name=alias&initial_workers=1&batch_size=3&max_batch_delay=0"),
        ]
        assert [manage(*call).status_code for call in calls] == [200, 200, 200, 200, 200, 500, 200, 500, 200]
        before = manage("GET", "/models").json(), versions(manage)
    with managed(store) as (server, manage):
        assert (manage("GET", "/models").json(), versions(manage)) == before
        assert before[1] == {"1.0": 2, "3.0": 0}
        assert (said(server.url), said(server.url, "alias")) == ("one m 1.0", "two alias 2.0")
        assert manage("GET", "/models/alias").json()[0]["batchSize"] == 3
    assert [path.name for path in store.glob(".*")] == [FILE_NAME]
    assert titles(first(store, no_state=True).plans) == ["gone 1.0", "late 1.0", "m 4.0", "m 3.0", "m 2.0", "m 1.0"]

    pack(store, saying("back"), file_name="gone.mar", name="gone")
    pack(store, saying("one"), config={"minWorkers": 3, "maxWorkers": 3})
    pack(store, saying("other"), "2.0", "m2.mar", name="other")
    plans = {f"{plan.name} {plan.version}": plan.settings.min_workers for plan in first(store).plans}
    assert plans == {"m 1.0": 3, "m 3.0": 0, "gone 1.0": -1, "late 1.0": 1, "other 2.0": -1}


@server_test
@pytest.mark.parametrize("flags", [(), ("--on-demand",)], ids=["loaded", "on demand"])
def test_a_newer_version_takes_over_at_a_restart_only_once_it_has_loaded(store, flags):
    pack(store, saying("two"), "2.0", "m2.mar")
    with managed(store, *flags) as (_, manage):
        assert manage("PUT", "/models/m/1.0/set-default").ok
    pack(store, saying("old"), "1.5", "m15.mar")
    pack(store, f"import time; time.sleep(1)\n{saying('three')}", "3.0", "m3.mar")
    pack(store, "raise RuntimeError('no weights')", "4.0", "m4.mar")
    with gateway(store, *flags) as server:
        assert said(server.url) == "three m 3.0"
    assert (titles(first(store).plans)[0], titles(first(store).newcomers)) == ("m 3.0", ["m 4.0"])


@server_test
def test_with_no_state_the_highest_version_that_loads_is_the_default(store):
    pack(store, needing(store.parent / "weights", "two"), "2.0", "m2.mar")
    with gateway(store) as server:
        assert said(server.url) == "one m 1.0"
        (store.parent / "weights").touch()
        wait_for(lambda: said(server.url) == "two m 2.0", 30, server.output)
    (store.parent / "weights").unlink()
    with gateway(store, wait="/v2/models/m/versions/1.0/ready") as server:  # but one that has served never gives way
        wait_for(lambda: "failed to load" in said(server.url), 30, server.output)
        assert not requests.get(f"{server.url}/v2/health/ready", timeout=10).ok


@server_test
def test_a_watched_rollout_that_fails_or_is_withdrawn_never_answers(store):
    mark = store.parent / "loading"
    hangs = f"open({str(mark)!r}, 'w'); import time; time.sleep(100)"
    with gateway(store, "--watch") as server, traffic(server.url, callers=1) as answers:
        withdrawn = pack(store, hangs, "2.0", "m2.mar")
        wait_for(mark.exists)
        withdrawn.unlink()
        pack(store, "raise RuntimeError('no weights')", "3.0", "m3.mar")
        wait_for(lambda: "will be tried again" in server.output(), 30, server.output)
    assert set(answers) == {"one m 1.0"}
    assert (titles(first(store).plans), titles(first(store).newcomers)) == (["m 1.0", "m 3.0"], ["m 3.0"])


@server_test
def test_replicas_that_watch_one_store_follow_one_call(store):
    with managed(store, "--watch") as (one, manage), managed(store, "--watch") as (other, manage_other):

        def until(condition):
            wait_for(condition, 30, lambda: one.output() + other.output())

        with traffic(other.url, callers=1):
            pack(store, saying("two"), "2.0", "m2.mar")
            until(lambda: said(one.url) == said(other.url) == "two m 2.0")
            assert manage("PUT", "/models/m/1.0/set-default").ok
            assert manage("PUT", "/models/m?min_worker=2").ok
            assert manage("POST", "/models?url=m2.mar&model_name=alias&initial_workers=1").ok
            until(lambda: (said(other.url), said(other.url, "alias")) == ("one m 1.0", "two alias 2.0"))
            assert manage_other("PUT", "/models/m/traffic", json={"weights": {"2.0": 1}}).ok
            until(lambda: said(one.url) == "two m 2.0")
            assert manage("DELETE", "/models/m/2.0").ok
            until(lambda: versions(manage) == versions(manage_other) == {"1.0": 2})
            assert said(one.url) == said(other.url) == "one m 1.0"
            (store / FILE_NAME).write_text("{")
            until(lambda: "Cannot follow the state file" in other.output())
            assert "is damaged" in manage("PUT", "/models/m?min_worker=2").json()["warning"]


@server_test
def test_a_file_that_cannot_be_written_is_said_at_the_start_and_in_each_reply(store):
    file = store.parent / "absent" / "state.json"
    with managed(store, "--state-file", file) as (server, manage):
        assert f"{file} cannot be written" in server.output()
        calls = [
            ("PUT", "/models/m/1.0/set-default", None),
            ("PUT", "/models/m/traffic", {"weights": {"1.0": 1}}),
            ("POST", "/models?url=m.mar&model_name=alias", None),
            ("PUT", "/models/alias?min_worker=0", None),
            ("DELETE", "/models/m", None),
            ("POST", "/v2/repository/models/m/load", None),
        ]
        for method, path, body in calls:
            assert f"{file} cannot be written" in manage(method, path, json=body).json()["warning"], path
        file.parent.mkdir()
        assert "warning" not in manage("PUT", "/models/m/1.0/set-default").json()
    assert titles(first(store, state_file=file).plans) == ["alias 1.0", "m 1.0"]


def test_a_file_of_format_1_is_read_as_it_was_written(tmp_path):
    store = shutil.copytree(FIXTURES / "format-1", tmp_path / "store")
    restored = first(store)
    assert (titles(restored.plans), restored.newcomers) == (
        ["alias 2.0", "m 1.0", "m 4.0", "m 2.0"],
        [restored.plans[2]],
    )
    alias, default = restored.plans[:2]
    assert (alias.settings[:3], alias.archive.handler, default.settings[:2]) == ((1, 1, 3), "handler:handle", (2, 3))
    model = State(store / FILE_NAME).models["m"]
    assert (model.weights, model.shadow, model.has_failed(restored.plans[2].archive)) == ({"1.0": 100}, "2.0", True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"format": 2, "models": {}}', "has format 2"),
        ('{"format": 1, "mod', "damaged"),
        ("[]", "damaged"),
        ({"default": 1}, "damaged"),
        ({"weights": {"1.0": -1}}, "damaged"),
        ({"versions": {"1": {"file": "../m.mar", "model": "m", "digest": "", "status": "registered"}}}, "damaged"),
        ({"versions": {"1": {"file": "m.mar", "model": "m", "digest": "", "settings": {"batchSize": 0}}}}, "batchSize"),
    ],
)
def test_a_file_that_cannot_be_understood_stops_the_start(tmp_path, content, words):
    text = content if isinstance(content, str) else json.dumps({"format": 1, "models": {"m": content}})
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(LaunchError, match=f"{words}.*--no-state"):
        first(tmp_path)


def test_servers_that_write_at_once_lose_no_change_and_show_no_half_file(tmp_path):
    file = tmp_path / FILE_NAME

    def count(model):
        model.weights["1"] = model.weights.get("1", 0) + 1

    async def write():
        state = State(file)
        for _ in range(25):
            await state.change("m", count)
            assert not state.warning
            assert json.loads(file.read_bytes())["format"] == 1

    together(*[lambda: asyncio.run(write())] * 4)
    assert (State(file).models["m"].weights, list(tmp_path.iterdir())) == ({"1": 100}, [file])
