"""The process in which a model is tried, as `pack` sees it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from envelopes._packing.errors import MissingModule, PackError
from envelopes._packing.plan import Findings, Plan


class TrialProcess:
    """It starts at once, and imports torch while it waits for its one plan. That import is most of a small pack's time.

    It then moves into the archive's folder, as a worker does, so a file left out is missed here and not later.
    """

    def __init__(self, verbose: bool, packages: Path | None = None) -> None:
        """`packages` is a folder of installed requirements, which go before this Python's own."""
        self._scratch = tempfile.TemporaryDirectory(prefix="envelopes-trial-")
        self._answer_file, self._log_file = Path(self._scratch.name, "answer.json"), Path(self._scratch.name, "log")
        paths = filter(None, [packages and str(packages), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        with self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "envelopes._packing.trial", str(self._answer_file.absolute())],
                cwd=self._scratch.name,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))},
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__ if verbose else log,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> TrialProcess:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._process:
            self.stop()
        self._scratch.cleanup()

    def stop(self) -> None:
        """Another thread may call it, to make `run` fail at once."""
        self._process.kill()

    def run(self, plan: Plan) -> Findings:
        self._process.communicate(plan.to_json().encode())
        if not self._answer_file.exists():
            last_words = self._log_file.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            status = self._process.returncode
            raise PackError(f"the model ended its process with status {status}. {last_words:.300}".strip())
        answer = json.loads(self._answer_file.read_bytes())
        if "error" in answer:
            raise (MissingModule if answer["lacks_module"] else PackError)(answer["error"])
        return Findings(**answer)
