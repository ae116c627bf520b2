"""Waits for a plan, writes the archive's handler, tries it, and stores the schema that it turns out to have."""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from envelopes._core.errors import RequestError
from envelopes._packing.errors import PackError
from envelopes._packing.plan import Plan
from envelopes._packing.trial import checkpoints, exports, handlers, onnx_graphs, pretrained, torchscript
from envelopes._packing.trial.explaining import causes_of
from envelopes._packing.trial.workbench import Workbench

_TRIALS = {
    "export": exports.try_out,
    "torchscript": torchscript.try_out,
    "checkpoint": checkpoints.try_out,
    "onnx": onnx_graphs.try_out,
    "huggingface": pretrained.try_out,
    "handler": handlers.try_out,
}


def _answer(plan: Plan) -> dict[str, Any]:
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


if __name__ == "__main__":
    if plan_text := sys.stdin.read():  # empty if the command has ended without one
        Path(sys.argv[1]).write_text(json.dumps(_answer(Plan.from_json(plan_text))), "ascii")
    os._exit(0)  # a thread that the handler started must not keep this process alive
