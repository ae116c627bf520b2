"""Unpacks a model, and installs its own requirements where TorchServe would."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from envelopes._archive import Unpacked
from envelopes._engine.console import say
from envelopes._engine.errors import LoadFailed
from envelopes._engine.native.protocol import Launch
from envelopes._engine.plan import ModelPlan, is_true
from envelopes._tensors.errors import ConfigError

_LINES_OF_A_FAILURE = 20
_TOUCH_SECONDS = 3600


class Installation:
    """Workers start from the files that were read as this model, whatever becomes of the archive in the store.

    So it is unpacked at once, even if no worker is wanted yet; on demand, a changed archive fails its first load
    instead. Cleaners of the temporary folder remove old files, and a handler that lacks one may answer wrongly rather
    than fail. So the files are kept young, and any that is gone is put back before a worker starts.
    """

    def __init__(self, home: Path, plan: ModelPlan, properties: Mapping[str, str], on_demand: bool) -> None:
        self._archive, self._copies_folder = plan.archive, plan.copies_folder
        self._properties, self._home = properties, home
        self._root = home / "models" / uuid.uuid4().hex
        self._launch: Launch | None = None
        self._model: Unpacked | None = None
        self._packages: Unpacked | None = None
        self._one_at_a_time = asyncio.Lock()
        self._writing = threading.Lock()
        self._is_removed = False
        self._loop = asyncio.get_running_loop()
        if not on_demand:
            self._loop.run_in_executor(None, self._unpack)
        self._timer = self._loop.call_later(_TOUCH_SECONDS, self._keep_young)

    async def launch(self) -> Launch:
        async with self._one_at_a_time:
            if error := await asyncio.to_thread(self._unpack):
                raise LoadFailed(error)
            if self._launch is None or (self._packages and not await asyncio.to_thread(self._packages.is_whole)):
                packages = self._root / "packages"
                self._launch = await self._install(self._root / "model", packages)
                self._packages = await asyncio.to_thread(Unpacked, packages) if packages.exists() else None
            return self._launch

    async def check(self) -> None:
        """Called once a worker has loaded, and before it serves."""
        if self._model and (changed := await asyncio.to_thread(self._model.changed_link)):
            raise LoadFailed(f"{changed.name} in {self._archive.path} has changed since it was read")

    def remove(self) -> None:
        """Waits for any unpacking, so it belongs in a thread."""
        self._is_removed = True
        self._loop.call_soon_threadsafe(self._timer.cancel)
        with self._writing:
            shutil.rmtree(self._root, ignore_errors=True)

    def _unpack(self) -> str:
        """Returns why the files cannot be had, if so. None reaches the model's folder until all have proved right."""
        with self._writing:
            if self._is_removed or (self._model and self._model.is_whole()):
                return ""
            try:
                self._home.mkdir(0o700, exist_ok=True)
                fresh = self._archive.unpack(self._root / "new", self._copies_folder)
                _move_missing(fresh.folder, self._root / "model")
                fresh.folder, self._model = self._root / "model", fresh
            except (ConfigError, OSError) as error:
                return f"its unpacked files have changed or gone, and {error}" if self._model else str(error)
            finally:
                shutil.rmtree(self._root / "new", ignore_errors=True)
        return ""

    def _keep_young(self) -> None:
        self._timer = self._loop.call_later(_TOUCH_SECONDS, self._keep_young)
        self._loop.run_in_executor(None, _touch_all, self._root)

    async def _install(self, folder: Path, packages: Path) -> Launch:
        archive = self._archive
        python = await _make_venv(packages) if archive.config.get("useVenv") is True else None
        inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        handler_file, has_function, _ = archive.handler.partition(":")
        handler_folder = [str(folder / os.path.dirname(handler_file))] if has_function and "/" in handler_file else []
        import_path = [*handler_folder, *inherited, str(folder)]
        if requirements := archive.manifest["model"].get("requirementsFile"):
            if not is_true(self._properties, "install_py_dep_per_model"):
                say(f"{archive.path}: {requirements} is not installed; install_py_dep_per_model=true would do so.")
            elif python:
                await _run(folder, python, "-m", "pip", "install", "-U", "-r", folder / requirements)
            else:
                python = sys.executable
                await _run(folder, python, "-m", "pip", "install", "-U", "-t", packages, "-r", requirements)
                import_path.append(str(packages))
        return Launch(str(folder), import_path, python)


async def _make_venv(folder: Path) -> str:
    """It also sees the server's packages, after its own."""
    await _run(folder.parent, sys.executable, "-m", "venv", "--clear", folder)
    own = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    inherited = [*site.getsitepackages(), *filter(None, [site.ENABLE_USER_SITE and site.USER_SITE])]
    (own / "server.pth").write_text("".join(f"import site; site.addsitedir({one!r})\n" for one in inherited))
    return str(folder / "bin" / "python")


def _move_missing(source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
    elif source.is_dir():
        for path in list(source.iterdir()):
            _move_missing(path, target / path.name)


def _touch_all(root: Path) -> None:
    for folder, _, names in os.walk(root):
        for name in [".", *names]:
            with contextlib.suppress(OSError):
                os.utime(os.path.join(folder, name), follow_symlinks=False)


async def _run(folder: Path, *command: str | Path) -> None:
    process = await asyncio.create_subprocess_exec(
        *map(str, command), cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output, _ = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    if process.returncode:
        ending = output.decode(errors="replace").strip().splitlines()[-_LINES_OF_A_FAILURE:]
        raise LoadFailed("\n".join([f"{command[2]} failed:", *ending]))
