"""Runs `envelopes serve` on loopback."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import requests

from support.rig import SCRIPTS, free_ports, stop, wait_for
from support.warm import is_spare


class Gateway(NamedTuple):
    url: str
    grpc: str
    process: subprocess.Popen
    log: Path

    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        """Every process that the command has started."""
        return [one for one in psutil.Process(self.process.pid).children(recursive=True) if not is_spare(one)]

    def engine(self):
        """The process whose children are the workers: the fork server, or TorchServe's frontend."""
        children, parents = psutil.Process(self.process.pid).children(), []
        with contextlib.suppress(psutil.NoSuchProcess):
            parents = [one for one in children if one.name() == "java" or "fork_server" in " ".join(one.cmdline())]
        if not parents:
            raise LookupError("the engine is between two processes")  # which wait_for waits out
        (parent,) = parents
        return parent

    def workers(self):
        return self.engine().children()

    def home(self):
        """The engine's temporary folder."""
        return Path(self.engine().cwd())

    def wait_for(self, path, seconds=90):
        """Waits until a GET of `path` succeeds."""

        def answers():
            assert self.process.poll() is None, self.output()
            return requests.get(self.url + path, timeout=10).ok

        wait_for(answers, seconds, self.output)


@contextlib.contextmanager
def gateway(store, *flags, wait="/v2/health/ready", environment=None, command=(SCRIPTS / "envelopes", "serve")):
    """Serves `store` (None with --attach), once a GET of the path `wait` succeeds (None: at once)."""
    http_port, grpc_port = free_ports(2)
    arguments = [*command, *(["--model-store", store] if store else []), *flags]
    arguments += ["--host", "127.0.0.1", "--http-port", http_port, "--grpc-port", grpc_port]
    variables = {**os.environ, **(environment or {})}
    with tempfile.TemporaryDirectory(prefix="gateway") as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            process = subprocess.Popen(list(map(str, arguments)), cwd=folder, env=variables, stdout=file, stderr=file)
        running = Gateway(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", process, log)
        try:
            if wait:
                running.wait_for(wait)
            yield running
        finally:
            family = running.family() if process.poll() is None else []
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            stop(process, family)


class Hold:
    """The test's end of a request that a handler holds until it is released."""

    def __init__(self, folder):
        self.folder = folder

    def request(self, name="hold"):
        return {"inputs": [{"name": name, "shape": [1], "datatype": "BYTES", "data": [str(self.folder)]}]}

    def wait(self):
        wait_for((self.folder / "held").exists)

    def release(self):
        (self.folder / "release").touch()


def survivors(family):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, family))
