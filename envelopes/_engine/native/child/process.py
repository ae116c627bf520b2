"""A worker as a process: how it comes to look like TorchServe's, its signals and its end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import signal
import sys
import traceback
from typing import NoReturn

from envelopes._engine.native.protocol import CAN_FORK_TORCH, STOP_SIGNALS, Board, Channel, Launch

_PR_SET_PDEATHSIG = 1


def become_worker(link: int, output: int, board: int) -> NoReturn:
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for standard in (1, 2):
        os.dup2(output, standard)
    os.close(output)
    channel = Channel(link, _exit)
    launch = Launch(*channel.receive())
    os.chdir(launch.folder)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(launch.import_path)
    if launch.python or not CAN_FORK_TORCH or _hides_a_loaded_module(launch, inherited):
        python = launch.python or sys.executable
        for descriptor in (link, board):
            os.set_inheritable(descriptor, True)
        for number in STOP_SIGNALS:  # until the new Python can note them
            signal.signal(number, signal.SIG_IGN)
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
        _pass_on_signals(Board(board, 0))
        from envelopes._engine.native.child import serving

        serving.serve(channel, board)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status & 0xFF)


def _pass_on_signals(board: Board) -> None:
    """Only the engine can tell whether this worker is to go, or the whole server, which must first drain its queue."""

    def note(*details: object) -> None:
        board.signals[0] = 1

    for number in STOP_SIGNALS:
        signal.signal(number, note)
    os.register_at_fork(after_in_child=_restore_signals)


def _restore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _exit(status: int = 0) -> NoReturn:
    """Python's own exit would wait for a handler's threads, and tear down torch, which copies its shared pages."""
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    del sys.path[0]  # the current folder, which has its own place in PYTHONPATH
    _serve(Channel(int(sys.argv[1]), _exit), int(sys.argv[2]))
