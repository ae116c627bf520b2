"""The metrics of workers and of the machine. tests/security/test_access_log.py has those of requests."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support.gateway import gateway
from support.rig import HANDLERS, archive, free_ports

from envelopes._server.observe.machine import Machine


def values(families):
    """By name, and then by the labels' values in the order of their names."""
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        found.setdefault(sample.name, {})[tuple(text for _, text in sorted(sample.labels.items()))] = sample.value
    return found


def scrape(url):
    return values(text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=30).text))


def test_workers_readiness_and_what_they_use(served):
    found, rows = scrape(served.url), ("rows", "1.0")
    assert found["envelopes_workers"][rows] == found["envelopes_model_ready"][rows] == found["envelopes_ready"][()] == 1
    assert 0 < found["envelopes_load_seconds"][rows] < 180
    workers = served.workers()
    cpu, memory = found["envelopes_worker_cpu_seconds_total"], found["envelopes_worker_memory_bytes"]
    assert len(cpu) == len(memory) == len(workers) == sum(found["envelopes_workers"].values())
    assert 0 < sum(cpu.values()) <= sum(sum(one.cpu_times()[:2]) for one in workers) + 1e-6
    assert 1e6 < sum(memory.values()) <= sum(one.memory_info().rss for one in workers)
    assert "CPUUtilization" not in found


def test_drop_in_has_torchserves_series_and_lists_its_route(tmp_path):
    archive(tmp_path, "rows", HANDLERS / "rows:obeys")
    management, metrics = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    lines = [f"management_address={management}", f"metrics_address={metrics}", "metrics_mode=prometheus"]
    lines += ["load_models=all", "disable_token_authorization=true", "default_workers_per_model=2"]
    (tmp_path / "config.properties").write_text("\n".join(lines))
    with gateway(tmp_path, "--drop-in", "--ts-config", tmp_path / "config.properties") as server:
        found, paths = scrape(metrics), requests.get(f"{server.url}/openapi.json", timeout=30).json()["paths"]
    of_host = socket.gethostname(), "Host"
    assert found["DiskUsage"][of_host] == pytest.approx(psutil.disk_usage("/").used / 2**30, abs=5)
    assert 0 < found["MemoryAvailable"][of_host] < psutil.virtual_memory().total / 2**20
    assert all(0 <= found[f"{name}Utilization"][of_host] <= 100 for name in ("CPU", "Memory", "Disk"))
    assert "post" in paths["/predictions/rows"]


def test_a_process_that_is_not_ours_is_not_read():
    assert Machine().read({os.getppid(): ("m", "1.0", "9000")}, False) == Machine().read({}, False)


def test_gpus_as_a_stand_in_for_the_driver_tells_them(monkeypatch):
    """The second is divided, and so does not say how busy it is."""
    nvml = pytest.importorskip("pynvml")

    def rates(device):
        if device:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return nvml.c_nvmlUtilization_t(gpu=40)

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as worker:
        for name, answer in {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: 2,
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetMemoryInfo": lambda device: nvml.c_nvmlMemory_t(total=8 << 30, used=(2 + device) << 30),
            "nvmlDeviceGetUtilizationRates": rates,
            "nvmlDeviceGetComputeRunningProcesses": lambda _: [SimpleNamespace(pid=worker.pid, usedGpuMemory=512)],
        }.items():
            monkeypatch.setattr(nvml, name, answer)
        found, host = values(Machine().read({worker.pid: ("m", "1.0", "9000")}, True)), socket.gethostname()
        worker.communicate(b"\n")
    assert found["envelopes_gpu_utilization"] == {("0",): 0.4}
    assert found["envelopes_gpu_memory_bytes"] == {("0",): 2 << 30, ("1",): 3 << 30}
    assert found["envelopes_worker_gpu_memory_bytes"] == {("m", "1.0", "9000"): 512}
    assert found["GPUMemoryUsed"] == {("0", host, "Host"): 2048, ("1", host, "Host"): 3072}
    assert (found["GPUMemoryUtilization"]["0", host, "Host"], found["GPUUtilization"]["0", host, "Host"]) == (25, 40)
