"""An embedder, a reranker and ResNet-50, packed and served with no flags, beside direct calls. Needs wrk.

    python -m benchmarks.real_models --levels bf16 int8 --plugin

A request holds one input. A direct call tokenizes or decodes too, and gets all its callers' inputs as one batch.
ONNX Runtime is called with its default settings, on the graph that `pack` made.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from support.gateway import gateway
from support.rig import SCRIPTS, torchserve

from benchmarks.load import Load, Measurement, http_load, in_turns
from benchmarks.tables import print_heading, print_row
from envelopes._archive import read_archive

_TEXT = "The last ferry of the evening leaves from the second pier, unless the wind turns to the north before nine."
_QUERY = "When does the ferry go?"


class Model(NamedTuple):
    hub_id: str
    auto_class: str
    callers: tuple[int, ...]
    texts: dict[str, str]  # none for a picture


_MODELS = {
    "embedder": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 32), {"text": _TEXT}),
    "reranker": Model(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        (1, 32),
        {"text": _QUERY, "text_pair": _TEXT},
    ),
    "resnet": Model("microsoft/resnet-50", "AutoModelForImageClassification", (1, 8), {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(_MODELS), help=", ".join(_MODELS))
    parser.add_argument("--levels", nargs="*", default=[], help="further levels of --optimize, for the first model")
    parser.add_argument("--plugin", action="store_true", help="serve the first model on plain TorchServe too")
    parser.add_argument("--archives", type=Path, help="a folder in which to keep the archives for another run")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, it only packs")
    parser.add_argument("--seconds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(arguments.models):
            levels = ["", *arguments.levels] if index == 0 else [""]
            stores = {level: _packed(name, level, arguments.archives or Path(scratch)) for level in levels}
            if arguments.rounds:
                _race(name, stores, arguments.plugin and index == 0, arguments.rounds, arguments.seconds)


def _packed(name: str, level: str, home: Path) -> Path:
    store = home.absolute() / f"{name}-{level or 'default'}"
    if not (store / "m.mar").exists():
        flags = ["--name", "m", "--model-store", store, *(["--optimize", level] if level else [])]
        subprocess.run([SCRIPTS / "envelopes", "pack", _MODELS[name].hub_id, *flags], check=True)
    return store


def _race(name: str, stores: dict[str, Path], has_plugin: bool, rounds: int, seconds: int) -> None:
    model, picture = _MODELS[name], _picture()
    with contextlib.ExitStack() as stack:
        folder = (
            read_archive(stores[""] / "m.mar").unpack(Path(stack.enter_context(tempfile.TemporaryDirectory()))).folder
        )
        loads = {label: partial(_directly, run) for label, run in _direct_calls(model, folder, picture).items()}
        for level, store in stores.items():
            label = f"`envelopes serve --optimize {level}`" if level else "`envelopes serve`"
            loads[label] = _over_http(stack.enter_context(gateway(store)).url, model, picture)
        if has_plugin:
            running = torchserve({}, store=stores[""], wait=["m"], model_log="warn", default_workers_per_model=1)
            loads["plain TorchServe"] = _over_http(stack.enter_context(running).url, model, picture)
        for load in loads.values():
            load(1, 1)
        columns = [in_turns(loads, callers, seconds, rounds, 0) for callers in model.callers]
    print_heading(f"{name}: inputs/s (against the faster direct call)", [f"{count} at once" for count in model.callers])
    fastest = [max(column[label].per_second for label in ("torch", "ONNX Runtime")) for column in columns]
    for label in loads:
        rates = [column[label].per_second for column in columns]
        print_row(label, [f"{rate:.0f} ({rate / best:.2f})" for rate, best in zip(rates, fastest)])


def _picture() -> bytes:
    patches = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(patches).resize((640, 480)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _direct_calls(model: Model, folder: Path, picture: bytes) -> dict[str, Callable[[int], Any]]:
    weights = getattr(transformers, model.auto_class).from_pretrained(folder)
    session = onnxruntime.InferenceSession(folder / "envelopes-graph.onnx")
    if model.texts:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def inputs(count: int, kind: str) -> Any:
        if model.texts:
            return tokenizer(*([text] * count for text in model.texts.values()), return_tensors=kind)
        return processor([Image.open(io.BytesIO(picture)) for _ in range(count)], return_tensors=kind)

    return {
        "torch": torch.inference_mode()(lambda count: weights(**inputs(count, "pt"))),
        "ONNX Runtime": lambda count: session.run(None, dict(inputs(count, "np"))),
    }


def _directly(run: Callable[[int], Any], callers: int, seconds: int) -> Measurement:
    ends = [time.perf_counter()]
    while ends[-1] < ends[0] + seconds:
        run(callers)
        ends.append(time.perf_counter())
    time.sleep(0.2)  # its threads spin for a while
    return Measurement.of(callers / np.diff(ends).mean(), np.diff(ends))


def _over_http(url: str, model: Model, picture: bytes) -> Load:
    if not model.texts:
        return partial(http_load, f"{url}/predictions/m", picture, {"Content-Type": "image/jpeg"})
    inputs = [{"name": name, "shape": [1], "datatype": "BYTES", "data": [text]} for name, text in model.texts.items()]
    body = json.dumps({"inputs": inputs}).encode()
    return partial(http_load, f"{url}/v2/models/m/infer", body, {"Content-Type": "application/json"})


if __name__ == "__main__":
    main()
