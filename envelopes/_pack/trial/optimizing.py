"""Makes a packed model faster: gives it a runtime, and a batch size. Both are measured on this machine."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import psutil
import torch

import envelopes
from envelopes._pack.errors import PackError
from envelopes._pack.stage import GRAPH_DATA_FILE, GRAPH_FILE
from envelopes._pack.trial import conversion, probes, sharing
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._pack.trial_process import Findings
from envelopes._schema.schema import Schema, signatures
from envelopes._tensors.datatypes import FLOATS, Array
from envelopes._tensors.tensor import Tensor
from envelopes._worker.compiling import compile_options
from envelopes.packed._huggingface.pictures import ImageClassifier
from envelopes.packed._huggingface.task import Task
from envelopes.packed._model import PackedModel
from envelopes.packed._torch_model import TorchModel

_LIBRARIES = {"torch": (2, 9), "onnxruntime": (1, 23), "onnx": (1, 18), "onnxscript": (0, 5)}  # and the least release
_MOST_SECONDS = 180  # of an export that nobody asked for
_QUICK_SECONDS = 0.001  # a call that is quicker takes less time than serving it does
_LEAST_GAIN, _LEAST_BATCHING_GAIN = 1.05, 1.15
_TOLERANCE = 1e-4
_ROWS = 8  # of a batch that is timed
_TABLE_BATCH = 64
_SLICE_SECONDS = 0.1
_COPIES_WHILE_EXPORTING = 5  # of the weights, in memory
_CACHED_MODELS = 8
_OWN_BATCHING = ("batchSize", "sequenceBatching", "continuousBatching", "asyncCommunication", "useJobTicket")
_BRANCHES = "its code branches"


class _Pass(NamedTuple):
    inputs: conversion.Tensors
    outputs: conversion.Tensors


class _Answer(NamedTuple):
    call: Call
    outputs: Call | None  # None for a refusal


def tune(bench: Workbench, schema: Schema, in_case: Callable[[Findings | PackError], None]) -> Findings:
    """`in_case` is told what `pack` should go by if this process ends before it has an answer."""
    level = bench.plan.optimize or "exact"
    is_lossy = level in ("bf16", "int8")

    def without_runtime(reason: str) -> Findings | PackError:
        if is_lossy:
            return PackError(f"--optimize {level} cannot be had for this model: {reason}")
        return plain._replace(notes=[*plain.notes, f"It runs on torch, because {reason}."])

    def give_up() -> None:
        in_case(found := without_runtime(f"optimizing it took over {_MOST_SECONDS} s; --optimize exact has no limit"))
        cache.keep(found)
        os._exit(0)

    plain = bench.findings()
    obstacle = _obstacle(bench, level) if level != "off" else ""
    if obstacle and is_lossy:
        raise PackError(str(without_runtime(obstacle)))
    if not isinstance(bench.handler, PackedModel):
        found = without_runtime(obstacle) if bench.plan.optimize == "exact" else plain
        return found if isinstance(found, Findings) else plain
    if bench.recipe["kind"] == "table":  # nearly all the time of a small call is the library's checks, so batches pay
        if _may_join(bench) and not any(map(bench.plan.config.get, _OWN_BATCHING)):
            bench.batching = _TABLE_BATCH, _seconds([partial(bench.run, probes.with_rows(schema.example, 1))])[0]
        return bench.findings()
    cache = _Cache(bench, schema, is_used=level != "off" and not obstacle)
    if cached := cache.restored():
        return cached
    is_timed = not isinstance(bench.handler, Task) or bool(bench.handler.network_outputs)
    typical = probes.typical_calls(bench, schema) if is_timed else []
    seconds = _choose_batching(bench, schema, typical[0]) if typical else 0
    plain = bench.findings()
    if level == "off" or bench.handler.weights is None:  # an ONNX file, or a table model
        return plain
    if not obstacle and not bench.plan.optimize and seconds < _QUICK_SECONDS:
        obstacle = "a call takes under a millisecond as it is"
    found = without_runtime(obstacle)
    if not obstacle:
        in_case(without_runtime("the process that optimized it ended, as it does when memory runs out"))
        if not bench.plan.optimize:
            (timer := threading.Timer(_MOST_SECONDS, give_up)).start()
        try:
            found = _optimized(bench, schema, typical, level)
        except Exception as error:  # an exporter raises errors of every kind
            traceback.print_exc()
            if (reason := _reason(error)).startswith(_BRANCHES) and not isinstance(bench.handler, Task):
                plain.recipe.pop("slice_rows", None)  # on which the rows of a slice or a batch would have a say
                plain = plain._replace(batching=None)
            found = without_runtime(reason)
        if not bench.plan.optimize:
            timer.cancel()
        cache.keep(found)
    if isinstance(found, PackError):
        raise found
    return found


def _obstacle(bench: Workbench, level: str) -> str:
    handler = bench.handler
    if not isinstance(handler, PackedModel):
        return "a handler of your own runs its model itself"
    if handler.graph:
        return "it is an ONNX graph already"
    if not (isinstance(handler, TorchModel) or (isinstance(handler, Task) and handler.network_outputs)):
        return "pack does not optimize models of this kind"
    if isinstance(handler.weights, torch.jit.ScriptModule):
        return "TorchScript cannot be exported soundly; pack an export or a checkpoint instead"
    weights = list(handler.weights.parameters())
    if level != "bf16" and handler.device.type != "cpu":
        return "ONNX Runtime is for a CPU, and it has a GPU here"
    if any(one.is_floating_point() and one.dtype != torch.float32 for one in weights):
        return "its weights are not of 32 bits"
    if level == "bf16":
        return ""
    if compile_options(bench.plan.config) is not None:
        return "its config file asks for torch.compile"
    for name, least in _LIBRARIES.items():
        release = _release(name) or _release(f"{name}-gpu")
        if not release:
            return f"{name} is missing; the [onnx] extra makes most models about twice as fast on a CPU"
        if tuple(map(int, re.findall(r"\d+", release)[:2])) < least:
            return f"ONNX Runtime needs {name} {least[0]}.{least[1]} or later for it"
    if _COPIES_WHILE_EXPORTING * sum(one.nbytes for one in weights) > psutil.virtual_memory().available:
        return "there is too little memory here to export it"
    return ""


def _optimized(bench: Workbench, schema: Schema, typical: Sequence[Call], level: str) -> Findings:
    """`bench` goes on to hold the model as a worker would load it from the finished archive."""
    on_torch, graph, difference = copy.copy(bench), {}, 0.0
    if level != "bf16":
        bench.say("Exporting the model to ONNX")
        passes, answers = _passes(on_torch, [*typical, *probes.varied_calls(on_torch, schema)])
        model, recipe = conversion.converted(bench.handler, [one.inputs for one in passes], list(passes[0].outputs))
        conversion.save(model, bench.folder)
        bench.say(f"Checking it against torch on {len(answers)} inputs")
        bench.load_packed({**bench.recipe, **(graph := {"graph": recipe}), "optimize": "exact"})
        difference = _checked(bench, passes, answers)
    if level == "int8":
        conversion.quantize(model)
        conversion.save(model, bench.folder)
    if level != "exact":
        bench.load_packed({**bench.recipe, **graph, "optimize": level})
        if graph and not bench.handler.graph:
            raise PackError("ONNX Runtime cannot load its graph")
        if graph and bench.recipe.get("independent_rows"):
            sharing.decide(bench, (*schema.inputs, *schema.outputs), typical[0])
    calls = [typical[0], probes.with_rows(typical[0], _ROWS)] if _may_join(bench) else typical[:1]
    times = _seconds([partial(_predict, one, call) for call in calls for one in (on_torch, bench)])
    gains = [before / after for before, after in zip(times[::2], times[1::2])]
    if level == "exact" and np.prod(gains) ** (1 / len(gains)) < _LEAST_GAIN:
        raise PackError(f"ONNX Runtime is no faster here ({min(gains):.2f} times as fast)")
    _choose_batching(bench, schema, typical[0])
    gain = " and ".join(f"{one:.1f} times as fast {how}" for one, how in zip(gains, ("alone", "in a batch")))
    change = f"the largest difference is {difference:.1g}" if level == "exact" else _change(on_torch, bench, typical)
    runtime = {"exact": "ONNX Runtime", "int8": "ONNX Runtime in int8", "bf16": "torch in bf16"}[level]
    bench.notes.append(f"It runs on {runtime}, {gain}; {change}.")
    return bench.findings()


def _passes(bench: Workbench, calls: Sequence[Call]) -> tuple[list[_Pass], list[_Answer]]:
    """What the torch model is given and gives during the calls, and their answers."""
    handler = bench.handler
    passes: list[_Pass] = []

    def recording(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        kept = {name: copy.deepcopy(one) for name, one in inputs.items()}
        passes.append(_Pass(kept, type(handler).network(handler, inputs)))
        return passes[-1].outputs

    vars(handler)["network"] = recording
    answers = [_answer(bench, call) for call in calls]
    del vars(handler)["network"]
    if not all(isinstance(one, torch.Tensor) for tensors in passes[0] for one in tensors.values()):
        raise PackError("it takes or gives Python values beside tensors")
    return passes, answers


def _answer(bench: Workbench, call: Call) -> _Answer:
    try:
        return _Answer(call, bench.run(call))
    except SampleFailed:
        return _Answer(call, None)


def _checked(bench: Workbench, passes: Sequence[_Pass], answers: Sequence[_Answer]) -> float:
    """The largest difference from torch's answers. The passes show what an answer hides, such as no entities."""
    graph, largest = bench.handler.graph, 0.0
    if graph is None:
        raise PackError("ONNX Runtime cannot load its graph")
    for inputs, expected in passes:
        for name, found in graph(inputs).items():
            # Rounding builds up in single tokens of a deep model. No caller sees those but through the pooling.
            tolerance = _TOLERANCE * (10 if name == "last_hidden_state" and isinstance(bench.handler, Task) else 1)
            _agreed(name, found.numpy(), expected[name].numpy(), tolerance, least_scale=0)
    for call, outputs in answers:
        ours = _answer(bench, call).outputs
        if (ours is None) != (outputs is None):
            raise PackError("its graph does not refuse the same inputs as torch")
        for name, theirs in (outputs or {}).items():
            if ours and (numbers := _fractions(ours[name], theirs)):
                # 32 bits do not hold four decimals of a number past 10.
                largest = max(largest, _agreed(name, *numbers, _TOLERANCE / 10, least_scale=10))
    return largest


