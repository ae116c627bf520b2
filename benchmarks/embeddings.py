"""Times /v1/embeddings on all-MiniLM-L6-v2 with texts of mixed lengths, beside Infinity and sentence-transformers.

Each has one copy of the model, in 32 bits on one CPU thread, and batches of 32. They take turns at the same texts, and
must give the same vectors. Infinity needs older libraries than ours, so it lives in a virtual environment of its own:

    python -m venv infinity
    infinity/bin/pip install torch==OURS 'infinity-emb[server,torch]' 'optimum<2' 'transformers<4.49'
    PYTHONPATH=tests python -m benchmarks.embeddings --infinity infinity/bin/infinity_emb

The last two pins let Infinity use BetterTransformer, which skips padding.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import http.client
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests
import torch
from sentence_transformers import SentenceTransformer
from support.gateway import gateway
from support.rig import SCRIPTS, free_ports, stop, wait_for

from benchmarks.tables import print_heading, print_row

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_NAME = "embedder"
_BATCH_SIZE = 32
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_SENTENCES = (
    "The ferry leaves the old harbour at noon, and 42 passengers are waiting for it in the rain. "
    "Quarterly revenue rose by 3.5% although shipping costs nearly doubled. How do I reset a forgotten password? "
    "Photosynthesis turns light, water and carbon dioxide into sugar. The committee postponed its decision again."
)


class Workload(NamedTuple):
    texts_a_request: int
    callers: int

    def __str__(self) -> str:
        return f"{self.texts_a_request} a request, {self.callers} at once"


_WORKLOADS = (Workload(1, 1), Workload(1, 32), Workload(32, 4))
Embed = Callable[[list[str], Workload], np.ndarray]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--infinity", type=Path, help="Infinity's infinity_emb command; without it, that row is left out"
    )
    parser.add_argument("--texts", type=int, default=256, help="how many texts make a round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    texts = _mixed_texts(arguments.texts)
    with contextlib.ExitStack() as stack:
        contenders = {"sentence-transformers, with no server": _directly()}
        if arguments.infinity:
            contenders["Infinity"] = _over_http(stack.enter_context(_infinity(arguments.infinity)))
        contenders["`envelopes serve`"] = _over_http(stack.enter_context(_envelopes()))
        columns = [_in_turns(contenders, texts, workload, arguments.rounds) for workload in _WORKLOADS]
    print_heading("texts/s", list(map(str, _WORKLOADS)))
    for name in contenders:
        print_row(name, [f"{column[name]:.0f}" for column in columns])


def _mixed_texts(count: int) -> list[str]:
    """Queries and passages: a median of 25 words, and a tail that reaches past the model's 256 tokens."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(25), 1, count).clip(2, 300).astype(int)
    return [" ".join(random.choice(_SENTENCES.split(), length)) for length in lengths]


def _in_turns(contenders: dict[str, Embed], texts: list[str], workload: Workload, rounds: int) -> dict[str, float]:
    """Each one's median round, after one that warms it up and checks its vectors."""
    expected, *others = (embed(texts, workload) for embed in contenders.values())
    for found in others:
        np.testing.assert_allclose(found, expected, atol=1e-5)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, embed in contenders.items():
            start = time.perf_counter()
            embed(texts, workload)
            seconds[name].append(time.perf_counter() - start)
    return {name: len(texts) / statistics.median(times) for name, times in seconds.items()}


def _parts(texts: list[str], size: int) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def _directly() -> Embed:
    """Each call gets all the texts that a server's callers have in flight, and sorts them by length."""
    os.environ.update(_ONE_THREAD)
    torch.set_num_threads(1)
    model = SentenceTransformer(_MODEL, device="cpu")

    def embed(texts: list[str], workload: Workload) -> np.ndarray:
        parts = _parts(texts, workload.texts_a_request * workload.callers)
        return np.concatenate([model.encode(part, batch_size=_BATCH_SIZE) for part in parts])

    return embed


def _over_http(port: int) -> Embed:
    """Asks for base64, as the openai package does."""

    def embed(texts: list[str], workload: Workload) -> np.ndarray:
        caller = threading.local()

        def connect() -> None:
            caller.connection = connections.enter_context(
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120))
            )

        def post(part: list[str]) -> list[np.ndarray]:
            body = json.dumps({"model": _NAME, "input": part, "encoding_format": "base64"}).encode()
            caller.connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            answer = json.load(response := caller.connection.getresponse())
            if response.status != 200:
                raise RuntimeError(f"port {port} answered {response.status}: {answer}")
            return [np.frombuffer(base64.b64decode(one["embedding"]), "<f4") for one in answer["data"]]

        with contextlib.ExitStack() as connections, ThreadPoolExecutor(workload.callers, initializer=connect) as pool:
            return np.concatenate(list(pool.map(post, _parts(texts, workload.texts_a_request))))

    return embed


@contextlib.contextmanager
def _envelopes() -> Iterator[int]:
    with tempfile.TemporaryDirectory() as store:
        flags = ["--name", _NAME, "--batch-size", str(_BATCH_SIZE), "--workers", "1", "--model-store", store]
        subprocess.run([SCRIPTS / "envelopes", "pack", _MODEL, *flags], check=True, capture_output=True)
        with gateway(store, environment={**_ONE_THREAD, "CUDA_VISIBLE_DEVICES": ""}) as running:
            yield int(running.url.rpartition(":")[2])


@contextlib.contextmanager
def _infinity(command: Path) -> Iterator[int]:
    (port,) = free_ports(1)
    flags = {
        **{"model-id": _MODEL, "served-model-name": _NAME, "batch-size": _BATCH_SIZE, "log-level": "warning"},
        **{"engine": "torch", "device": "cpu", "dtype": "float32"},
        **{"host": "127.0.0.1", "port": port, "url-prefix": "/v1"},
    }
    arguments = [command.absolute(), "v2", "--no-model-warmup", *(f"--{name}={value}" for name, value in flags.items())]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        no_telemetry = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "INFINITY_HOME": home}
        environment = {**os.environ, **_ONE_THREAD, **no_telemetry}
        process = subprocess.Popen(arguments, cwd=home, env=environment, stdout=log, stderr=log)

        def output() -> str:
            log.seek(0)
            return log.read()

        def answers() -> bool:
            assert process.poll() is None, output()
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=10).ok

        try:
            wait_for(answers, 300, output)
            yield port
        finally:
            stop(process)


if __name__ == "__main__":
    main()
