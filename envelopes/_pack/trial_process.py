"""The process in which a model is tried, as `pack` sees it: what it is told, and what it answers."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, NamedTuple

from envelopes._client.input_files import InputFile
from envelopes._pack.errors import MissingModule, PackError


class TrialPlan(NamedTuple):
    folder: str
    name: str
    config: dict[str, Any]  # as the user gave it
    kind: str  # "handler", or the value of a `sources.Kind`
    details: dict[str, Any]  # the handler, the model's file and class, or a Hugging Face recipe
    verbose: bool
    samples: list[InputFile]
    store: str
    optimize: str | None  # None if the user gave no level
    cache: str | None  # a folder in which to keep what optimizing gave

    @property
    def batch_size(self) -> int:
        return int(self.config.get("batchSize", 1))

    def to_json(self) -> str:
        samples = [{**sample._asdict(), "body": base64.b64encode(sample.body).decode()} for sample in self.samples]
        return json.dumps({**self._asdict(), "samples": samples}, skipkeys=True, default=str)

    @classmethod
    def from_json(cls, text: str) -> TrialPlan:
        fields = json.loads(text)
        samples = [InputFile(**{**one, "body": base64.b64decode(one["body"])}) for one in fields["samples"]]
        return cls(**{**fields, "samples": samples})


class Findings(NamedTuple):
    settings: dict[str, Any]  # for the `envelope:` section
    notes: list[str]
    ran_sample: bool
    recipe: dict[str, Any]  # empty for a handler of the user's
    batching: tuple[int, float] | None  # the batch size that pays, and the seconds of a lone call


class TrialProcess:
    """It starts at once, and imports torch while it waits for a plan. That import is most of a small pack's time.

    It then moves into the archive's folder, as a worker does, so a file left out is missed here and not later.
    One that `is_reused` keeps torch imported, and forks for each plan. Where a fork is not safe, a new process starts
    as soon as the last has ended. Each line of its output is a report: `pid`, `say`, or a fork's `status`.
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

    def run(self, plan: TrialPlan, say: Callable[[str], None]) -> Findings:
        self._answer_file.unlink(missing_ok=True)
        status = self._status_after(plan, say)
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

    def _status_after(self, plan: TrialPlan, say: Callable[[str], None]) -> int:
        plans, reports = self._process.stdin, self._process.stdout
        assert plans is not None
        assert reports is not None
        with contextlib.suppress(BrokenPipeError):  # it has failed to start, and its log says why
            plans.write(plan.to_json().encode() + b"\n")
            plans.flush()
        self._running = None if self._forks else self._process.pid
        for line in reports:
            kind, _, value = line.decode().strip().partition(" ")
            if kind == "pid":
                self._running = int(value)
            elif kind == "say":
                say(value)
            else:
                status = int(value)
                break
        else:
            status = self._process.wait()
        self._running = None
        return status
