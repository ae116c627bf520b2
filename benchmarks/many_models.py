"""How long a store of small models takes to be ready, and how much memory it then holds. Linux only.

python -m benchmarks.many_models              # thirty on each engine, and 500 on demand
python -m benchmarks.many_models on-demand    # only those
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import psutil
import requests
from support.gateway import Gateway, gateway
from support.rig import archive

from benchmarks.servers import MODELS
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import WORKLOADS

_CALLED = 30
_RUNS = {
    "native": (_CALLED, "--engine", "native"),
    "java": (_CALLED, "--engine", "torchserve"),
    "on-demand": (500, "--on-demand"),
}


def main() -> None:
    columns = ["Models", "Ready after, s", "Memory (PSS), MB", "First answer, s (median, most)"]
    print_heading("", [*columns, f"Memory once {_CALLED} have answered, MB"])
    for label in sys.argv[1:] or _RUNS:
        count, *flags = _RUNS[label]
        with tempfile.TemporaryDirectory() as store:
            _fill(Path(store), count)
            started = time.monotonic()
            with gateway(store, *flags) as running:
                seconds, before = time.monotonic() - started, _megabytes(running)
                waits = [_first_answer(running, f"m{number}") for number in range(_CALLED)]
                first = f"{statistics.median(waits):.2f}, {max(waits):.2f}"
                print_row(label, [count, f"{seconds:.1f}", before, first, _megabytes(running)])


def _fill(store: Path, count: int) -> None:
    """With one archive under many names, since the archiver would take minutes."""
    with zipfile.ZipFile(archive(store, "m0", MODELS / "tensor_echo.py")) as first:
        files = {name: first.read(name) for name in first.namelist()}
    manifest = json.loads(files.pop("MAR-INF/MANIFEST.json"))
    for number in range(1, count):
        manifest["model"]["modelName"] = f"m{number}"
        with zipfile.ZipFile(store / f"m{number}.mar", "w") as copy:
            for name, content in {**files, "MAR-INF/MANIFEST.json": json.dumps(manifest).encode()}.items():
                copy.writestr(name, content)


def _first_answer(running: Gateway, model: str) -> float:
    workload = WORKLOADS["small-json"]
    body, headers = workload.request()
    response = requests.post(f"{running.url}/v2/models/{model}/infer", body, headers=headers, timeout=60)
    workload.check(response.json()["outputs"][0]["data"])
    return response.elapsed.total_seconds()


def _megabytes(running: Gateway) -> str:
    family = [psutil.Process(running.process.pid), *running.family()]
    return f"{sum(process.memory_full_info().pss for process in family) / 1e6:,.0f}"


if __name__ == "__main__":
    main()
