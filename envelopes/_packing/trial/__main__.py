"""Writes an archive's handler, tries it, and stores the schema that it turns out to have."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from envelopes._core.errors import RequestError
from envelopes._packing.errors import PackError
from envelopes._packing.plan import Plan
from envelopes._packing.trial import exports, handlers, pretrained, torchscript
from envelopes._packing.trial.workbench import Workbench

_TRIALS = {
    "export": exports.try_out,
    "torchscript": torchscript.try_out,
    "huggingface": pretrained.try_out,
    "handler": handlers.try_out,
}


def _answer(plan: Plan) -> dict[str, Any]:
    bench = Workbench(Path.cwd(), plan)
    try:
        return bench.finish(_TRIALS[plan.kind](bench))._asdict()
    except (PackError, RequestError) as error:
        return {"error": str(error)}
    except (Exception, SystemExit) as error:
        return {"error": f"the model failed to load: {bench.why_not_loaded(error)}"}


if __name__ == "__main__":
    plan_file, answer_file = map(Path, sys.argv[1:])
    answer_file.write_text(json.dumps(_answer(Plan.from_json(plan_file.read_text("ascii")))), "ascii")
    os._exit(0)  # a thread that the handler started must not keep this process alive