def _fractions(found: Tensor, expected: Tensor) -> tuple[Array, Array] | None:
    """Those of two outputs, or None if they differ in anything else. JSON, such as entities, holds scores."""
    if expected.datatype == "BYTES":
        ours, theirs = (sharing.FRACTION.split(b"\0".join(one.numpy().flat)) for one in (found, expected))
        are_alike = ours[::2] == theirs[::2]
        return (np.array(ours[1::2]).astype(float), np.array(theirs[1::2]).astype(float)) if are_alike else None
    if expected.datatype in FLOATS:
        return (found.numpy(), expected.numpy()) if found.shape == expected.shape else None
    return (np.empty(0), np.empty(0)) if np.array_equal(found.numpy(), expected.numpy()) else None


def _agreed(name: str, found: Array, expected: Array, tolerance: float, least_scale: float) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise PackError(f"its graph gives {name!r} another datatype or shape than {list(expected.shape)}")
    difference, scale = _difference(found.astype(float), expected.astype(float))
    if not difference <= (tolerance * max(scale, least_scale) if expected.dtype.kind == "f" else 0):
        raise PackError(f"its graph differs by {difference:.1g} in {name!r} of the shape {list(expected.shape)}")
    return difference


def _difference(found: Array, expected: Array) -> tuple[float, float]:
    """The largest, which is NaN if only one of the two has a NaN; and the size of the expected values."""
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return float(np.abs(found[~is_same] - expected[~is_same]).max(initial=0)), float(scale)


