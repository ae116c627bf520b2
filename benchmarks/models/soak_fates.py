"""The values that make the soak's handlers fail, each in its own way."""

import ctypes
import os
import time
from typing import Any

FATES = {"crashing": -13, "exiting": -14, "segfaulting": -15, "hanging": -16}


def suffer(values: Any) -> None:
    if (values == FATES["crashing"]).any():
        raise ValueError("unlucky")
    if (values == FATES["exiting"]).any():
        os._exit(1)
    if (values == FATES["segfaulting"]).any():
        ctypes.string_at(0)
    if (values == FATES["hanging"]).any():
        time.sleep(3600)
