"""Metrics of what the workers and the machine use. Reading these can be slow, so it is done off the event loop."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_OF_WORKER = ("model", "version", "worker")
_MEGABYTE, _GIGABYTE = 1 << 20, 1 << 30  # as TorchServe counts them


class _Gpu(NamedTuple):
    used: int
    total: int
    percent_busy: int | None  # a GPU that is divided into MIG devices does not tell
    used_by: Mapping[int, int]  # process ids are the host's, which a container may not share


class Machine:
    def __init__(self) -> None:
        self._cpu_times = psutil.cpu_times()

    def read(self, workers: Mapping[int, tuple[str, str, str]], has_torchserves: bool) -> list[Metric]:
        """`workers` are the labels of each process id."""
        gpus = _read_gpus()
        families = [*_of_workers(workers, gpus), *_of_gpus(gpus), *(self._torchserves(gpus) if has_torchserves else ())]
        return [family for family in families if family.samples]

    def _torchserves(self, gpus: Mapping[str, _Gpu]) -> Iterator[Metric]:
        """With its names, labels and units, for the dashboards that were made for it."""
        memory, disk, host = psutil.virtual_memory(), psutil.disk_usage("/"), socket.gethostname()
        of_machine = {
            "CPUUtilization": self._percent_busy(),
            "MemoryUsed": memory.used / _MEGABYTE,
            "MemoryAvailable": memory.available / _MEGABYTE,
            "MemoryUtilization": memory.percent,
            "DiskUsage": disk.used / _GIGABYTE,
            "DiskAvailable": disk.free / _GIGABYTE,
            "DiskUtilization": disk.percent,
        }
        text = "Torchserve prometheus gauge metric"
        for name, value in of_machine.items():
            yield _gauge(name, text, ("Level", "Hostname"), {("Host", host): value})
        labels, found = ("Level", "DeviceId", "Hostname"), {("Host", index, host): gpu for index, gpu in gpus.items()}
        yield _gauge("GPUMemoryUsed", text, labels, {key: gpu.used / _MEGABYTE for key, gpu in found.items()})
        yield _gauge("GPUMemoryUtilization", text, labels, {k: 100 * gpu.used / gpu.total for k, gpu in found.items()})
        yield _gauge("GPUUtilization", text, labels, {key: gpu.percent_busy for key, gpu in found.items()})

    def _percent_busy(self) -> float:
        """Since the last reading. psutil's own figure is kept for each thread, and so would often be 0."""
        before, self._cpu_times = self._cpu_times._asdict(), psutil.cpu_times()
        spent = {kind: max(0, now - before[kind]) for kind, now in self._cpu_times._asdict().items()}
        total = sum(seconds for kind, seconds in spent.items() if not kind.startswith("guest"))  # which is in `user`
        return round(100 * (1 - (spent["idle"] + spent.get("iowait", 0)) / total), 1) if total else 0.0


def _of_workers(workers: Mapping[int, tuple[str, str, str]], gpus: Mapping[str, _Gpu]) -> list[Metric]:
    cpu = CounterMetricFamily("envelopes_worker_cpu_seconds", "A worker's CPU time.", labels=_OF_WORKER)
    memory = GaugeMetricFamily("envelopes_worker_memory_bytes", "A worker's share of memory.", labels=_OF_WORKER)
    on_gpu = GaugeMetricFamily("envelopes_worker_gpu_memory_bytes", "A worker's GPU memory.", labels=_OF_WORKER)
    # Only our own: behind --attach, an id may be that of a process on another machine.
    for process in psutil.Process().children(recursive=True) if workers else ():
        if (labels := workers.get(process.pid)) is None:
            continue
        with contextlib.suppress(psutil.Error):  # it has just ended
            cpu.add_metric(labels, sum(process.cpu_times()[:2]))
            # Workers are forks, and share torch's pages, which RSS would count once for each.
            memory.add_metric(labels, process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss)
        if sizes := [gpu.used_by[process.pid] for gpu in gpus.values() if process.pid in gpu.used_by]:
            on_gpu.add_metric(labels, sum(sizes))
    return [cpu, memory, on_gpu]


def _of_gpus(gpus: Mapping[str, _Gpu]) -> Iterator[Metric]:
    labels, found = ("gpu",), {(index,): gpu for index, gpu in gpus.items()}
    busy = {key: gpu.percent_busy / 100 for key, gpu in found.items() if gpu.percent_busy is not None}
    yield _gauge("envelopes_gpu_utilization", "The share of time that a GPU is busy.", labels, busy)
    yield _gauge("envelopes_gpu_memory_bytes", "GPU memory in use.", labels, {k: g.used for k, g in found.items()})
    yield _gauge("envelopes_gpu_memory_total_bytes", "A GPU's memory.", labels, {k: g.total for k, g in found.items()})


def _gauge(name: str, text: str, labels: tuple[str, ...], values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric(key, value)
    return family


def _read_gpus() -> dict[str, _Gpu]:
    """By index, as nvidia-smi numbers them. NVML starts no CUDA context, and so takes none of their memory."""
    try:
        import pynvml as nvml
    except ImportError:
        return {}
    gpus = {}
    with contextlib.suppress(nvml.NVMLError), contextlib.ExitStack() as stack:  # there is no driver
        nvml.nvmlInit()
        stack.callback(nvml.nvmlShutdown)
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):  # whatever a device has told by then stays
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                memory, used_by = nvml.nvmlDeviceGetMemoryInfo(device), dict[int, int]()
                gpus[str(index)] = _Gpu(memory.used, memory.total, None, used_by)
                busy = nvml.nvmlDeviceGetUtilizationRates(device).gpu
                gpus[str(index)] = _Gpu(memory.used, memory.total, busy, used_by)
                processes = nvml.nvmlDeviceGetComputeRunningProcesses(device)
                used_by.update((one.pid, one.usedGpuMemory) for one in processes if one.usedGpuMemory)
    return gpus