def _change(before: Workbench, after: Workbench, calls: Sequence[Call]) -> str:
    """In the answers that a caller gets."""
    differences, cosines, changed = [0.0], [], set()
    for call in calls:
        found = after.run(call)
        for name, expected in before.run(call).items():
            if not (numbers := _fractions(found[name], expected)):
                changed.add(name)
                continue
            ours, theirs = numbers
            differences.append(_difference(ours.astype(float), theirs.astype(float))[0])
            if name == "embedding":
                cosines += list(torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs), -1).flatten())
    whose = "its sample" if before.plan.samples or not isinstance(before.handler, Task) else "made-up inputs"
    parts = [f"on {whose}, the largest difference is {np.max(differences):.1g}"]
    parts += [f"the least cosine is {min(cosines):.5f}"] if cosines else []
    return ", and ".join(parts + [f"{name!r} changed" for name in sorted(changed)])


def _may_join(bench: Workbench) -> bool:
    refusals = bench.user_settings.share_calls is False or bench.settings.get("share_calls") is False
    are_independent = bench.recipe.get("independent_rows", bench.handler._rows_are_independent)
    return are_independent and not refusals and bench.settings.get("max_call_rows", _ROWS) >= _ROWS


def _choose_batching(bench: Workbench, schema: Schema, call: Call) -> float:
    """Gives the seconds of a lone call."""
    bench.batching = None
    bench.recipe.pop("slice_rows", None)
    if not _may_join(bench):
        return _seconds([partial(_predict, bench, call)])[0]
    one, many = (probes.with_rows(call, count) for count in (1, _ROWS))
    alone, together = _seconds([partial(_predict, bench, one), partial(_predict, bench, many)])
    rows = min(max(int(_SLICE_SECONDS * _ROWS / together), _ROWS), bench.settings.get("max_call_rows", 1024))
    if not isinstance(bench.handler, Task):
        if bench.recipe.get("optimize") != "bf16" and not sharing.is_same_among(bench.run, one, rows):
            return alone
        if not signatures(schema)[0].optional and all(spec.datatype != "BYTES" for spec in schema.outputs):
            bench.recipe["slice_rows"] = rows
    # Pictures are decoded side by side, which one thread cannot show.
    pays = _ROWS * alone / together >= _LEAST_BATCHING_GAIN or isinstance(bench.handler, ImageClassifier)
    if pays and not any(map(bench.plan.config.get, _OWN_BATCHING)):
        bench.batching = 32 if together < _SLICE_SECONDS * 2 else _ROWS, alone
    return alone


