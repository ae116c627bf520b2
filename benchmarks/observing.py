"""What keys, TLS, CORS, the access log and spans cost: `python -m benchmarks.observing`. Needs wrk and openssl.

The figure is the gateway's CPU time for a small request, which is steadier than a rate on a busy machine. All the
servers run at once and take the load in turns, and each is compared with the turn that "off" had in the same round.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median, quantiles

import psutil
import requests
from support.gateway import Gateway, gateway
from support.rig import archive, wait_for

from benchmarks.load import http_load
from benchmarks.servers import BATCHED, MODELS
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import WORKLOADS

WORKLOAD = WORKLOADS["small-json"]
ORIGIN = "https://app.example.com"
HEADERS = {"Authorization": "Bearer key"}  # sent to all, so that each parses the same bytes
_SECONDS = 3  # so that the handshakes with which wrk begins count for little
_SETTLE_SECONDS = 0.3  # for the last lines and spans, which count too


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


def _setups(folder: Path, collector: str) -> dict[str, tuple[list[object], dict[str, str]]]:
    """The flags and the variables of each server."""
    (folder / "keys").write_text("key\n")
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=benchmark -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", "cert", "-keyout", "key"], cwd=folder, check=True, capture_output=True)
    # The queue is long enough to drop no span, since a dropped one would cost less.
    spans = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    spans["OTEL_BSP_MAX_QUEUE_SIZE"] = "100000"
    sampled = {**spans, "OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
    return {
        "off": ([], {}),
        "off, again": ([], {}),
        "keys": (["--api-key-file", folder / "keys"], {}),
        "TLS": (["--tls-cert", folder / "cert", "--tls-key", folder / "key"], {}),
        "CORS": (["--cors-origin", ORIGIN], {}),
        "access log": (["--access-log", folder / "log"], {}),
        "spans, 1 in 100": ([], sampled),
        "spans, all": ([], spans),
    }


@contextlib.contextmanager
def _started(folder: Path, flags: list[object], variables: dict[str, str]) -> Iterator[Gateway]:
    with gateway(folder / "store", *flags, wait=None, environment=variables) as server:
        if "--tls-cert" in flags:
            server = server._replace(url=server.url.replace("http:", "https:"))
        wait_for(lambda: requests.get(f"{server.url}/ping", verify=folder / "cert", timeout=10).ok, 180, server.output)
        yield server


def _answered(server: Gateway, folder: Path) -> float:
    page = requests.get(f"{server.url}/metrics", headers=HEADERS, verify=folder / "cert", timeout=60).text
    return sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith("envelopes_requests_total"))


def _microseconds_a_request(server: Gateway, folder: Path) -> float:
    process, (body, headers) = psutil.Process(server.process.pid), WORKLOAD.request()
    # Any other server would refuse a page's request.
    headers["Origin" if "--cors-origin" in process.cmdline() else "Source"] = ORIGIN
    answered, spent = _answered(server, folder), sum(process.cpu_times()[:2])
    http_load(server.url + WORKLOAD.path, body, {**headers, **HEADERS}, WORKLOAD.connections, _SECONDS)
    time.sleep(_SETTLE_SECONDS)
    return 1e6 * (sum(process.cpu_times()[:2]) - spent) / (_answered(server, folder) - answered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, help="another checkout, to be run with everything off")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "store").mkdir()
        archive(folder / "store", WORKLOAD.model, MODELS / "tensor_echo.py", BATCHED)
        collector = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Collector))
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        setups = _setups(folder, f"http://127.0.0.1:{collector.server_port}")
        if arguments.against:
            setups = {"the other checkout": ([], {"PYTHONPATH": str(arguments.against.resolve())}), **setups}
        servers = {name: stack.enter_context(_started(folder, *setup)) for name, setup in setups.items()}
        _warm_up, *rounds = [
            {name: _microseconds_a_request(server, folder) for name, server in servers.items()}
            for _ in range(1 + arguments.rounds)
        ]
    print_heading("", ["CPU µs a request", "against off", "middle half of the rounds"])
    for name in servers:
        low, middle, high = quantiles([one[name] / one["off"] for one in rounds], n=4)
        print_row(name, [f"{median(one[name] for one in rounds):.0f}", f"{middle:.2f}", f"{low:.2f} to {high:.2f}"])


if __name__ == "__main__":
    main()
