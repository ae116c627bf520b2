"""The Java frontend's configuration: our defaults, under the user's settings, under what we must decide ourselves."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from envelopes._engine.environment import worker_environment

TORCHSERVES_ENVELOPES = ("body", "json", "kserve", "kservev2")

# A schema or an error must pass however small the limit is, since TorchServe kills a worker whose reply is too large.
_LEAST_FRONTEND_REPLY_BYTES = 1 << 20
_DEFAULTS = {"disable_system_metrics": "true", "job_queue_size": "1000", "prefer_direct_buffer": "true"}
_NOT_PASSED_ON = ("model_snapshot", "cors_")  # the gateway's business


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
        "load_models": "",
        "async_logging": "false",  # the log's order tells when it has started
        "debug": "false",
        "enable_grpc_ssl": "false",
        "enable_metrics_api": "true",
        "max_request_size": str(max_bytes),
        "max_response_size": str(max(max_bytes, _LEAST_FRONTEND_REPLY_BYTES)),
        "service_envelope": own["service_envelope"],
    }


def all_properties(own: Mapping[str, str], private: Mapping[str, str]) -> dict[str, str]:
    passed_on = {key: value for key, value in own.items() if not key.startswith(_NOT_PASSED_ON)}
    return {**_DEFAULTS, **passed_on, **private}


def environment(private: Mapping[str, str], max_bytes: int, site_folder: Path) -> dict[str, str]:
    """`site_folder` goes first on the workers' import path."""
    overruled = {"TS_CONFIG_FILE", *(f"TS_{key.upper()}" for key in private)}
    variables = {name: value for name, value in worker_environment(max_bytes).items() if name not in overruled}
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [str(site_folder), variables.get("PYTHONPATH")]))}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
