"""The archive's model-config.yaml, which holds what the user gave and nothing else.

A value in that file beats the server's own, and TorchServe takes the mere presence of the file to mean that both
timeouts are 120 seconds. So an archive for which the user gave no setting has no such file.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from envelopes._pack.errors import PackError
from envelopes._pack.order import Order
from envelopes._tensors.errors import ConfigError, quote
from envelopes._tensors.settings import Settings, check_placement

_BATCH_DELAY_MS = 5  # TorchServe's own 100 is what a lone caller would wait
_LARGEST = 2**31 - 1  # Java's int
# TorchServe's numbers, each with its least value. It drops one of another type or range with only a line in its log.
_NUMBERS = {
    **dict.fromkeys(("batchSize", "responseTimeout", "startupTimeout"), 1),
    **dict.fromkeys(("minWorkers", "maxWorkers", "maxBatchDelay", "maxRetryTimeoutInSec", "clientTimeoutInMills"), 0),
    **dict.fromkeys(("sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxSequenceJobQueueSize", "maxNumSequence"), 0),
    "jobQueueSize": -1,
}
_SWITCHES = ("useJobTicket", "continuousBatching", "sequenceBatching", "asyncCommunication", "useVenv")
_BY_LETTERS = {key.lower(): key for key in (*_NUMBERS, *_SWITCHES, "deviceType", "deviceIds")}


def ordered_config(order: Order) -> dict[str, Any]:
    config = _read(order.config_file) if order.config_file else {}
    if order.batch_size:
        config["batchSize"] = order.batch_size
        if order.batch_size > 1:
            config.setdefault("maxBatchDelay", _BATCH_DELAY_MS)
    if order.workers:
        config["minWorkers"] = config["maxWorkers"] = order.workers
    for key, value in config.items():
        if key in _NUMBERS and not (type(value) is int and _NUMBERS[key] <= value <= _LARGEST):
            wanted = "a positive whole number" if _NUMBERS[key] == 1 else "a whole number"
            raise PackError(f"{key} in {order.config_file} must be {wanted}, not {quote(value)}")
        if key in _SWITCHES and type(value) is not bool:
            raise PackError(f"{key} in {order.config_file} must be true or false, not {quote(value)}")
    return config


def doubts_about(config: Mapping[str, Any]) -> Iterator[str]:
    """Settings that may have no effect. They are no errors, since a handler may read any key of the file."""
    least, most = config.get("minWorkers", 0), config.get("maxWorkers", 0)
    if (least or most) and not 0 < least <= most:
        yield "The config file's number of workers has no effect; give both minWorkers and a maxWorkers no lower."
    yield from check_placement(config)
    for key in config:
        meant = _BY_LETTERS.get(re.sub("[-_ ]", "", str(key)).lower())
        if meant and meant not in config:
            yield f"The server does not read {key} in the config file; its setting is spelt {meant}."


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise PackError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise PackError(f"{path} must hold settings, such as batchSize: 8")
    try:
        check_placement(config)
        Settings.read(config.get("envelope"), {})
    except ConfigError as error:
        raise PackError(f"{path}: {error}") from None
    return config
