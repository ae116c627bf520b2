"""Packs a model: stages its files, tries it in a process of its own, and gives the archive its place in a store."""

from __future__ import annotations

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any, Callable, NamedTuple

import yaml
from model_archiver import ModelArchiverConfig
from model_archiver.model_packaging_utils import ModelExportUtils

from envelopes._archive import MANIFEST, archives_in, read_archive
from envelopes._client.input_files import open_input
from envelopes._pack import handler_file, huggingface, model_config, onnx_files
from envelopes._pack.errors import MissingModule, PackError
from envelopes._pack.order import Kind, Order, needs_more
from envelopes._pack.stage import CONFIG_FILE, GRAPH_DATA_FILE, GRAPH_FILE, HANDLER_FILE, MODEL_CLASS_FILE, Stage
from envelopes._pack.trial_process import Findings, TrialPlan, TrialProcess
from envelopes._tensors.errors import ConfigError
from envelopes.packed import _RECIPE_FILE

_SUFFIXES = {Kind.EXPORT: ".pt2", Kind.TORCHSCRIPT: ".pt", Kind.ONNX: ".onnx"}  # which the loaders go by
# Our engine reads the batch size that pack chose in the manifest, and waits for nobody. TorchServe reads only a config
# file, and waits at least 1 ms, which is too much for a quicker model.
_WORTH_A_DELAY_SECONDS = 0.002


class _Staged(NamedTuple):
    kind: str
    details: dict[str, Any]
    serialized_file: str | None
    model_file: str | None


def pack(order: Order, trial: TrialProcess, paths_read: set[Path], say: Callable[[str], None]) -> tuple[Path, Findings]:
    """The store is touched only once all else has worked. `paths_read` is filled even if that fails."""
    replaced_by(order)
    config = model_config.ordered_config(order)
    samples = [open_input(argument)._replace(csv_header=order.csv_header) for argument in order.samples]
    if order.csv_header and all(sample.media_type != "text/csv" for sample in samples):
        raise PackError("--csv-header is for a --sample-input that is a .csv or .tsv file")
    paths_read.update(Path(sample.label) for sample in samples)
    with tempfile.TemporaryDirectory(prefix="envelopes-pack-") as temporary:
        scratch = Path(temporary).resolve()
        stage = Stage(scratch / "model", order.store, paths_read)
        (stage.folder / MANIFEST).parent.mkdir(parents=True)
        staged = _staged(order, stage)
        (stage.folder / MANIFEST).write_text(_manifest(order, staged, bool(config), {}), "utf-8")
        _write_settings(config, {}, stage)
        plan = TrialPlan(
            folder=str(stage.folder),
            name=order.name,
            config=config,
            kind=staged.kind,
            details=staged.details,
            verbose=order.verbose,
            samples=samples,
            store=str(order.store.resolve()),
            optimize=order.optimize,
            cache=str(order.cache) if order.cache else None,
        )
        try:
            findings = _tried(order, plan, trial, scratch, say)
        except PackError as error:
            raise PackError(f"{error}{_advice(order, str(error))}") from None
        config, described = _finished(findings, config, stage)
        manifest = _manifest(order, staged, bool(config), described)
        (stage.folder / MANIFEST).unlink()  # the archiver writes it
        # Its command would copy everything again, through a shared temporary folder. Weights do not compress.
        ModelExportUtils.archive(temporary, order.name, str(stage.folder), manifest, "zip-store")
        target = publish(scratch / f"{order.name}.mar", order)
    imported = [f"The archive also holds {', '.join(stage.modules)}, which its code imports."] if stage.modules else []
    return target, findings._replace(notes=[*imported, *model_config.doubts_about(config), *findings.notes])


