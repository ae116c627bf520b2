"""A model as TorchServe's describe call gives it, field for field, from what is already known."""

from __future__ import annotations

import json
from typing import Any

import psutil

from envelopes._engine.servable import Servable, WorkerState

# The fields that model-config.yaml sets, and their values without it.
_TIMES = {"maxRetryTimeoutInSec": 300, "clientTimeoutInMills": 0}
_FLAGS = ("continuousBatching", "useJobTicket", "useVenv")
_SEQUENCES = {"sequenceMaxIdleMSec": 0, "sequenceTimeoutMSec": 0, "maxNumSequence": 0, "maxSequenceJobQueueSize": 0}


def description(servable: Servable, url: str, was_loaded_at_start: bool, queue_depth: int | None) -> dict[str, Any]:
    assert servable.plan is not None
    archive, settings = servable.plan.archive, servable.settings
    config, torchrun = archive.config, archive.config.get("torchrun")
    parallel_type = str(config.get("parallelType") or "").lower().removesuffix("none")
    processes = torchrun.get("nproc-per-node") if isinstance(torchrun, dict) else None
    is_on_gpu = any(worker.gpu_id is not None for worker in servable.workers)
    return {
        "modelName": servable.name,
        "modelVersion": servable.version,
        "modelUrl": url,
        "runtime": archive.manifest.get("runtime", "python"),
        "minWorkers": max(settings.min_workers, len(servable.workers) if settings.min_workers < 0 else 0),
        "maxWorkers": max(settings.max_workers, len(servable.workers) if settings.max_workers < 0 else 0),
        "batchSize": settings.batch_size,
        "maxBatchDelay": settings.max_batch_delay,
        "responseTimeout": settings.response_timeout,
        "startupTimeout": settings.startup_timeout,
        **{key: _whole(config.get(key), default) for key, default in _TIMES.items()},
        "parallelType": parallel_type,
        "parallelLevel": _whole(processes or config.get("parallelLevel"), 0) if parallel_type else 0,
        "deviceType": "gpu" if is_on_gpu else "cpu",
        **({"deviceIds": config["deviceIds"]} if is_on_gpu and config.get("deviceIds") else {}),
        **{key: config.get(key) is True for key in _FLAGS},
        "stateful": config.get("sequenceBatching") is True,
        **{key: _whole(config.get(key), default) for key, default in _SEQUENCES.items()},
        "loadedAtStartup": was_loaded_at_start,
        "workers": list(map(_worker, servable.workers)),
        "jobQueueStatus": {
            "remainingCapacity": max(settings.queue_size - (queue_depth or 0), 0),
            "pendingRequests": queue_depth or 0,
        },
    }


def customized_metadata(body: bytes) -> dict[str, Any]:
    """As TorchServe passes it on: an object without its nulls, or else an empty one."""
    try:
        metadata = json.loads(body, object_hook=lambda one: {key: one[key] for key in one if one[key] is not None})
    except (ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _whole(value: object, default: int) -> int:
    return value if type(value) is int and value > 0 else default


def _worker(worker: WorkerState) -> dict[str, Any]:
    """TorchServe calls any worker that is not ready UNLOADING, even one that is loading."""
    try:
        memory = psutil.Process(worker.pid).memory_info().rss if worker.pid else 0
    except psutil.Error:
        memory = 0
    return {
        "id": worker.id,
        "startTime": worker.started,
        "status": "READY" if worker.is_ready else "UNLOADING",
        "memoryUsage": memory,
        "pid": worker.pid or -1,
        "gpu": worker.gpu_id is not None,
        "gpuUsage": "N/A",
    }
