"""Tells when an error has left the process's GPU unusable, so that only a new process can use it again."""

from __future__ import annotations

import re
import sys

_STICKY_ERROR = re.compile(
    r"(CUDA|HIP) error: (device-side assert|an illegal|misaligned address|unspecified launch failure"
    r"|uncorrectable|hardware stack error|invalid program counter|the launch timed out)"
)
_MOST_CAUSES = 20


def is_poisoned(error: BaseException) -> bool:
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if isinstance(cause, RuntimeError) and cause.args and _STICKY_ERROR.match(str(cause.args[0])):
            return True
        cause = cause.__cause__ or cause.__context__
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
