"""Waits for a plan, writes the archive's handler, tries it, and stores the schema that it turns out to have."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Callable, NoReturn

from envelopes._pack.errors import MissingModule, PackError
from envelopes._pack.trial import (
    checkpoints,
    exports,
    handlers,
    onnx_graphs,
    optimizing,
    pretrained,
    tables,
    torchscript,
)
from envelopes._pack.trial.parts import link_to_store
from envelopes._pack.trial.workbench import Workbench, causes_of
from envelopes._pack.trial_process import Findings, TrialPlan
from envelopes._pipelines.local import linked
from envelopes._schema.schema import ARCHIVE_FILE
from envelopes._tensors.errors import RequestError

_TRIALS = {
    "export": exports.try_out,
    "torchscript": torchscript.try_out,
    "checkpoint": checkpoints.try_out,
    "onnx": onnx_graphs.try_out,
    "huggingface": pretrained.try_out,
    "table": tables.try_out,
    "handler": handlers.try_out,
}


def _findings(plan: TrialPlan, say: Callable[[str], None], in_case: Callable[[Findings | PackError], None]) -> Findings:
    os.chdir(plan.folder)
    sys.path.insert(0, plan.folder)
    sys.dont_write_bytecode = True
    logging.basicConfig(format="%(message)s", level=logging.INFO)  # as in a worker
    for exporter in ("onnx_ir", "onnxscript"):
        logging.getLogger(exporter).setLevel(logging.WARNING)
    bench = Workbench(Path(plan.folder), plan, say)
    try:
        bench.check_module_names()
        with linked(link_to_store(Path(plan.store))):
            schema = _TRIALS[plan.kind](bench)
        if schema:
            bench.write(ARCHIVE_FILE, schema.to_json())
        bench.remove_litter()
        return optimizing.tune(bench, schema, in_case)
    except (Exception, SystemExit) as error:
        if plan.verbose:
            traceback.print_exc()
        is_explained = isinstance(error, (PackError, RequestError))
        kind = MissingModule if any(isinstance(cause, ImportError) for cause in causes_of(error)) else PackError
        raise kind(str(error) if is_explained else f"the model failed to load: {bench.why_not_loaded(error)}") from None
    finally:
        bench.remove_litter()


def _answer_and_exit(line: str, answer_file: Path, reports: int) -> NoReturn:
    def say(text: str) -> None:
        os.write(reports, f"say {text}\n".encode())

    def answer(found: Findings | PackError) -> None:
        failure = {"error": str(found), "lacks_module": isinstance(found, MissingModule)}
        answer_file.write_text(json.dumps(found._asdict() if isinstance(found, Findings) else failure), "ascii")

    status = 1
    try:
        os.write(reports, b"pid %d\n" % os.getpid())
        os.dup2(nothing := os.open(os.devnull, os.O_RDWR), 0)
        if hasattr(os, "register_at_fork"):  # or `pack` would wait for the end of a process that a handler has forked
            os.register_at_fork(after_in_child=lambda: os.dup2(nothing, reports))
        try:
            answer(_findings(TrialPlan.from_json(line), say, answer))
        except PackError as error:
            answer(error)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # a thread that the handler started must not keep this process alive


def _main(answer_file: Path, forks: bool) -> None:
    """`TrialProcess` describes the exchange."""
    reports = os.dup(1)
    os.dup2(2, 1)
    if forks:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends it
    for line in sys.stdin:
        if not forks or not (child := os.fork()):
            _answer_and_exit(line, answer_file, reports)
        os.write(reports, b"status %d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), "--fork" in sys.argv)
