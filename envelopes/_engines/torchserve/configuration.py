"""The Java frontend's configuration: our defaults, under the user's settings, under what we must decide ourselves."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

from envelopes._engines.environment import worker_environment

# A schema or an error must pass however small the limit is, since TorchServe kills a worker whose reply is too large.
_LEAST_FRONTEND_REPLY_BYTES = 1 << 20
_DEFAULTS = {"disable_system_metrics": "true", "job_queue_size": "1000", "prefer_direct_buffer": "true"}


def private_properties(store: Path, max_bytes: int, own: Mapping[str, str]) -> dict[str, str]:
    """What no file or variable may change."""
    inference, management, metrics, first_worker = _free_ports(4)
    return {
        "inference_address": f"http://127.0.0.1:{inference}",
        "management_address": f"http://127.0.0.1:{management}",
        "metrics_address": f"http://127.0.0.1:{metrics}",
        "grpc_inference_address": "127.0.0.1",
        "grpc_management_address": "127.0.0.1",
        "grpc_inference_port": "0",
        "grpc_management_port": "0",
        "initial_worker_port": str(first_worker),  # a port only where TorchServe lacks Unix sockets
        # Loopback is open to every user of the machine; the key file is not.
        "disable_token_authorization": "false",
        "token_expiration_min": "5000000",
        "enable_model_api": "true",
        "model_store": str(store),
        "workflow_store": str(store),
        "load_models": "all",
        "max_request_size": str(max_bytes),
        "max_response_size": str(max(max_bytes, _LEAST_FRONTEND_REPLY_BYTES)),
        "service_envelope": own["service_envelope"],
    }


def default_properties() -> dict[str, str]:
    # TorchServe starts a worker for each GPU, or else for each core; but one worker's torch already uses every core.
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return dict(_DEFAULTS) if has_gpu else {**_DEFAULTS, "default_workers_per_model": "1"}


def environment(private: Mapping[str, str], max_bytes: int) -> dict[str, str]:
    overruled = {"TS_CONFIG_FILE", *(f"TS_{key.upper()}" for key in private)}
    return {name: value for name, value in worker_environment(max_bytes).items() if name not in overruled}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
