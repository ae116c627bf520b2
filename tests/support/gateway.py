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


class Gateway(NamedTuple):
    url: str
    grpc: str
    process: subprocess.Popen
    log: Path

    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        """Every process that the command has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def frontend(self):
        (java,) = [one for one in psutil.Process(self.process.pid).children() if one.name() == "java"]
        return java

    def workers(self):
        return self.frontend().children()

    def wait_for(self, path, seconds=180):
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
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **(environment or {})}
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
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                stop(process)