def _staged(order: Order, stage: Stage) -> _Staged:
    model, handler = order.model, order.handler
    _check_parts(order)
    serialized_file, model_file, details = None, None, {}
    if model and model.kind is Kind.HUGGINGFACE:
        folder = huggingface.settings_folder(model)
        details = huggingface.add_files(model, folder, stage, "" if handler else huggingface.recipe(folder)["kind"])
    elif model and model.path:
        # A handler of the user's may read its checkpoint itself, and then needs it as it is.
        unwraps = bool(order.model_class and (model.key or not (handler and handler.path)))
        suffix = ".pth" if unwraps else _SUFFIXES.get(model.kind, model.path.suffix)
        serialized_file = (model.name if handler else "model") + suffix
        details = {"file": serialized_file, "label": model.path.name, "key": model.key, "unwraps": unwraps}
        details["is_table"] = model.kind is Kind.TABLE
        stage.add(model.path, serialized_file)
        if model.kind is Kind.ONNX:
            onnx_files.add_external_data(model.path, stage)
    if order.model_class and order.model_class.path:
        module, attribute = stage.add_code(order.model_class.path), order.model_class.attribute
        # A handler may open the manifest's model file itself, so it gets the user's own where TorchServe can load that.
        model_file = f"{module}.py" if handler and not attribute and "." not in module else MODEL_CLASS_FILE
        details["model_class"] = {"module": module, "attribute": attribute, "file": model_file}
    if handler:
        module = stage.add_code(handler.path) if handler.path else f"ts.torch_handler.{handler.name}"
        details["handler"] = {"module": module, "attribute": handler.attribute}
    if order.requirements_file:
        stage.add(order.requirements_file)
    for argument in order.extra_files:
        stage.add_extra(argument)
    return _Staged(model.kind.value if model and not handler else "handler", details, serialized_file, model_file)


def _check_parts(order: Order) -> None:
    model = order.model
    if model and model.key and not order.model_class:
        raise PackError(f"{model.path}:{model.key} picks weights for a model's class; give that with --model-file")
    if model is None or order.handler:
        return
    if model.path and (model.kind is Kind.OTHER or (model.kind is Kind.CHECKPOINT and not order.model_class)):
        raise needs_more(model.path)
    if order.model_class and model.kind is not Kind.CHECKPOINT:
        raise PackError(f"--model-file is for a checkpoint, and {model.name} holds its own program; leave it out")


def _manifest(order: Order, staged: _Staged, has_config: bool, own: dict[str, Any]) -> str:
    described = ModelArchiverConfig(
        model_name=order.name,
        version=order.version,
        handler=HANDLER_FILE,
        serialized_file=staged.serialized_file,
        model_file=staged.model_file,
        requirements_file=order.requirements_file and order.requirements_file.name,
        config_file=CONFIG_FILE if has_config else None,
    )
    manifest = json.loads(ModelExportUtils.generate_manifest_json(described))
    return json.dumps({**manifest, "envelopes": own} if own else manifest, indent=2)


def _finished(findings: Findings, config: dict[str, Any], stage: Stage) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes down what the trial decided. Gives the archive's config, and our own section of its manifest."""
    recipe, described = findings.recipe, {}
    if recipe:
        (stage.folder / _RECIPE_FILE).write_text(json.dumps(recipe), "ascii")
        runtime = "onnxruntime" if "graph" in recipe or recipe["kind"] == "onnx" else "torch"
        described = {"runtime": recipe.get("runtime", runtime), "optimize": recipe.get("optimize", "off")}
    if recipe.get("graph", {}).get("file") != GRAPH_FILE:
        for name in (GRAPH_FILE, GRAPH_DATA_FILE):
            (stage.folder / name).unlink(missing_ok=True)
    if findings.batching:
        described["batch_size"], lone_seconds = findings.batching
        if lone_seconds >= _WORTH_A_DELAY_SECONDS:
            chosen = {"batchSize": described["batch_size"], "maxBatchDelay": 1}
            described["for_torchserve"] = [key for key in (*chosen, "envelope") if key not in config]
            config = {**chosen, **config}
    _write_settings(config, findings.settings, stage)
    return config, described


