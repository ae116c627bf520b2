"""Packs a model: stages its files, tries it in a process of its own, and has TorchServe's archiver write it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from model_archiver import ModelArchiverConfig
from model_archiver.model_packaging_utils import ModelExportUtils

from envelopes._archive.reading import MANIFEST
from envelopes._client.input_files import open_input
from envelopes._core.settings import Settings
from envelopes._packing import huggingface, publishing
from envelopes._packing.errors import PackError
from envelopes._packing.plan import Findings, Plan
from envelopes._packing.sources import HandlerSource, Kind, ModelSource, needs_a_handler
from envelopes._packing.stage import CONFIG_FILE, HANDLER_FILE, Stage

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_BATCH_DELAY_MS = 5  # TorchServe's own 100 is what a lone caller would wait
_SUFFIXES = {Kind.EXPORT: ".pt2", Kind.TORCHSCRIPT: ".pt"}  # which the loaders go by


class Order(NamedTuple):
    model: ModelSource | None
    handler: HandlerSource | None
    name: str | None
    version: str
    store: Path
    samples: Sequence[str]
    batch_size: int | None
    workers: int | None
    config_file: Path | None
    model_file: Path | None
    extra_files: Sequence[str]
    force: bool


def pack(order: Order) -> tuple[Path, Findings]:
    """The store is touched only once all else has worked."""
    name = _checked_label("--name", _default_name(order) if order.name is None else order.name)
    version = _checked_label("--version", order.version)
    publishing.place_for(order.store, name, version, order.force)
    config = _config(order)
    samples = [open_input(argument) for argument in order.samples]
    with tempfile.TemporaryDirectory(prefix="envelopes-pack-") as temporary:
        scratch = Path(temporary)
        stage = Stage(scratch / "model", order.store)
        (stage.folder / MANIFEST).parent.mkdir(parents=True)
        serialized_file, kind, details = _staged(order, stage)
        manifest = ModelExportUtils.generate_manifest_json(
            ModelArchiverConfig(
                model_name=name,
                version=version,
                handler=HANDLER_FILE,
                serialized_file=serialized_file,
                model_file=order.model_file and order.model_file.name,
                config_file=CONFIG_FILE,
            )
        )
        (stage.folder / MANIFEST).write_text(manifest, "utf-8")
        _write_config(config, stage)
        try:
            findings = _tried(Plan(name, config["batchSize"], kind, details, samples), stage.folder, scratch)
        except PackError as error:
            raise PackError(f"{error}{_advice(order, str(error))}") from None
        if findings.settings:
            _write_config({**config, "envelope": {**findings.settings, **(config.get("envelope") or {})}}, stage)
        (stage.folder / MANIFEST).unlink()  # the archiver writes it
        # Its command would copy everything again, through a shared temporary folder. Weights do not compress.
        ModelExportUtils.archive(temporary, name, str(stage.folder), manifest, "zip-store")
        target = publishing.publish(scratch / f"{name}.mar", order.store, name, version, order.force)
    imported = [f"The archive also holds {', '.join(stage.modules)}, which its code imports."] if stage.modules else []
    return target, findings._replace(notes=[*imported, *findings.notes])


def _advice(order: Order, failure: str) -> str:
    """For the ways in which a handler misses its model."""
    if order.model is None and "'NoneType'" in failure:
        return "; if it needs a model, run: envelopes pack MODEL --handler HANDLER"
    if order.model and order.model.kind is Kind.EXPORT and "No model weights could be loaded" in failure:
        return "; TorchServe's BaseHandler cannot load an export, so give it TorchScript, or use a TensorHandler"
    return ""


def _default_name(order: Order) -> str:
    source = order.model.name if order.model else order.handler.module if order.handler else ""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", source.rpartition("/")[2]).strip("_.-")


def _checked_label(option: str, label: str) -> str:
    if not _LABEL.fullmatch(label):
        raise PackError(
            f"give a {option} of at most 100 ASCII letters, digits, '_', '-' and '.' that starts with a letter or "
            f"digit, not {label!r}"
        )
    return label


def _config(order: Order) -> dict[str, Any]:
    config: Any = {}
    if order.config_file:
        try:
            config = yaml.safe_load(order.config_file.read_bytes()) or {}
        except yaml.YAMLError as error:
            raise PackError(f"{order.config_file} is not YAML: {' '.join(str(error).split())}") from None
        if not isinstance(config, dict):
            raise PackError(f"{order.config_file} must hold settings, such as batchSize: 8")
        Settings.read(config.get("envelope"), {})
    if order.batch_size:
        config["batchSize"] = order.batch_size
    if order.workers:
        config["minWorkers"] = config["maxWorkers"] = order.workers
    batch_size = config.setdefault("batchSize", 1)
    if type(batch_size) is not int or batch_size < 1:
        raise PackError(f"batchSize in {order.config_file} must be a positive whole number, not {batch_size!r}")
    if batch_size > 1:
        config.setdefault("maxBatchDelay", _BATCH_DELAY_MS)
    return dict(config)


def _write_config(config: dict[str, Any], stage: Stage) -> None:
    (stage.folder / CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False), "ascii")


def _staged(order: Order, stage: Stage) -> tuple[str | None, str, dict[str, Any]]:
    """Copies the files. Gives the manifest's serialized file, and the kind and details of the plan."""
    model, handler = order.model, order.handler
    serialized_file, details = None, {}
    if order.model_file and not handler:
        raise PackError("--model-file needs a --handler to run the model, such as base_handler")
    if model and model.kind is Kind.HUGGINGFACE:
        folder = huggingface.settings_folder(model)
        details = {} if handler else huggingface.recipe(folder)
        huggingface.add_files(model, folder, stage)
    elif model and model.path:
        if model.kind is Kind.OTHER and not handler:
            raise needs_a_handler(model.path)
        serialized_file = (model.name if handler else "model") + _SUFFIXES.get(model.kind, model.path.suffix)
        details = {"file": serialized_file}
        stage.add(model.path, serialized_file)
    if order.model_file:
        stage.add_code(order.model_file)
    if handler and handler.path:
        stage.add_code(handler.path, f"{handler.module}.py")
    for argument in order.extra_files:
        stage.add_extra(argument)
    if handler:
        return serialized_file, "handler", {"module": handler.module, "attribute": handler.attribute}
    assert model is not None
    return serialized_file, model.kind.value, details


def _tried(plan: Plan, folder: Path, scratch: Path) -> Findings:
    """The process runs in the archive's folder, as a worker does, so a file left out is missed here and not later."""
    plan_file, answer_file, log_file = (scratch / name for name in ("plan.json", "answer.json", "trial.log"))
    plan_file.write_text(plan.to_json(), "ascii")
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    with log_file.open("wb") as log:
        command = [sys.executable, "-m", "envelopes._packing.trial", str(plan_file), str(answer_file)]
        process = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if not answer_file.exists():
        last_words = log_file.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        raise PackError(f"the model ended its process with status {process.returncode}. {last_words:.300}".strip())
    answer = json.loads(answer_file.read_bytes())
    if "error" in answer:
        raise PackError(answer["error"])
    return Findings(**answer)
