"""The process from which workers are forked. It has imported torch, and has touched no device and no thread pool.

So a worker starts in milliseconds, and shares torch's memory with the others. When the socket to the engine closes,
which the kernel sees to even after a SIGKILL, it ends every worker and removes the engine's folder.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Sequence

from envelopes._engine.native.child.process import become_worker
from envelopes._engine.native.protocol import (
    CAN_FORK_TORCH,
    ENDED,
    KILL,
    NOTICE,
    READY,
    SIGNALLED,
    START,
    STARTED,
    STOP_SIGNALS,
)

# Not TorchServe's BaseHandler: importing it asks CUDA for its devices.
_PRELOADED = ("torch", "ts.model_loader", "envelopes._engine.native.child.serving", "envelopes._worker.tensor_handler")
_DESCRIPTORS_OF_A_WORKER = 3


class _ForkServer:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._tickets: dict[int, int] = {}  # by process id
        self._wakeup = socket.socketpair()

    def serve(self) -> None:
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        polling = select.poll()
        for own in (self._control, self._wakeup[0]):
            polling.register(own, select.POLLIN)
        while True:
            readable = dict(polling.poll())
            if self._wakeup[0].fileno() in readable:
                if set(self._wakeup[0].recv(4096)) - {signal.SIGCHLD}:
                    self._control.sendall(NOTICE.pack(SIGNALLED, 0, 0))
                self._reap()
            if self._control.fileno() in readable and not self._obey():
                return

    def end_all(self) -> None:
        for pid in self._tickets:
            _kill_family(pid)
        for pid in self._tickets:
            os.waitpid(pid, 0)

    def _obey(self) -> bool:
        message, descriptors, _, _ = socket.recv_fds(self._control, NOTICE.size, _DESCRIPTORS_OF_A_WORKER)
        if not message:
            return False
        kind, ticket, _ = NOTICE.unpack(message)
        if kind == START:
            self._fork(ticket, descriptors)
        for pid in [pid for pid, own in self._tickets.items() if kind == KILL and own == ticket]:
            _kill_family(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _fork(self, ticket: int, descriptors: Sequence[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            print(f"Cannot start a worker: {error}", file=sys.stderr)
            self._control.sendall(NOTICE.pack(ENDED, ticket, 1))
            return
        if pid == 0:
            try:
                self._become_worker(descriptors)
            finally:
                os._exit(1)  # never back into this loop
        self._tickets[pid] = ticket
        self._control.sendall(NOTICE.pack(STARTED, ticket, pid))

    def _become_worker(self, descriptors: Sequence[int]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in (self._control, *self._wakeup):
            own.close()
        become_worker(*descriptors)

    def _reap(self) -> None:
        while self._tickets:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid in self._tickets:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)  # whatever its handler had started
                self._control.sendall(NOTICE.pack(ENDED, self._tickets.pop(pid), os.waitstatus_to_exitcode(status)))


def _kill_family(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have made its group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _gpu_count() -> int:
    """Asked in a process that is thrown away, since a process that has asked CUDA can no longer be forked."""
    pid = os.fork()
    if pid == 0:
        count = 0
        try:
            torch = importlib.import_module("torch")
            count = torch.cuda.device_count() or int(torch.backends.mps.is_available())
        finally:
            os._exit(count)
    return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)


def _main(control: socket.socket, home: str) -> None:
    for number in STOP_SIGNALS:  # a service manager signals every process, but the engine has to drain first
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    for name in _PRELOADED if CAN_FORK_TORCH else ():
        importlib.import_module(name)
    gc.freeze()  # or each worker's collector would write to, and so copy, every shared page
    gc.enable()
    server = _ForkServer(control)
    with contextlib.suppress(ConnectionError):
        control.sendall(NOTICE.pack(READY, 0, _gpu_count()))
        server.serve()
    server.end_all()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # torch takes a while to tidy up


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
