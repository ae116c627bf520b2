"""The engine's side of the fork server, which starts and kills workers, and is started again if it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from envelopes._engine.native.protocol import ENDED, KILL, NOTICE, READY, SIGNALLED, START, STARTED

_PROGRAM = "envelopes._engine.native.child.fork_server"
_CLOSING_SECONDS = 10


class Process:
    def __init__(self, ticket: int) -> None:
        loop = asyncio.get_running_loop()
        self.ticket = ticket
        self.pid: asyncio.Future[int] = loop.create_future()  # 0 if it could not be started
        self.status: asyncio.Future[int] = loop.create_future()  # negative for a signal


class ForkServer:
    """Even if this process is killed outright, the fork server ends the workers and removes `home`."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self.signalled_at = -math.inf  # when it was last told to stop, as every process of a service is
        self._home = home
        self._environment = environment
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count(1)
        self._processes: dict[int, Process] = {}
        self._one_at_a_time = asyncio.Lock()  # so that the socket's buffer cannot fill
        self._control: socket.socket | None = None
        self._launch()

    async def gpu_count(self) -> int | None:
        """None if the fork server ended before it was ready."""
        return await asyncio.shield(self._gpu_count)

    async def start(self, descriptors: Sequence[int]) -> Process:
        """`descriptors` are the worker's socket, its output and its board."""
        process = Process(next(self._tickets))
        async with self._one_at_a_time:
            if self._control is None:
                self._launch()
            await self.gpu_count()
            self._processes[process.ticket] = process
            self._send(START, process.ticket, descriptors)
            try:
                await asyncio.shield(process.pid)
            except asyncio.CancelledError:
                self.kill(process)
                raise
        return process

    def kill(self, process: Process) -> None:
        if not process.status.done():
            self._send(KILL, process.ticket)

    async def close(self) -> None:
        if not self._gpu_count.done():
            self._server.kill()  # it is still importing torch, and has no workers
        self._disconnect()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._server.wait, _CLOSING_SECONDS)

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", _PROGRAM, str(theirs.fileno()), self._home],
                cwd=self._home,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must not reach the workers while requests drain
            )
        self._gpu_count: asyncio.Future[int | None] = self._loop.create_future()
        self._loop.add_reader(self._control.fileno(), self._read_notice, self._control)

    def _send(self, kind: int, ticket: int, descriptors: Sequence[int] = ()) -> None:
        if self._control is None:
            self._disconnect()
            return
        with contextlib.suppress(ConnectionError):  # which `_read_notice` is about to find too
            socket.send_fds(self._control, [NOTICE.pack(kind, ticket, 0)], descriptors)

    def _read_notice(self, control: socket.socket) -> None:
        try:
            kind, ticket, value = NOTICE.unpack(control.recv(NOTICE.size, socket.MSG_WAITALL))
        except (ConnectionError, struct.error):
            self._server.kill()
            self._server.wait()
            self._disconnect()
            return
        if kind == READY:
            self._gpu_count.set_result(value)
        elif kind == STARTED:
            self._processes[ticket].pid.set_result(value)
        elif kind == SIGNALLED:
            self.signalled_at = time.monotonic()
        elif kind == ENDED:
            self._note_end(ticket, value)

    def _note_end(self, ticket: int, status: int) -> None:
        process = self._processes.pop(ticket)
        if not process.pid.done():
            process.pid.set_result(0)
        if not process.status.done():
            process.status.set_result(status)

    def _disconnect(self) -> None:
        if self._control is not None:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
            self._control = None
        if not self._gpu_count.done():
            self._gpu_count.set_result(None)
        for ticket in list(self._processes):
            self._note_end(ticket, -signal.SIGKILL)
