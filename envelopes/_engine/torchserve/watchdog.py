"""A small process that clears up after `envelopes serve`, even when that is killed outright.

It reads TorchServe's process id from its input, and acts when the input closes, which the kernel sees to.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time

import psutil


def clear_up(leader: int | None, folder: str) -> None:
    """TorchServe has nothing to save, and its own shutdown only kills the workers after a pause: so it is killed."""
    family = []
    if leader is not None:
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)  # reaches workers whose frontend has died
    for member in family:  # and this, those that torchrun put in a group of their own
        with contextlib.suppress(psutil.Error):
            member.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    told = sys.stdin.read()
    clear_up(int(told) if told else None, sys.argv[1])
