"""What the user asked to have packed. A model's kind is told by its content, without loading it."""

from __future__ import annotations

import enum
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from model_archiver.model_packaging_utils import model_handlers

from envelopes._archive import MANIFEST, is_archive
from envelopes._pack.errors import PackError

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/tree/main)?/?", re.ASCII
)
_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".py", ".bin", ".ckpt", ".onnx", ".safetensors", ".mar", ".zip", ".pkl")
_TABLE_SUFFIXES = (".joblib", ".skops", ".pickle", ".ubj", ".json", ".txt")
# A ModelProto has no magic number. It starts with its IR version, and then one of the fields up to its graph.
_ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a]")
# XGBoost's two formats, LightGBM's, and a pickle that names one of the libraries.
_TABLE_START = re.compile(
    rb'\s*\{(\s*"|L\0{7}\x07)learner|tree\r?\nversion=|\x80(?!\x02\x8a\x0a).*?(sklearn|xgboost|lightgbm)\.', re.DOTALL
)
_HOW_TO_EXPORT = 'torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")'
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class Kind(enum.Enum):
    EXPORT = "export"
    TORCHSCRIPT = "torchscript"
    ONNX = "onnx"
    CHECKPOINT = "checkpoint"  # weights, which need the model's class or a handler
    TABLE = "table"  # scikit-learn, XGBoost or LightGBM
    HUGGINGFACE = "huggingface"
    OTHER = "other"  # a file that only a handler can read


class ModelSource(NamedTuple):
    kind: Kind
    path: Path | None  # None for a model on the hub
    name: str  # the hub's id, or the file's name without its extension
    key: str | None = None  # which of a checkpoint's sets of weights


class CodeSource(NamedTuple):
    """A handler, or a model's class."""

    path: Path | None  # None for one of TorchServe's handlers
    name: str  # the file's name without its extension, or the built-in handler's
    attribute: str | None


def is_handler(argument: str) -> bool:
    return re.search(r"\.py(:\w+)?$", argument, re.IGNORECASE) is not None


def find_handler(argument: str) -> CodeSource:
    if argument in model_handlers:
        return CodeSource(None, argument, None)
    return find_code(argument, f"a handler is a Python file or one of {', '.join(model_handlers)}")


def find_code(argument: str, advice: str) -> CodeSource:
    """`argument` is FILE.py, FILE.py:NAME, or the archiver's FILE:NAME."""
    file, _, attribute = argument.rpartition(":")
    if not file or not attribute.isidentifier():
        file, attribute = argument, ""
    path = Path(file if file.lower().endswith(".py") else f"{file}.py").expanduser()
    if not path.is_file():
        raise PackError(f"there is no file {path}; {advice}")
    return CodeSource(path, path.stem.replace(".", "_"), attribute or None)


def find_model(argument: str) -> ModelSource:
    path = Path(argument).expanduser()
    if argument and path.is_dir():
        if is_archive(path):
            raise PackError(f"{path} is an archive already; copy it into the model store")
        if not (path / "config.json").is_file():
            raise PackError(f"{path} has no config.json; give a folder that save_pretrained wrote, or a model's file")
        return ModelSource(Kind.HUGGINGFACE, path, path.resolve().name)
    if path.is_file():
        return ModelSource(_kind_of(path), path, path.stem)
    file, _, key = argument.rpartition(":")
    if key and (checkpoint := Path(file).expanduser()).is_file() and _kind_of(checkpoint) is Kind.CHECKPOINT:
        return ModelSource(Kind.CHECKPOINT, checkpoint, checkpoint.stem, key)
    if argument in model_handlers:
        raise PackError(f"{argument} is a handler, and needs a model: envelopes pack MODEL --handler {argument}")
    hub_id = _HUB_ID.fullmatch(argument.strip())
    if not hub_id or path.suffix.lower() in _FILE_SUFFIXES + _TABLE_SUFFIXES:
        raise PackError(f"there is no file or folder {argument!r}")
    return ModelSource(Kind.HUGGINGFACE, None, hub_id[1])


def needs_more(path: Path) -> PackError:
    """Why a file of `Kind.CHECKPOINT` or `Kind.OTHER` cannot be packed alone."""
    start, members = _start(path), _members(path)
    if path.suffix.lower() in (".safetensors", ".bin") and (path.parent / "config.json").exists():
        return PackError(f"{path} is part of a Hugging Face model; give its folder, {path.parent}")
    if _kind_of(path) is Kind.CHECKPOINT:
        return PackError(
            f"{path} holds a state_dict or a pickled module, not a program; give the model's class with --model-file "
            f"FILE.py, or export it with {_HOW_TO_EXPORT}, or give --handler"
        )
    if start.startswith(b"version https://git-lfs"):
        return PackError(f"{path} is a Git LFS pointer; fetch the model with git lfs pull")
    if is_archive(path) or MANIFEST.partition("/")[2] in members:
        return PackError(f"{path} is an archive already; copy it into the model store")
    if any(member.startswith("data/aotinductor/") for member in members):
        return PackError(f"{path} is an AOTInductor package; pack what torch.export.save wrote, or give --handler")
    if not start or (start.startswith(b"PK") and not members):
        return PackError(f"{path} is empty or cut short; save or copy it again")
    return PackError(f"{path} is no kind of model that pack knows; give --handler to load it yourself")


def _kind_of(path: Path) -> Kind:
    members = _members(path)
    if {"models/model.json", "serialized_exported_program.json"} & members:  # torch 2.8 and later, and earlier
        return Kind.EXPORT
    if "constants.pkl" in members:
        return Kind.TORCHSCRIPT
    start = _start(path)
    is_packed_pickle = start.startswith((b"x", b"\x1f\x8b")) and {".joblib", ".pkl", ".pickle"} & {*path.suffixes}
    if _TABLE_START.match(start) or is_packed_pickle or (start and path.suffix.lower() in (".joblib", ".skops")):
        return Kind.TABLE
    if _ONNX_START.match(start):
        return Kind.ONNX
    is_checkpoint = "data.pkl" in members or start.startswith(b"\x80") or path.suffix.lower() == ".safetensors"
    return Kind.CHECKPOINT if is_checkpoint else Kind.OTHER


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _members(path: Path) -> set[str]:
    """torch puts a file's members in one folder, whose name is left out."""
    try:
        with zipfile.ZipFile(path) as file:
            return {name.partition("/")[2] or name for name in file.namelist()}
    except zipfile.BadZipFile:
        return set()


class Order(NamedTuple):
    model: ModelSource | None
    handler: CodeSource | None
    model_class: CodeSource | None
    name: str
    version: str
    store: Path
    samples: Sequence[str]
    csv_header: str | None
    optimize: str | None
    batch_size: int | None
    workers: int | None
    config_file: Path | None
    requirements_file: Path | None
    extra_files: Sequence[str]
    force: bool
    verbose: bool
    cache: Path | None = None  # where optimized graphs are kept for the next time


def default_name(source_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", source_name.rpartition("/")[2]).strip("_.-")


def checked_label(option: str, label: str) -> str:
    if not _LABEL.fullmatch(label):
        raise PackError(
            f"give a {option} of at most 100 ASCII letters, digits, '_', '-' and '.' that starts with a letter or "
            f"digit, not {label!r}"
        )
    return label
