"""How often an attached TorchServe is asked to describe a GPU model, and when a dead one is revived."""

import asyncio
from types import SimpleNamespace

import pytest

from envelopes._engine.plan import ModelSettings
from envelopes._engine.servable import WorkerState
from envelopes._engine.torchserve import attached, remote_model
from envelopes._engine.torchserve.api import Registration
from envelopes._engine.torchserve.connections import Response
from envelopes._protocols.call import Call


class OnGpus:
    """Stands for a TorchServe with one model, whose retry timeout is 10 seconds and startup timeout 120."""

    def __init__(self):
        self.now, self.descriptions, self.restarted_at = 0.0, 0, []
        self.worker = WorkerState("9000", "then", True, 1, 0)
        self.others, self.targets = [], []

    async def listed(self, kind="model"):
        return {"m": "m.mar"} if kind == "model" else {}

    async def registrations(self, name):
        self.descriptions += 1
        return [Registration("m", "1", "m.mar", ModelSettings(1, 1), [self.worker], True, 10), *self.others]

    async def request(self, port, method, target, *rest):
        self.targets.append(target)
        return Response(200, {}, b"")

    async def manage(self, method, target, patience):
        if "min_worker=1" in target:
            self.restarted_at.append(self.now)
            self.worker = WorkerState("9001", "later", False, 2, 0)


@pytest.fixture
def followed(monkeypatch):
    api, loop = OnGpus(), asyncio.new_event_loop()
    for module in (attached, remote_model):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: api.now))

    async def attach():
        return attached.AttachedEngine(api)

    async def follow(seconds):
        for _ in range(2 * seconds):
            await engine.refresh()
            api.now += 0.5

    engine = loop.run_until_complete(attach())
    yield api, engine.catalogue, lambda seconds: loop.run_until_complete(follow(seconds))
    loop.close()


def test_while_looks_are_held_up_torchserve_chooses_the_default(monkeypatch):
    api = OnGpus()
    monkeypatch.setattr(attached, "time", SimpleNamespace(monotonic=lambda: api.now))

    async def call_after_one_look():
        engine = attached.AttachedEngine(api)
        await engine.refresh()
        for api.now, names_version in [(1, False), (2, False), (2, True)]:
            call = Call("id", {}, "", (), 0)
            call.names_version = names_version
            await engine.infer(engine.catalogue.find("m"), call)

    asyncio.run(call_after_one_look())
    assert api.targets == ["/predictions/m/1", "/predictions/m", "/predictions/m/1"]


def test_a_settled_gpu_model_is_described_once_a_minute(followed):
    api, catalogue, follow = followed
    follow(180)
    assert (api.descriptions, catalogue.why_not_ready()) == (3, None)


def test_a_version_that_was_registered_anew_between_two_looks_is_another(followed):
    api, catalogue, follow = followed
    seen = []
    for worker_id in ("9001", "9001", "9002"):
        workers = [WorkerState(worker_id, "then", True, 2, 0)]
        api.others = [Registration("m", "2", "m2.mar", ModelSettings(1, 1), workers, True, 10)]
        follow(61)
        seen.append(catalogue.lookup("m", "2"))
    assert [one is seen[0] for one in seen] == [True, True, False]


def test_a_dead_model_is_revived_but_a_slow_load_is_not_cut_short(followed):
    api, catalogue, follow = followed
    follow(60)
    api.worker = api.worker._replace(is_ready=False)
    follow(130)
    (restarted_at,) = api.restarted_at
    assert 70 < restarted_at < 72
    assert "no live worker" in catalogue.why_not_ready()


def test_a_new_model_that_is_given_up_within_seconds_is_seen_to_fail(followed):
    api, _, follow = followed
    for pid in (None, 1, 2):
        api.worker = api.worker._replace(is_ready=False, pid=pid)
        follow(1)
    follow(20)
    (restarted_at,) = api.restarted_at
    assert 12 < restarted_at < 14


def test_a_new_model_is_ready_as_soon_as_it_has_loaded(followed):
    api, catalogue, follow = followed
    for is_ready in (False, True):
        api.worker = api.worker._replace(is_ready=is_ready)
        follow(1)
        assert catalogue.lookup("m", "1").is_ready == is_ready
