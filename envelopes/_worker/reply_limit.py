"""Finds the `max_response_size` of the TorchServe that started this worker, which does not pass it on."""

from __future__ import annotations

from pathlib import Path

import javaproperties
import psutil

_FRONTEND_CLASS = "org.pytorch.serve.ModelServer"
_DEFAULT_BYTES = 6_553_500


def frontend_reply_limit() -> int | None:
    """None outside TorchServe, and where its configuration cannot be told."""
    try:
        for process in psutil.Process().parents()[:2]:  # torchrun may stand between
            arguments = process.cmdline()
            if _FRONTEND_CLASS in arguments:
                return _configured_limit(arguments, process.environ(), Path(process.cwd()))
    except (psutil.Error, OSError, ValueError):
        pass
    return None


def _configured_limit(arguments: list[str], environment: dict[str, str], folder: Path) -> int | None:
    """Follows the order in which the frontend's ConfigManager looks."""
    name = environment.get("TS_CONFIG_FILE") or (arguments[arguments.index("-f") + 1] if "-f" in arguments else None)
    if name is None and "-ncs" not in arguments:
        snapshots = list((folder / environment.get("LOG_LOCATION", "logs") / "config").glob("*.cfg"))
        name = str(max(snapshots)) if snapshots else None  # their names start with the time
    file = folder / (name or "config.properties")
    if name and not file.exists():
        return None
    properties = javaproperties.loads(file.read_bytes()) if file.exists() else {}
    if properties.get("enable_envvars_config", "").lower() == "true" and "TS_MAX_RESPONSE_SIZE" in environment:
        return int(environment["TS_MAX_RESPONSE_SIZE"])
    return int(properties.get("max_response_size", _DEFAULT_BYTES))
