"""Runs in each worker of a TorchServe that is our child, as `sitecustomize`, and saves the error that ends it.

The log cannot be relied on for that. The frontend closes a dead worker's output whether or not it has read all of it,
and a handler may print anything that TorchServe does. So the error goes to a file here, named for the worker.
"""

import contextlib
import importlib
import logging
import os
import sys
import time
import traceback

_FOLDER = os.path.dirname(__file__)
_ARGUMENTS = list(sys.argv)  # a handler may change them


class _SaveLastWords(logging.Filter):
    """After a RuntimeError, the worker logs it and then dies of a second one, which says nothing."""

    has_saved = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.filename != "model_service_worker.py" or not record.exc_info:
            return True
        if not self.has_saved:
            flag = "--sock-name" if "--sock-name" in _ARGUMENTS else "--port"
            worker_id = _ARGUMENTS[_ARGUMENTS.index(flag) + 1].rpartition(".")[2]
            try:
                with open(os.path.join(_FOLDER, f"{worker_id}-{time.time_ns()}.txt"), "wb") as file:
                    file.write("".join(traceback.format_exception(*record.exc_info)).encode(errors="backslashreplace"))
            except OSError:
                return True
            self.has_saved = True
        return False


def _run_pythons_own() -> None:
    """This file hides any other `sitecustomize`, which must still run."""
    sys.path.remove(_FOLDER)
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    logging.getLogger().addFilter(_SaveLastWords())
    _run_pythons_own()