def _write_settings(config: dict[str, Any], found: dict[str, Any], stage: Stage) -> None:
    """`found` is what the trial decided for the `envelope:` section. The user's own word goes before it."""
    if config:
        section = {"envelope": {**found, **(config.get("envelope") or {})}} if found else {}
        (stage.folder / CONFIG_FILE).write_text(yaml.safe_dump({**config, **section}, sort_keys=False), "ascii")
    elif found:
        file = stage.folder / HANDLER_FILE
        file.write_text(handler_file.with_settings(file.read_text("utf-8"), found), "utf-8")


def _tried(order: Order, plan: TrialPlan, trial: TrialProcess, scratch: Path, say: Callable[[str], None]) -> Findings:
    """Requirements are installed only if something is missing here, since pip would fetch a listed torch again."""
    try:
        return trial.run(plan, say)
    except MissingModule:
        if not order.requirements_file:
            raise
    packages, file = str(scratch / "packages"), order.requirements_file.name
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "-t", packages, "-r", f"./{file}"]
    output = sys.__stderr__ if order.verbose else subprocess.PIPE
    pip = subprocess.run(command, cwd=plan.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
    if pip.returncode:
        last_words = (pip.stdout or b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise PackError(f"pip could not install {order.requirements_file} to try the model. {last_words:.300}".strip())
    if plan.details.get("unwraps") and order.model and order.model.path:  # the first trial may have done so
        shutil.copyfile(order.model.path, Path(plan.folder, plan.details["file"]))
    with TrialProcess(order.verbose, Path(packages)) as second:
        return second.run(plan, say)


def _advice(order: Order, failure: str) -> str:
    """For the ways in which a handler misses its model."""
    kind = order.model and order.model.kind
    if kind is None and "'NoneType'" in failure:
        return "; if it needs a model, run: envelopes pack MODEL --handler HANDLER"
    if "Expected only one class as model definition" in failure:
        return "; name the model's, as in --model-file FILE.py:NAME"
    if "No model weights could be loaded" not in failure and "locating file constants.pkl" not in failure:
        return ""
    if kind is Kind.EXPORT:
        return "; TorchServe's BaseHandler cannot load an export, so give it TorchScript, or use a TensorHandler"
    if kind is Kind.ONNX:
        return "; an ONNX file needs onnxruntime, which is in the [onnx] extra"
    return "; give the model's class with --model-file" if kind is Kind.CHECKPOINT else ""


def replaced_by(order: Order) -> list[Path]:
    """The store's archives of this name and version, in any format. No server takes a store that holds two."""
    store, name, version = order.store, order.name, order.version
    nearest = next(folder for folder in (store, *store.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise PackError(f"--model-store must be a folder, and {nearest} is a file")
    found = []
    for path in archives_in(store) if store.exists() else ():
        try:
            archive = read_archive(path)
        except ConfigError as error:
            if path.name.removesuffix(".mar").removesuffix(".tar.gz") in (name, f"{name}-{version}"):
                raise PackError(f"{error}; it may hold {name} {version}, so take it out of the store") from None
            continue
        if archive.name == name and archive.is_workflow:
            raise PackError(f"{path} holds a workflow named {name}; give another --name")
        if (archive.name, archive.version) == (name, version):
            if path.is_dir():
                raise PackError(f"the folder {path} holds {name} {version}; remove it, or give another --version")
            if not order.force:
                raise PackError(f"{path} holds {name} {version}; give another --version, or --force to replace it")
            found.append(path)
    return found


def publish(archive: Path, order: Order) -> Path:
    """The archive appears whole or not at all. It is named after the slow copy, as another pack may end meanwhile."""
    order.store.mkdir(parents=True, exist_ok=True)
    partial = order.store / f".{uuid.uuid4().hex}.partial"
    try:
        shutil.move(archive, partial)
        replaced = replaced_by(order)
        target = next((path for path in replaced if path.suffix == ".mar"), None) or _free_place(order)
        for path in {*replaced} - {target}:
            path.unlink()
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _free_place(order: Order) -> Path:
    versioned = f"{order.name}-{order.version}"
    stems = itertools.chain([order.name, versioned], (f"{versioned}-{n}" for n in itertools.count(2)))
    return next(path for stem in stems if not (path := order.store / f"{stem}.mar").exists())
