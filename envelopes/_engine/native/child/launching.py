"""Makes a freshly forked process look like one that TorchServe has started for a model."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import signal
import sys
import traceback
from typing import NoReturn

from envelopes._engine.native.child.channel import Channel
from envelopes._engine.native.child.fork_server import CAN_FORK_TORCH
from envelopes._engine.native.protocol import Launch

_PR_SET_PDEATHSIG = 1


def become_worker(link: int, output: int, board: int) -> NoReturn:
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for standard in (1, 2):
        os.dup2(output, standard)
    os.close(output)
    channel = Channel(link)
    launch = Launch(*channel.receive())
    os.chdir(launch.folder)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(launch.import_path)
    if launch.python or not CAN_FORK_TORCH or _hides_a_loaded_module(launch, inherited):
        python = launch.python or sys.executable
        for descriptor in (link, board):
            os.set_inheritable(descriptor, True)
        os.execv(python, [python, "-m", __spec__.name, str(link), str(board)])
    sys.path[:1] = launch.import_path
    _reseed()
    _serve(channel, board)


def _hides_a_loaded_module(launch: Launch, inherited: list[str]) -> bool:
    """Under TorchServe an archive's own `profile.py`, or its own release of a library, comes before any other."""
    own = [entry for entry in launch.import_path if entry not in inherited]
    return any(module.name in sys.modules for module in pkgutil.iter_modules(own))


def _reseed() -> None:
    """Or every worker would draw the same numbers. Python's own `random` sees to itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()


def _serve(channel: Channel, board: int) -> NoReturn:
    status = 1
    try:
        for descriptor in (channel.socket.fileno(), board):
            os.set_inheritable(descriptor, False)
        faulthandler.enable()  # a crash then says where it happened
        from envelopes._engine.native.child import serving

        serving.serve(channel, board)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status & 0xFF)


if __name__ == "__main__":
    del sys.path[0]  # the current folder, which has its own place in PYTHONPATH
    _serve(Channel(int(sys.argv[1])), int(sys.argv[2]))
