"""The environment of a worker, and the lines of its output that are no news."""

from __future__ import annotations

import os
import re

from envelopes._engine.errors import LaunchError
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.settings import Settings

# What TorchServe's package prints as any model loads.
IMPORT_CHATTER = re.compile(
    r"OpenVINO is not enabled$|proceeding without onnxruntime$|ONNX enabled$|Torch TensorRT not enabled$"
    r"|Successfully loaded .*\.yaml\.$|\s*$"
)


def envelope_settings() -> Settings:
    try:
        return Settings.read(None, os.environ)
    except ConfigError as error:  # it would otherwise fail each model in turn
        raise LaunchError(str(error)) from None


def worker_environment(max_bytes: int) -> dict[str, str]:
    return {
        # The most that glibc would choose itself. Below them, it maps and clears fresh pages for every large body.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
        **os.environ,
        "ENVELOPES_MAX_REQUEST_BYTES": str(max_bytes),
        "ENVELOPES_MAX_RESPONSE_BYTES": str(min(envelope_settings().max_response_bytes or max_bytes, max_bytes)),
        "PYTHONUNBUFFERED": "1",
    }
