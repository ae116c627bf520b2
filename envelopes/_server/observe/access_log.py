"""`--access-log`: a JSON line for each request."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from datetime import datetime, timezone
from typing import Any

import orjson

from envelopes._engine.console import LineWriter, say
from envelopes._engine.errors import LaunchError
from envelopes._server.observe.record import RequestRecord, for_log

# Opened anew by name, a file behind these would have two writers that overwrite each other.
_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}
_GATHER_SECONDS = 0.05  # waking the writer's thread for each line would cost more than making the line


class AccessLog:
    def __init__(self, path: str) -> None:
        try:
            self._writer = _LogWriter(path)
        except OSError as error:
            raise LaunchError(_cannot_write(path, error)) from None
        self._lines: list[bytes] = []

    def observe(self, record: RequestRecord) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._hand_over)
        self._lines.append(_line(_fields(record)))

    def close(self) -> None:
        self._hand_over()
        self._writer.flush()

    def _hand_over(self) -> None:
        lines, self._lines = self._lines, []
        for line in lines:
            self._writer.write(line)


class _LogWriter(LineWriter):
    """Before each write it looks whether the file has been moved away, so rotation needs no signal."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._is_failing = False
        descriptor = os.dup(_STANDARD_STREAMS[path]) if path in _STANDARD_STREAMS else _open(path)
        super().__init__(descriptor, lambda count: _line({"time": _now(), "dropped_lines": count}))

    def _write_whole(self, rest: memoryview) -> None:
        try:
            if self._path not in _STANDARD_STREAMS:
                with contextlib.suppress(OSError):  # the file that is open is better than none
                    self._follow_rotation()
            if self._is_failing:
                super()._write_whole(memoryview(b"\n"))  # the last line may have been cut short
            super()._write_whole(rest)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                say(f"{_cannot_write(self._path, error)}; its lines are lost until it can.")
            self._is_failing = True

    def _follow_rotation(self) -> None:
        if not (os.path.exists(self._path) and os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))):
            old, self._descriptor = self._descriptor, _open(self._path)
            self._is_failing = False
            os.close(old)


def _open(path: str) -> int:
    """Appending lets logrotate empty the file in place. Without O_NONBLOCK, a pipe with no reader would hang."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)


def _cannot_write(path: str, error: OSError) -> str:
    return f"--access-log {path!r} cannot be written ({str(error.strerror).lower()})"


def _fields(record: RequestRecord) -> dict[str, Any]:
    protocol, method, path, client = record.request_line()
    servable, call = record.servable, record.call
    fields = {
        "time": _now(),
        "request_id": for_log(record.request_id),
        "client": client,
        "protocol": protocol,
        "method": method,
        "path": path,
        "model": servable.name if servable else None,
        "version": servable.version if servable else None,
        "status": record.status,
        "seconds": _to_microseconds(time.monotonic() - record.started),
    }
    if call is not None and call.queue_seconds is not None:
        fields["queue_seconds"] = _to_microseconds(call.queue_seconds)
        fields["handler_seconds"] = _to_microseconds(call.handler_seconds or 0)
        fields["batch_size"] = call.batch_size
    if record.trace_id:
        fields["trace_id"] = record.trace_id
    return fields


def _to_microseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1e6  # several times as fast as round(seconds, 6)


def _now() -> datetime:
    return datetime.now(timezone.utc)


def _line(fields: dict[str, Any]) -> bytes:
    """In ASCII, since some other characters end a line or steer a terminal."""
    line = orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)
    return line if line.isascii() else json.dumps(orjson.loads(line), separators=(",", ":")).encode() + b"\n"
