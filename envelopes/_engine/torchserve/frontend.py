"""TorchServe's Java frontend as a child process, in a private folder that goes when it does."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import NamedTuple

import javaproperties
import ts

from envelopes._engine.errors import real_error
from envelopes._engine.torchserve import configuration, last_words, watchdog
from envelopes._engine.torchserve.api import Addresses
from envelopes._engine.torchserve.java import find_java
from envelopes._engine.torchserve.logs import log_configuration

# Bodies die young, and the frontend keeps little else. The default collector takes several times the memory for that.
HEAP_FLAGS = ("-XX:+UseSerialGC", "-Xms256m", "-XX:NewSize=128m")
_JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_LONGEST_TEMPORARY_PATH = 60  # workers' sockets go under it, and a socket's path has about 104 bytes


class Frontend(NamedTuple):
    process: asyncio.subprocess.Process
    addresses: Addresses
    store: Path  # its own
    site_folder: Path

    def take_last_words(self, worker_id: str) -> str:
        """The error that ended a worker, if it left one. Under torchrun, that of the first process to fail."""
        files = sorted(self.site_folder.glob(f"{worker_id}-*.txt"))
        texts = [file.read_text("utf-8", "replace") for file in files]
        for file in files:
            file.unlink()
        return real_error(texts[:1])


@contextlib.asynccontextmanager
async def run_frontend(own: Mapping[str, str], max_bytes: int, verbose: bool) -> AsyncIterator[Frontend]:
    """`own` are the settings for TorchServe. The process's log comes on its standard output."""
    java = find_java()
    is_too_deep = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_PATH
    home = Path(tempfile.mkdtemp(prefix="envelopes-", dir="/tmp" if is_too_deep else None)).resolve()
    guard = subprocess.Popen(
        [sys.executable, "-m", watchdog.__name__, home], stdin=subprocess.PIPE, cwd=home, start_new_session=True
    )
    assert guard.stdin is not None
    process = None
    try:
        store, site_folder = home / "store", home / "site"
        store.mkdir()
        site_folder.mkdir()
        shutil.copyfile(last_words.__file__, site_folder / "sitecustomize.py")
        private = configuration.private_properties(store, max_bytes, own)
        properties = configuration.all_properties(own, private)
        (home / "config.properties").write_text(javaproperties.dumps(properties, timestamp=False), "latin-1")
        (home / "log4j2.xml").write_text(log_configuration(verbose))
        process = await asyncio.create_subprocess_exec(
            *_command(*java, home, properties),
            cwd=home,
            env=configuration.environment(private, max_bytes, site_folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must not reach it while requests drain
        )
        guard.stdin.write(b"%d" % process.pid)
        guard.stdin.flush()
        metrics = private["metrics_address"] if properties.get("metrics_mode", "").lower() == "prometheus" else None
        key_file = home / "key_file.json"
        addresses = Addresses(private["inference_address"], private["management_address"], key_file, metrics)
        yield Frontend(process, addresses, store, site_folder)
    finally:
        watchdog.clear_up(process.pid if process else None, str(home))
        guard.kill()
        guard.communicate()
        if process is not None:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), 5)


def _command(java: Path, java_version: int, home: Path, properties: Mapping[str, str]) -> list[str]:
    """What `torchserve --start` runs. Run directly, it needs no pid file and no Python process in between."""
    package = Path(ts.__file__).resolve().parent
    class_path = [f"{package}/frontend/*"]
    if plugins := properties.get("plugins_path"):
        class_path.append(plugins if "*" in plugins else f"{plugins}/*")
    chosen = " ".join([properties.get("vmargs", ""), *(os.environ.get(name, "") for name in _JAVA_VARIABLES)])
    return [
        str(java),
        "-Dfile.encoding=UTF-8",
        "-XX:-UsePerfData",  # a killed JVM leaves that file behind
        # Netty uses both, and newer Javas warn at length.
        *(
            ["--enable-native-access=ALL-UNNAMED", "--sun-misc-unsafe-memory-access=allow"]
            if java_version >= 24
            else []
        ),
        "-Dio.netty.leakDetection.level=disabled",
        *([] if re.search(r"-XX:\+Use\w+GC|-Xm[snx]", chosen) else HEAP_FLAGS),
        *properties.get("vmargs", "").split(),
        f"-Dmodel_server_home={package.parent}",
        f"-Djava.io.tmpdir={home}",
        f"-Dlog4j.configurationFile={(home / 'log4j2.xml').as_uri()}",
        *("-cp", os.pathsep.join(class_path), "org.pytorch.serve.ModelServer"),
        *("--python", sys.executable, "-f", "config.properties", "-ncs"),
    ]
