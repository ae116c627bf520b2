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
import uuid
from collections.abc import Mapping
from pathlib import Path

from envelopes._archive.unpacking import unpack
from envelopes._engine.console import say
from envelopes._engine.native.protocol import Launch
from envelopes._engine.native.worker import LoadFailed
from envelopes._engine.plan import ModelPlan, is_true
from envelopes._tensors.errors import ConfigError

_LINES_OF_A_FAILURE = 20


class Installation:
    """Once it has succeeded, workers start from these files, whatever becomes of the archive in the store."""

    def __init__(self, home: Path, plan: ModelPlan, properties: Mapping[str, str]) -> None:
        self._archive, self._copies_folder = plan.archive, plan.copies_folder
        self._properties = properties
        self._folder = home / "models" / uuid.uuid4().hex
        self._packages = self._folder.with_suffix(".packages")
        self._launch: Launch | None = None
        self._one_at_a_time = asyncio.Lock()

    async def launch(self) -> Launch:
        async with self._one_at_a_time:
            if self._launch is None:
                self._launch = await self._install()
        return self._launch

    def remove(self) -> None:
        for folder in (self._folder, self._packages):
            shutil.rmtree(folder, ignore_errors=True)

    async def _install(self) -> Launch:
        archive = self._archive
        try:
            folder = await asyncio.to_thread(unpack, archive.path, self._folder, self._copies_folder)
        except ConfigError as error:
            raise LoadFailed(str(error)) from None
        python = await self._make_venv() if archive.config.get("useVenv") is True else None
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
                await _run(folder, python, "-m", "pip", "install", "-U", "-t", self._packages, "-r", requirements)
                import_path.append(str(self._packages))
        return Launch(str(folder), import_path, python)

    async def _make_venv(self) -> str:
        """It also sees the server's packages, after its own."""
        await _run(self._folder.parent.parent, sys.executable, "-m", "venv", "--clear", self._packages)
        own = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self._packages)}))
        inherited = [*site.getsitepackages(), *filter(None, [site.ENABLE_USER_SITE and site.USER_SITE])]
        (own / "server.pth").write_text("".join(f"import site; site.addsitedir({one!r})\n" for one in inherited))
        return str(self._packages / "bin" / "python")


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
