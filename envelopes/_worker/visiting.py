"""Lets an archive's code run in a process that is not its own, for as long as one call lasts.

A worker has its model's folder as the current folder and on the import path. Archives use the same few module names,
such as `handler` and `model`, and so may the process that loads them. So each keeps its modules here between calls.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_one_at_a_time = threading.RLock()


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._names = {file.relative_to(path).parts[0].removesuffix(".py") for file in path.rglob("*.py")}
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _one_at_a_time:
            home = os.getcwd()
            os.chdir(self._path)
            sys.path.insert(0, str(self._path))
            hidden = self._swap_in(self._modules)
            try:
                yield
            finally:
                self._modules = self._swap_in(hidden)
                sys.path.remove(str(self._path))
                os.chdir(home)

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken
