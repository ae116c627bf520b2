"""What Ray Serve's hop costs beside `envelopes serve`: `python -m benchmarks.ray_hop`. Needs wrk and the ray extra.

Both serve one store, with one replica and one worker for each model, in a network namespace of their own.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial

import requests
from support import ray_cluster
from support.gateway import gateway
from support.rig import archive

from benchmarks.load import http_load, in_turns
from benchmarks.servers import TENSOR_MODELS
from benchmarks.tables import print_heading, print_row
from benchmarks.workloads import WORKLOADS

_CASES = (("small-json", 1), ("small-json", 32), ("image-binary", 4))


def _measure(urls: dict[str, str], seconds: int, rounds: int) -> None:
    print_heading("requests a second (p50, p99 ms)", [*urls, "ratio"])
    for name, connections in _CASES:
        workload = WORKLOADS[name]
        body, headers = workload.request()
        for url in urls.values():
            answer = requests.post(url + workload.path, body, headers=headers, timeout=60)
            workload.check(answer.json()["outputs"][0]["data"])
        loads = {server: partial(http_load, url + workload.path, body, headers) for server, url in urls.items()}
        alone, on_ray = in_turns(loads, connections, seconds, rounds, warm_up_rounds=1).values()
        ratio = on_ray.per_second / alone.per_second
        print_row(f"{name}, {connections} at once", [str(alone), str(on_ray), f"{ratio:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        sys.exit(ray_cluster.run_isolated("-m", "benchmarks.ray_hop", "--isolated", *sys.argv[1:]).returncode)
    with tempfile.TemporaryDirectory() as store:
        for model, keywords in TENSOR_MODELS.items():
            archive(store, model, keywords["handler"], keywords.get("config"))
        with ray_cluster.Cluster().serve_run(f"model_store={store}") as on_ray, gateway(store) as alone:
            ray_cluster.wait_until_serving(*on_ray)
            _measure({"envelopes serve": alone.url, "Ray Serve": ray_cluster.URL}, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
