"""How many threads a worker may compute with.

Threads beyond the cores spin as they wait for each other, and make every worker several times slower.
"""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path, PurePosixPath

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def usable_cores(root: Path = Path("/")) -> int:
    """Within the process's affinity, and the CPU quota of its control group and those above it, in v1 or v2."""
    limits: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us") if controllers else ("./{}/cpu.max",)
        for folder in (group, *PurePosixPath(group).parents):  # in a container, its own group is mounted as the root
            with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
                texts = [(root / "sys/fs/cgroup" / name.format(folder)).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
                limits.append(quota / period if quota > 0 else math.inf)
    return max(int(min(limits)), 1)


def share_cores() -> int:
    """Keeps torch to this worker's share of the cores, and returns that for a runtime with threads of its own.

    The native engine has seen to it already, and the user's own choice stands.
    """
    import torch

    if not any(map(os.environ.get, THREAD_VARIABLES)):
        share = max(usable_cores() // _workers_of_this_model(), 1)
        if share < torch.get_num_threads():
            torch.set_num_threads(share)
    return int(torch.get_num_threads())


def _workers_of_this_model() -> int:
    """TorchServe does not tell a worker their number. But it starts them together, each in the model's folder."""
    import psutil

    count, folder = 0, os.getcwd()
    for process in psutil.Process(os.getppid()).children() if os.getppid() else ():
        with contextlib.suppress(psutil.Error):
            count += process.cwd() == folder and any("model_service_worker" in word for word in process.cmdline())
    return max(count, 1)