def _predict(bench: Workbench, call: Call) -> None:
    handler = bench.handler
    handler.context = None
    parameters: list[Any] = [{}] if isinstance(handler, Task) else []
    handler.predict({name: np.array(tensor.numpy()) for name, tensor in call.items()}, *parameters)


def _seconds(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Each one's best time, in turns. The CPU time of one thread is the same whatever else the machine is doing."""
    best, spent, threads = [float("inf")] * len(functions), 0.0, torch.get_num_threads()
    clock = time.perf_counter if torch.cuda.is_available() or sys.platform != "linux" else time.thread_time
    torch.set_num_threads(1)
    for round_ in range(20):
        for index, function in enumerate(functions):
            start = clock()
            function()
            seconds = clock() - start
            best[index], spent = min(best[index], seconds), spent + seconds
        if spent > 0.3 * len(functions) and round_:
            break
    torch.set_num_threads(threads)
    return best


def _reason(error: BaseException) -> str:
    if isinstance(error, PackError):
        return str(error)
    name, text = type(error).__name__, str(error)
    if "DataDependent" in name or "Constraints violated" in text or name == "ConstraintViolationError":
        return f"{_BRANCHES} on the {'values' if 'DataDependent' in name else 'sizes'} of its input"
    cause = error.__cause__ or error
    first_line = str(cause).strip().partition("\n")[0]
    return f"it could not be exported ({type(cause).__name__}: {first_line:.150})"


def _release(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


class _Cache:
    """What was found for the same files, libraries and processor, and the graph. Failing to keep it is no error."""

    def __init__(self, bench: Workbench, schema: Schema, is_used: bool) -> None:
        self._bench = bench
        self._place = Path(bench.plan.cache, self._key(schema)) if is_used and bench.plan.cache else None

    def restored(self) -> Findings | None:
        if self._place:
            with contextlib.suppress(OSError, ValueError, TypeError):
                findings = Findings(**json.loads((self._place / "findings.json").read_bytes()))
                for name in (GRAPH_FILE, GRAPH_DATA_FILE) if "graph" in findings.recipe else ():
                    shutil.copyfile(self._place / name, self._bench.folder / name)
                self._place.touch()
                return findings
            shutil.rmtree(self._place, ignore_errors=True)
        return None

    def keep(self, findings: Findings | PackError) -> None:
        if not self._place or not isinstance(findings, Findings):
            return
        with contextlib.suppress(OSError):
            (home := self._place.parent).mkdir(parents=True, exist_ok=True)
            partial_ = Path(tempfile.mkdtemp(dir=home))
            for name in (GRAPH_FILE, GRAPH_DATA_FILE) if "graph" in findings.recipe else ():
                shutil.copyfile(self._bench.folder / name, partial_ / name)
            (partial_ / "findings.json").write_text(json.dumps(findings._asdict()))
            partial_.rename(self._place)
            for old in sorted(home.iterdir(), key=os.path.getmtime)[:-_CACHED_MODELS]:
                shutil.rmtree(old, ignore_errors=True)

    def _key(self, schema: Schema) -> str:
        """The sample's answer stands for code that a model imports from outside its archive."""
        bench = self._bench
        releases = [envelopes.__version__, *map(_release, (*_LIBRARIES, "transformers", "timm"))]
        machine = [platform.machine(), torch.backends.cpu.get_cpu_capability(), str(bench.handler.device)]
        samples = [sample.body for sample in bench.plan.samples]
        answer = [tensor.numpy().tolist() for tensor in bench.run(schema.example).values()]
        digest = hashlib.sha256(repr([releases, machine, bench.plan.optimize, samples, answer]).encode())
        for path in sorted(bench.folder.rglob("*")):
            if path.is_file() and path.parent.name != "MAR-INF":  # the manifest holds the time
                digest.update(f"{path.relative_to(bench.folder)} {path.stat().st_size}".encode())
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
        return digest.hexdigest()[:32]
