"""What a worker computes on: its share of the cores, and a GPU that an error may leave unusable."""

from __future__ import annotations

import os
import re
import sys

import threadpoolctl

from envelopes._engine.native.protocol import Board
from envelopes._worker.cores import THREAD_VARIABLES

_STICKY_ERROR = re.compile(
    r"(CUDA|HIP) error: (device-side assert|an illegal|misaligned address|unspecified launch failure"
    r"|uncorrectable|hardware stack error|invalid program counter|the launch timed out)"
)
_MOST_CAUSES = 20


class Threads:
    """Keeps torch and numpy's BLAS to the share of the cores that is on the board, unless the user has chosen."""

    def __init__(self, board: Board) -> None:
        self._share, self._count = board.threads, 0
        self._is_fixed = any(map(os.environ.get, THREAD_VARIABLES))
        if self._is_fixed:
            return
        import torch

        self._set_torchs = torch.set_num_threads
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._most = torch.get_num_threads()  # torch leaves out hyperthreads
        self.follow()
        os.environ["OMP_NUM_THREADS"] = str(self._count)  # for libraries that the handler has yet to load
        torch.set_num_threads = self._set_by_handler  # type: ignore[assignment]

    def follow(self) -> None:
        """Between calls, in the thread that makes them."""
        if self._is_fixed or (count := min(self._share[0], self._most)) == self._count:
            return
        if self._count and "torch._inductor.compile_fx" in sys.modules:  # each new count would compile the model again
            self._is_fixed = True
            return
        self._count = count
        self._set_torchs(count)
        self._blas.limit(limits=count)

    def _set_by_handler(self, count: int) -> None:
        self._is_fixed = True
        self._set_torchs(count)


def is_poisoned(error: BaseException) -> bool:
    """Whether only a new process can use the GPU again."""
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
