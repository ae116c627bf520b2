"""Waits for a plan, writes the archive's handler, tries it, and stores the schema that it turns out to have."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from envelopes._pack.errors import PackError
from envelopes._pack.trial import checkpoints, exports, handlers, onnx_graphs, pretrained, torchscript
from envelopes._pack.trial.explaining import causes_of
from envelopes._pack.trial.workbench import Workbench
from envelopes._pack.trial_plan import TrialPlan
from envelopes._tensors.errors import RequestError

_TRIALS = {
    "export": exports.try_out,
    "torchscript": torchscript.try_out,
    "checkpoint": checkpoints.try_out,
    "onnx": onnx_graphs.try_out,
    "huggingface": pretrained.try_out,
    "handler": handlers.try_out,
}


def _answer(plan: TrialPlan) -> dict[str, Any]:
    os.chdir(plan.folder)
    sys.path.insert(0, plan.folder)
    sys.dont_write_bytecode = True
    logging.basicConfig(format="%(message)s", level=logging.INFO)  # as in a worker
    bench = Workbench(Path(plan.folder), plan)
    try:
        bench.check_module_names()
        return bench.finish(_TRIALS[plan.kind](bench))._asdict()
    except (Exception, SystemExit) as error:
        is_explained = isinstance(error, (PackError, RequestError))
        if plan.verbose:
            traceback.print_exc()
        bench.remove_litter()
        return {
            "error": str(error) if is_explained else f"the model failed to load: {bench.why_not_loaded(error)}",
            "lacks_module": any(isinstance(cause, ImportError) for cause in causes_of(error)),
        }


def _answer_and_exit(line: str, answer_file: Path) -> NoReturn:
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        answer_file.write_text(json.dumps(_answer(TrialPlan.from_json(line))), "ascii")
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
            os.close(reports)
            _answer_and_exit(line, answer_file)
        os.write(reports, b"%d\n" % child)
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), "--fork" in sys.argv)
