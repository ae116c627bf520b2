"""The process in which a model is tried, as `pack` sees it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from envelopes._pack.errors import MissingModule, PackError
from envelopes._pack.trial_plan import Findings, TrialPlan


class TrialProcess:
    """It starts at once, and imports torch while it waits for a plan. That import is most of a small pack's time.

    It then moves into the archive's folder, as a worker does, so a file left out is missed here and not later.
    One that `is_reused` keeps torch imported, and forks for each plan; it then reports the fork's id and, later, its
    exit status, a line each. Where a fork is not safe, a new process starts as soon as the last has ended.
    """

    def __init__(self, verbose: bool, packages: Path | None = None, is_reused: bool = False) -> None:
        """`packages` is a folder of installed requirements, which go before this Python's own."""
        self._scratch = tempfile.TemporaryDirectory(prefix="envelopes-trial-")
        self._answer_file, self._log_file = (Path(self._scratch.name, name).absolute() for name in ("answer", "log"))
        self._verbose, self._packages, self._is_reused = verbose, packages, is_reused
        self._forks = is_reused and sys.platform == "linux"
        self._running: int | None = None  # the id of the process that has a plan
        self._start()

    def __enter__(self) -> TrialProcess:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._end()
        self._scratch.cleanup()

    def stop(self) -> None:
        """Makes `run` fail at once, if another thread is in it."""
        if running := self._running:
            with contextlib.suppress(OSError):
                os.kill(running, getattr(signal, "SIGKILL", signal.SIGTERM))

    def run(self, plan: TrialPlan) -> Findings:
        self._answer_file.unlink(missing_ok=True)
        status = self._status_after(plan)
        last_words = self._log_file.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        self._log_file.write_bytes(b"")
        if self._is_reused and self._process.poll() is not None:
            self._end()
            self._start()
        if not self._answer_file.exists():
            raise PackError(f"the model ended its process with status {status}. {last_words:.300}".strip())
        answer = json.loads(self._answer_file.read_bytes())
        if "error" in answer:
            raise (MissingModule if answer["lacks_module"] else PackError)(answer["error"])
        return Findings(**answer)

    def _start(self) -> None:
        paths = filter(None, [self._packages, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        command = [sys.executable, "-u", "-m", "envelopes._pack.trial", str(self._answer_file)]
        with self._log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, *["--fork"] * self._forks],
                cwd=self._scratch.name,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if self._verbose else log,
            )

    def _end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _status_after(self, plan: TrialPlan) -> int:
        plans, reports = self._process.stdin, self._process.stdout
        assert plans is not None
        assert reports is not None
        with contextlib.suppress(BrokenPipeError):  # it has failed to start, and its log says why
            plans.write(plan.to_json().encode() + b"\n")
            plans.flush()
        self._running = int(reports.readline() or 0) if self._forks else self._process.pid
        report = reports.readline() if self._forks else b""
        status = int(report) if report else self._process.wait()
        self._running = None
        return status
