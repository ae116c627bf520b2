"""A pipeline of three Python steps, here and on Triton and BentoML, in one run."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import requests
from support.gateway import gateway
from support.rig import archive, free_ports

from benchmarks import peers
from benchmarks.load import Load, http_load, in_turns
from benchmarks.servers import MODELS
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row
from envelopes import Tensor
from envelopes._protocols import v2
from envelopes._tensors.messages import JSON_HEADERS, Message

WORKLOADS = {"1×16": ((1, 16), 32), "0.6 MB": ((1, 3 * 224 * 224), 4)}  # a shape, and the connections
_TRITON_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    {}
"""
_TRITON_STEP = """def execute(self, requests):
        arrays = [pb.get_input_tensor_by_name(one, "x").as_numpy() for one in requests]
        return [pb.InferenceResponse([pb.Tensor("x", array + 1)]) for array in arrays]"""
_TRITON_BLS = """async def execute(self, requests):
        import asyncio
        return await asyncio.gather(*map(self.run, requests))

    async def run(self, request):
        tensors = request.inputs()
        for number in range(3):
            step = pb.InferenceRequest(model_name=f"step{number}", requested_output_names=["x"], inputs=tensors)
            tensors = (await step.async_exec()).output_tensors()
        return pb.InferenceResponse(tensors)"""
_TRITON_TENSORS = """max_batch_size: 16
input [{ name: "x" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "%s" data_type: TYPE_FP32 dims: [-1] }]
"""


@click.command()
@click.option("--triton", type=click.Path(exists=True), help="The tritonserver program.")
@click.option("--bentoml", type=click.Path(exists=True), help="The bentoml program.")
@click.option("--seconds", default=2, show_default=True, help="Of each of five rounds.")
def main(triton: str | None, bentoml: str | None, seconds: int) -> None:
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(_ours(home))
        routes = {f"envelopes, {name}": f"{url}/v2/models/{name}/infer" for name in ("plain", "async")}
        if triton:
            url, _ = stack.enter_context(_triton(triton, home / "triton"))
            routes |= {f"Triton, {name}": f"{url}/v2/models/{name}/infer" for name in ("ensemble", "bls")}
        if bentoml:
            url, _ = stack.enter_context(_bentoml(bentoml, home))
            routes["BentoML"] = f"{url}/run"
        columns = [
            in_turns({name: _checked_load(url, shape) for name, url in routes.items()}, callers, seconds, 5, 3)
            for shape, callers in WORKLOADS.values()
        ]
    print_heading(LATENCY_CORNER, list(WORKLOADS))
    for name in routes:
        print_row(name, [column[name] for column in columns])


def _checked_load(url: str, shape: Sequence[int]) -> Load:
    """Tensors go in binary, except to BentoML, whose public routes take JSON."""
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    if url.endswith("/run"):
        body, headers = json.dumps({"x": x.tolist()}).encode(), JSON_HEADERS
    else:
        body, headers = v2.write_request([Tensor("x", x)], binary=True)
    response = requests.post(url, body, headers=dict(headers), timeout=60)
    response.raise_for_status()
    message = Message(response.content, {name.lower(): value for name, value in response.headers.items()})
    (found,) = [response.json()] if url.endswith("/run") else v2.read_response(message).outputs.values()
    np.testing.assert_allclose(found, x + 3, atol=1e-5)
    # BentoML's own connections between its services break now and then.
    return partial(http_load, url, body, headers, may_fail=url.endswith("/run"))


@contextlib.contextmanager
def _ours(home: Path) -> Iterator[str]:
    config = {"batchSize": 16, "maxBatchDelay": 0, "minWorkers": 1, "maxWorkers": 1}
    models = {f"step{number}": "Step" for number in range(3)} | {"plain": "PlainPipeline", "async": "Pipeline"}
    for name, handler in models.items():
        (home / "entry.py").write_text(f"import steps\n\n\nclass Entry(steps.{handler}):\n    pass\n")
        own = {**config, "asyncCommunication": name == "async"}
        archive(home / "store", name, home / "entry.py", own, options=["--extra-files", MODELS / "steps.py"])
    with gateway(home / "store") as server:
        yield server.url


def _triton(program: str, repository: Path) -> contextlib.AbstractContextManager[tuple[str, Path]]:
    for name, code in {**{f"step{number}": _TRITON_STEP for number in range(3)}, "bls": _TRITON_BLS}.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1" / "model.py").write_text(_TRITON_MODEL.format(code))
        settings = 'backend: "python"\ndynamic_batching {}\ninstance_group [{ kind: KIND_CPU }]\n'
        (repository / name / "config.pbtxt").write_text(settings + _TRITON_TENSORS % "x")
    steps = [
        f'{{ model_name: "step{number}" model_version: -1 input_map {{ key: "x" value: "{given}" }} '
        f'output_map {{ key: "x" value: "{made}" }} }}'
        for number, (given, made) in enumerate(zip("xab", "aby"))
    ]
    (repository / "ensemble" / "1").mkdir(parents=True)
    scheduling = f'platform: "ensemble"\nensemble_scheduling {{ step [{", ".join(steps)}] }}\n'
    (repository / "ensemble" / "config.pbtxt").write_text(scheduling + _TRITON_TENSORS % "y")
    (port,) = free_ports(1)
    flags = [f"--model-repository={repository}", "--http-address=127.0.0.1", f"--http-port={port}"]
    flags += [f"--allow-{name}=false" for name in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    return peers.running([program, *flags, "--disable-auto-complete-config"], port, "/v2/health/ready", {})


def _bentoml(program: str, home: Path) -> contextlib.AbstractContextManager[tuple[str, Path]]:
    (port,) = free_ports(1)
    command = [program, "serve", "bentoml_steps:Pipeline", "--working-dir", str(MODELS)]
    variables = {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(home / "bentoml")}
    return peers.running([*command, "--host", "127.0.0.1", "--port", str(port)], port, "/readyz", variables)


if __name__ == "__main__":
    main()
