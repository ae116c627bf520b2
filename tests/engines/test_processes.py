"""How the native engine's workers start, share the machine, and stop."""

import os
import subprocess
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import requests
from engines.test_native_engine import OBEYS, opened, order, queue_depth
from support.gateway import gateway, survivors
from support.rig import HANDLERS, SCRIPTS, archive, free_ports, stop, wait_for

from envelopes._worker.cores import usable_cores

pytestmark = pytest.mark.server


@pytest.fixture
def calls(tmp_path):
    return tmp_path / "calls"


def test_a_model_is_never_given_up_and_its_state_holds_the_real_error(tmp_path, calls):
    fault, handler = tmp_path / "fault", tmp_path / "flaky.py"
    check = f"import os\nif os.path.exists({str(fault)!r}):\n    raise OSError('the disk is gone')\n"
    handler.write_text(check + (HANDLERS / "fates.py").read_text())
    archive(tmp_path / "store", "m", tmp_path / "flaky:obeys", {"maxRetryTimeoutInSec": 1})
    with gateway(tmp_path / "store", environment={"CALLS": str(calls)}) as running, ThreadPoolExecutor() as pool:
        fault.touch()
        assert order(running, "m", "exit").status_code == 500
        waiting = pool.submit(order, running, "m", "patient")
        wait_for(lambda: "OSError: the disk is gone" in requests.get(f"{running.url}/v2/models/m/ready").text)
        time.sleep(2)
        fault.unlink()
        assert (waiting.result().text, running.output().count("Failed to load")) == ("patient", 1)
        family, home = running.family(), running.home()
        running.process.kill()
        wait_for(lambda: not survivors(family) and not home.exists(), 15)


def test_a_signal_to_every_process_loses_no_request_and_runs_atexit(tmp_path, calls):
    tidy = f"import atexit\natexit.register(open, {str(tmp_path / 'tidied')!r}, 'w')\n"
    (tmp_path / "tidy.py").write_text(tidy + (HANDLERS / "fates.py").read_text())
    archive(tmp_path / "store", "m", tmp_path / "tidy:obeys")
    with gateway(tmp_path / "store", environment={"CALLS": str(calls)}) as running, ThreadPoolExecutor(6) as pool:
        before = order(running, "m", "pid").text
        slow = [pool.submit(order, running, "m", "sleep0.4") for _ in range(4)]
        wait_for(lambda: queue_depth(running, "m") >= 2)
        depth, last = calls.read_text().count("sleep"), opened(running, "m", "pid")
        wait_for(lambda: calls.read_text().count("sleep") > depth)
        for process in [psutil.Process(running.process.pid), *running.family()]:
            process.terminate()
        with last:
            assert last.makefile("rb").read().endswith(before.encode())
        assert ([one.result().text for one in slow], running.process.wait(20)) == (["sleep0.4"] * 4, 0)
    assert (tmp_path / "tidied").exists()


@pytest.mark.skipif(usable_cores() < 2, reason="there is nothing to share")
def test_workers_share_the_cores_unless_their_handler_has_chosen(tmp_path):
    reports = "import torch\ndef handle(rows, context):\n    return rows and [torch.get_num_threads()]\n"
    (tmp_path / "plain.py").write_text(reports)
    (tmp_path / "chooses.py").write_text(reports + "torch.set_num_threads(3)\n")
    for name in ("plain", "chooses"):
        archive(tmp_path / "store", name, tmp_path / f"{name}.py", {"minWorkers": 2, "maxWorkers": 2})
    with gateway(tmp_path / "store", environment={"OMP_NUM_THREADS": ""}) as running:
        assert order(running, "plain", "x").json() <= usable_cores() // 2
        assert order(running, "chooses", "x").json() == 3


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, group, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    for name, text in {"../../../proc/self/cgroup": group, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_a_log_that_nobody_reads_stops_nothing(tmp_path, calls):
    archive(tmp_path, "m", OBEYS)
    (port,) = free_ports(1)
    command = [SCRIPTS / "envelopes", "serve", "--model-store", tmp_path, f"--http-port={port}", "--grpc-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env={**os.environ, "CALLS": str(calls)}) as process:
        try:
            shout = partial(requests.post, f"http://127.0.0.1:{port}/predictions/m", b"shout", timeout=20)
            wait_for(lambda: shout().ok)
            assert [shout().text for _ in range(60)] == ["shout"] * 60
            process.terminate()
            assert process.wait(20) == 0
        finally:
            stop(process)


def wheel(folder, name, source):
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(f"{name}.py", source)
        file.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        file.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{name}-1.dist-info/RECORD", "")
    return path


@pytest.mark.slow
def test_each_model_has_its_own_requirements_and_modules(tmp_path):
    """`pickletools` is loaded by torch, and so is in every forked process already."""
    store = tmp_path / "store"
    for name, module, config in (
        ("target", "own", None),
        ("venv", "own", {"useVenv": True}),
        ("hides", "pickletools", None),
    ):
        (folder := tmp_path / name).mkdir()
        (folder / "h.py").write_text(f"import {module}\ndef handle(rows, context):\n    return [{module}.WHOSE]\n")
        (folder / "requirements.txt").write_text(f"--no-index\n{wheel(folder, 'own', f'WHOSE = {name!r}')}\n")
        (folder / "pickletools.py").write_text("WHOSE = 'hides'")
        options = (
            ["--extra-files", folder / "pickletools.py"] if name == "hides" else ["-r", folder / "requirements.txt"]
        )
        archive(store, name, folder / "h.py", config, options=options)
    (tmp_path / "ts.properties").write_text("install_py_dep_per_model=true\n")
    with gateway(store, "--ts-config", tmp_path / "ts.properties") as running:
        assert [order(running, name, "x").text for name in ("target", "venv", "hides")] == ["target", "venv", "hides"]
