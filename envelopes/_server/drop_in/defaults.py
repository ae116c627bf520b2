"""What TorchServe does where its configuration says nothing."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from envelopes._engine.plan import whole_property

_DEFAULTS = {
    "decode_input_request": "true",
    "job_queue_size": "100",
    "max_request_size": "6553500",
    "max_response_size": "6553500",
}


def with_torchserves_defaults(own: Mapping[str, str]) -> dict[str, str]:
    """An envelope that is named stays, TorchServe's own too, since ours answer otherwise in places."""
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    properties = {**_DEFAULTS, **own, "service_envelope": own.get("service_envelope") or "auto"}
    if not whole_property(own, "default_workers_per_model") and (not has_gpu or own.get("number_of_gpu") == "0"):
        properties["default_workers_per_model"] = str(_core_count())
    return properties


def _core_count() -> int:
    """As Java counts them: within a container's limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(count, math.ceil(quota / period))
    return count
