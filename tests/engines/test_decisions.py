"""What `envelopes serve` decides from files and settings, with no server."""

import asyncio
import json
import time

import pytest
from support.rig import HANDLERS, SCRIPTS, archive, run_archiver

from envelopes._archive import kserve_layout, read_archive, version_order
from envelopes._engine import console
from envelopes._engine.catalogue import Catalogue
from envelopes._engine.errors import LaunchError
from envelopes._engine.native.pool import Gpus
from envelopes._engine.native.scheduler import Scheduler
from envelopes._engine.plan import plan_for
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._server.run.configuration import read_properties, size_limit, with_defaults
from envelopes._server.run.preparation import first_models

SNAPSHOT_SETTINGS = {"defaultVersion": False, "minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 1}


def printed(capfd):
    console.flush()
    return capfd.readouterr().err


def test_versions_sort_as_people_read_them():
    ordered = ["beta", "1", "1.9", "1.10", "2.0-rc2", "2.0-rc10", "2.0", "9", "v10"]
    assert sorted(ordered[1::2] + ordered[::2], key=version_order) == ordered


def test_where_the_size_limit_comes_from(monkeypatch):
    properties = {"max_request_size": "10", "max_response_size": "20"}
    assert size_limit(None, {}) == 256 << 20
    assert size_limit(None, properties) == 20
    monkeypatch.setenv("ENVELOPES_MAX_REQUEST_BYTES", "30")
    assert (size_limit(None, properties), size_limit(40, properties)) == (30, 40)


def test_a_later_file_overrides_an_earlier_and_variables_override_both(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("enable_envvars_config=true\njob_queue_size=1\nmetrics_mode=log\n")
    (tmp_path / "b").write_text("job_queue_size = 2 \nmax_request_size=$$THOUSANDS$$000\n")
    monkeypatch.setenv("TS_METRICS_MODE", "prometheus")
    with pytest.raises(LaunchError, match=r"max_request_size.*THOUSANDS"):
        read_properties(tmp_path / "a", tmp_path / "b")
    monkeypatch.setenv("THOUSANDS", "3")
    assert read_properties(tmp_path / "a", None, tmp_path / "b") == {
        "enable_envvars_config": "true",
        "job_queue_size": "2",
        "max_request_size": "3000",
        "metrics_mode": "prometheus",
    }


@pytest.mark.parametrize(
    ("forced", "ours"), [("kserve", "tfserving"), ("json", "tfserving"), ("kservev2", "oip"), ("", "auto")]
)
def test_a_stock_envelope_selects_our_dialect(monkeypatch, forced, ours):
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", forced)
    assert with_defaults(read_properties(None))["service_envelope"] == ours


def test_every_format_of_the_archiver_is_found(tmp_path):
    for version, form in enumerate(("default", "tgz", "no-archive")):
        command = [SCRIPTS / "torch-model-archiver", "--model-name", "m", "--version", str(version)]
        command += ["--handler", HANDLERS / "sampled.py", "--archive-format", form, "--export-path", tmp_path]
        run_archiver(command)
    (tmp_path / "logs").mkdir()
    found = [(entry.archive.path.name, entry.version) for entry in first_models(tmp_path, {})]
    assert found == [("m", "2"), ("m.tar.gz", "1"), ("m.mar", "0")]


def test_kserves_folder_is_known_from_its_root_or_its_store(tmp_path):
    for name in ("model-store", "config"):
        (tmp_path / name).mkdir()
    (tmp_path / "config/config.properties").touch()
    expected = tmp_path / "model-store", tmp_path / "config/config.properties"
    assert kserve_layout(tmp_path) == kserve_layout(tmp_path / "model-store") == expected


def snapshot_of(*versions, **settings):
    listed = {version: {"marName": f"{version}.mar", **settings} for version in versions}
    return json.dumps({"models": {"m": listed}})


@pytest.mark.parametrize(
    ("snapshot", "words"),
    [
        ("{", "is damaged"),
        (snapshot_of("1", **SNAPSHOT_SETTINGS), r"1\.mar, which is missing"),
        (snapshot_of("1", defaultVersion=True, minWorkers=1), "lacks maxWorkers, batchSize, maxBatchDelay for 'm'"),
    ],
)
def test_a_faulty_snapshot(tmp_path, snapshot, words):
    with pytest.raises(LaunchError, match=words):
        first_models(tmp_path, {"model_snapshot": snapshot})


def test_a_snapshot_that_names_no_default_has_the_highest(tmp_path):
    for version in ("1", "2"):
        archive(tmp_path, "m", HANDLERS / "sampled.py", version=version, file_name=f"{version}.mar")
    entries = first_models(tmp_path, {"model_snapshot": snapshot_of("1", "2", **SNAPSHOT_SETTINGS)})
    assert [entry.version for entry in entries] == ["2", "1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_hides_no_setting(tmp_path, encoding):
    (tmp_path / "ts.properties").write_text("job_queue_size=7\r\n", encoding)
    assert read_properties(tmp_path / "ts.properties") == {"job_queue_size": "7"}


def archive_with(tmp_path, config):
    return read_archive(archive(tmp_path, "m", HANDLERS / "rows:obeys", config))


def test_settings_have_torchserves_precedence(tmp_path, capfd):
    listed = {"m": {"1.0": {"batchSize": 4, "maxBatchDelay": 40, "responseTimeout": 44, "minWorkers": 3}}}
    properties = {"models": json.dumps(listed), "default_workers_per_model": "5", "default_startup_timeout": "55"}
    assert plan_for(archive_with(tmp_path, None), properties).settings[:6] == (3, 5, 4, 40, 44, 55)
    # The mere presence of model-config.yaml sets both timeouts.
    own = archive_with(tmp_path, {"batchSize": 0, "maxBatchDelay": 0, "minWorkers": 2, "maxWorkers": 2})
    assert plan_for(own, properties).settings[:6] == (2, 2, 4, 0, 120, 120)
    assert "resets responseTimeout to 120" in printed(capfd)
    assert plan_for(own, properties, batch_size=9).settings.batch_size == 9


def test_a_setting_that_torchserve_would_pass_over_is_named(tmp_path, capfd):
    settings = plan_for(archive_with(tmp_path, {"batchSize": "8", "minWorkers": 4}), {}).settings
    said = printed(capfd)
    assert (settings.batch_size, "batchSize has no effect" in said, "maxWorkers" in said) == (1, True, True)


def test_workers_get_gpus_as_under_torchserve(tmp_path):
    """WorkLoadManager.addThreads: one round for all models, from GPU 1; a model's own deviceIds from their first."""
    gpus, base = Gpus(3), archive_with(tmp_path, None)

    def taken(config, count):
        ids = gpus.for_workers_of(base._replace(config=config))
        return [next(ids) for _ in range(count)]

    assert taken({}, 2) + taken({"deviceType": "gpu"}, 2) == [1, 2, 0, 1]
    assert (taken({"deviceIds": [2, 0]}, 3), taken({"deviceType": "cpu"}, 1)) == ([2, 0, 2], [None])
    assert (taken({"deviceIds": [7]}, 1), next(Gpus(0).for_workers_of(base))) == ([2], None)


def test_a_version_that_sleeps_after_a_failed_load_does_not_follow_the_default():
    catalogue, (default, older, broken) = Catalogue(), [Servable("m", version) for version in "213"]
    broken.report_failed_load("no weights")
    for servable in (default, older, broken):
        catalogue.add(servable)
        servable.set_asleep()
    catalogue.remove(default)
    assert catalogue.lookup("m") is older


class IdleWorker:
    """It has just answered a batch, in a call that took long."""

    is_alive, batches, call_seconds = True, (), 1.0

    def __init__(self):
        self.idle_since, self.sizes = time.monotonic() + 60, []  # so that its grace outlasts the test

    def send(self, jobs):
        self.sizes.append(len(jobs))


@pytest.mark.parametrize(("delay", "sizes"), [(0, [[], [], [], [4]]), (1, [[1], [1, 1], [1, 1, 1], [1, 1, 1, 1]])])
def test_with_a_delay_of_0_a_worker_waits_for_the_callers_that_it_has_answered(tmp_path, delay, sizes):
    plan = plan_for(archive_with(tmp_path, {"batchSize": 8, "maxBatchDelay": delay}), {})

    async def sizes_after_each_call():
        scheduler, worker, found = Scheduler(Servable("m", "1.0", plan)), IdleWorker(), []
        scheduler.workers, scheduler.awaited = [worker], 4
        for _ in range(4):
            scheduler.submit(Call("", {}, "", (), 0))
            await asyncio.sleep(0)
            found.append(worker.sizes[:])
        return found

    assert asyncio.run(sizes_after_each_call()) == sizes
