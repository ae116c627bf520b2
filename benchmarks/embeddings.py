"""Times /v1/embeddings on all-MiniLM-L6-v2 with texts of mixed lengths, beside Infinity and fastembed.

Each runs the model in 32 bits on ONNX Runtime, with its default settings. They take turns at the same texts, and must
give the same vectors. The other two need libraries of their own:

    python -m venv infinity && python -m venv fastembed && fastembed/bin/pip install fastembed
    infinity/bin/pip install 'torch<2.9' 'infinity-emb[server,optimum]' 'optimum<2' 'transformers<4.49' 'click<8.2'
    python -m benchmarks.embeddings --infinity infinity --fastembed fastembed
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import http.client
import json
import shutil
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
from huggingface_hub import hf_hub_download
from support.gateway import gateway
from support.rig import SCRIPTS, free_ports

from benchmarks import peers
from benchmarks.servers import MODELS
from benchmarks.tables import print_heading, print_row

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_ONNX_FILES = ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_NAME, _WIDTH = "m", 384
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
    parser.add_argument("--infinity", type=Path, help="its virtual environment; without one, its row is left out")
    parser.add_argument("--fastembed", type=Path, help="likewise")
    parser.add_argument("--store", type=Path, help="a store that holds the model packed already, as m")
    parser.add_argument("--texts", type=int, default=128, help="how many texts make a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = _mixed_texts(arguments.texts)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder := scratch / "onnx").mkdir()
        for name in _ONNX_FILES:
            shutil.copyfile(hf_hub_download(_ONNX_MODEL, name), folder / Path(name).name)
        contenders = {}
        if arguments.fastembed:
            contenders["fastembed, with no server"] = stack.enter_context(_fastembed(arguments.fastembed, folder))
        if arguments.infinity:
            contenders["Infinity"] = _over_http(stack.enter_context(_infinity(arguments.infinity, folder)))
        if not arguments.store:
            subprocess.run([SCRIPTS / "envelopes", "pack", _MODEL, "--name", _NAME], cwd=scratch, check=True)
        running = stack.enter_context(gateway(arguments.store or scratch / "model_store"))
        contenders["`envelopes serve`"] = _over_http(int(running.url.rpartition(":")[2]))
        columns = [_in_turns(contenders, texts, workload, arguments.rounds) for workload in _WORKLOADS]
    print_heading("texts/s", list(map(str, _WORKLOADS)))
    for name in contenders:
        print_row(name, [f"{column[name]:.0f}" for column in columns])


def _mixed_texts(count: int) -> list[str]:
    """Queries and passages: a median of 25 words, and a tail that nears the model's 256 tokens."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(25), 1, count).clip(2, 170).astype(int)
    return [" ".join(random.choice(_SENTENCES.split(), length)) for length in lengths]


def _in_turns(contenders: dict[str, Embed], texts: list[str], workload: Workload, rounds: int) -> dict[str, float]:
    """Each one's median round, after one that warms it up and checks its vectors."""
    expected, *others = (embed(texts, workload) for embed in contenders.values())
    for found in others:
        np.testing.assert_allclose(found, expected, atol=1e-3)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, embed in contenders.items():
            start = time.perf_counter()
            embed(texts, workload)
            seconds[name].append(time.perf_counter() - start)
            time.sleep(0.2)  # its threads may spin for a while
    return {name: len(texts) / statistics.median(times) for name, times in seconds.items()}


def _parts(texts: list[str], size: int) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]


@contextlib.contextmanager
def _fastembed(environment: Path, folder: Path) -> Iterator[Embed]:
    """Each call gets all the texts that a server's callers have in flight."""
    command = [environment / "bin/python", MODELS / "fastembed_calls.py", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(part: list[str]) -> np.ndarray:
            process.stdin.write(json.dumps(part).encode() + b"\n")
            process.stdin.flush()
            return np.frombuffer(process.stdout.read(len(part) * _WIDTH * 4), "<f4").reshape(len(part), _WIDTH)

        yield lambda texts, load: np.concatenate([*map(call, _parts(texts, load.texts_a_request * load.callers))])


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
def _infinity(home_of_python: Path, folder: Path) -> Iterator[int]:
    (port,) = free_ports(1)
    command = [home_of_python.absolute() / "bin/infinity_emb", "v2", "--engine=optimum", "--device=cpu"]
    command += [f"--served-model-name={_NAME}", "--pooling-method=mean", "--model-id=."]  # no other path will load
    command += ["--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1", "--log-level=warning", "--no-model-warmup"]
    with tempfile.TemporaryDirectory() as home:
        no_telemetry = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
        variables = {**no_telemetry, "INFINITY_HOME": home, "HF_HOME": home, "HF_HUB_OFFLINE": "1"}
        with peers.running(command, port, "/health", variables, folder, 300) as (_, log):
            assert any(Path(home).rglob("*_optimized.onnx")), (
                f"Infinity could not optimize its graph: {log.read_text()}"
            )
            yield port


if __name__ == "__main__":
    main()
