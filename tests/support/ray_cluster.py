"""A real Ray cluster in namespaces of its own, since Ray listens on every address and runs what it is sent."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.rig import SCRIPTS, wait_for

URL = "http://127.0.0.1:8000"

_ROOT = Path(__file__).parents[2]
# With a table of processes of its own too, so that nothing outlives it. The shell stays, to reap orphans.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_ISOLATED = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def can_isolate():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0
    return False


def run_isolated(*arguments, **keywords):
    """Runs Python where only loopback exists, and where Ray has no reason to call out."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file, the dashboard asks three clouds' metadata addresses, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")} | {
            "HOME": home,
            "TMPDIR": home,
            "PYTHONPATH": os.pathsep.join(map(str, [_ROOT, _ROOT / "tests"])),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it reports that they are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # it then takes loopback, and looks for no route to the outside
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": "8001",  # the nodes share an address
            "RAY_memory_monitor_refresh_ms": "0",  # nor is the machine's memory theirs alone
        }
        return subprocess.run([*_ISOLATED, sys.executable, *map(str, arguments)], env=variables, **keywords)


class Cluster:
    """Each node has one CPU, and so room for one replica."""

    def __init__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "use run_isolated"
        assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "use run_isolated"
        from ray import cluster_utils

        self._nodes = cluster_utils.Cluster(True, head_node_args={"include_dashboard": False})

    def add_node(self):
        return self._nodes.add_node()

    def kill(self, node):
        self._nodes.remove_node(node, allow_graceful=False)

    @contextlib.contextmanager
    def serve_run(self, *arguments):
        """Yields the command's process, and a function that gives what it has printed."""
        log = Path(tempfile.mkdtemp(), "log")
        command = [SCRIPTS / "serve", "run", "--address", self._nodes.address, "envelopes.ray:app", *arguments]
        with log.open("wb") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file)
        try:
            yield process, lambda: log.read_text(errors="replace")
        except BaseException:
            lines = log.read_text(errors="replace").splitlines()
            print(*[line for line in lines if " -- POST " not in line][-80:], sep="\n")
            raise
        finally:
            process.kill()
            process.wait()


def wait_until_serving(process, output):
    def is_ready():
        assert process.poll() is None, output()
        return "is ready at" in output()

    wait_for(is_ready, 240)


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def engine_processes():
    """Fork servers and workers. Only this namespace's are seen."""
    found = psutil.process_iter(["cmdline", "status"])
    return [one for one in found if "fork_server" in " ".join(one.info["cmdline"] or ())]


def calls_to_the_outside():
    """How often anything in this namespace has looked for a way out."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])
