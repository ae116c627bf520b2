"""Tells what kind of model the user named, by its content and without loading it."""

from __future__ import annotations

import enum
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from model_archiver.model_packaging_utils import model_handlers

from envelopes._archive.reading import MANIFEST
from envelopes._packing.errors import PackError

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/tree/main)?/?", re.ASCII
)
_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".py", ".bin", ".ckpt", ".onnx", ".safetensors", ".mar", ".zip", ".pkl")
_HOW_TO_EXPORT = 'torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")'


class Kind(enum.Enum):
    EXPORT = "export"
    TORCHSCRIPT = "torchscript"
    HUGGINGFACE = "huggingface"
    OTHER = "other"  # a file that only a handler can read


class ModelSource(NamedTuple):
    kind: Kind
    path: Path | None  # None for a model on the hub
    name: str  # the hub's id, or the file's name without its extension


class HandlerSource(NamedTuple):
    path: Path | None  # None for one of TorchServe's
    module: str
    attribute: str | None


def is_handler(argument: str) -> bool:
    return re.search(r"\.py(:\w+)?$", argument, re.IGNORECASE) is not None


def find_handler(argument: str) -> HandlerSource:
    """`argument` is FILE.py, FILE.py:NAME, the archiver's FILE:NAME, or the name of a built-in handler."""
    if argument in model_handlers:
        return HandlerSource(None, f"ts.torch_handler.{argument}", None)
    file, _, attribute = argument.rpartition(":")
    if not file or not attribute.isidentifier():
        file, attribute = argument, ""
    path = Path(file if file.lower().endswith(".py") else f"{file}.py").expanduser()
    if not path.is_file():
        raise PackError(f"there is no file {path}; a handler is a Python file or one of {', '.join(model_handlers)}")
    return HandlerSource(path, path.stem.replace(".", "_"), attribute or None)


def find_model(argument: str) -> ModelSource:
    path = Path(argument).expanduser()
    if argument and path.is_dir():
        if not (path / "config.json").is_file():
            raise PackError(f"{path} has no config.json; give a folder that save_pretrained wrote, or a model's file")
        return ModelSource(Kind.HUGGINGFACE, path, path.resolve().name)
    if path.is_file():
        return ModelSource(_kind_of(path), path, path.stem)
    if argument in model_handlers:
        raise PackError(f"{argument} is a handler, and needs a model: envelopes pack MODEL --handler {argument}")
    hub_id = _HUB_ID.fullmatch(argument.strip())
    if not hub_id or path.suffix.lower() in _FILE_SUFFIXES:
        raise PackError(f"there is no file or folder {argument!r}")
    return ModelSource(Kind.HUGGINGFACE, None, hub_id[1])


def needs_a_handler(path: Path) -> PackError:
    """Why a file of `Kind.OTHER` cannot be packed alone."""
    with path.open("rb") as file:
        start = file.read(64)
    members = _members(path)
    if path.suffix.lower() in (".safetensors", ".bin") and (path.parent / "config.json").exists():
        return PackError(f"{path} is part of a Hugging Face model; give its folder, {path.parent}")
    if "data.pkl" in members or start.startswith(b"\x80") or path.suffix.lower() == ".safetensors":
        return PackError(
            f"{path} holds a state_dict or a pickled module, not a program; export it with {_HOW_TO_EXPORT}, "
            "or give --handler"
        )
    if start.startswith(b"version https://git-lfs"):
        return PackError(f"{path} is a Git LFS pointer; fetch the model with git lfs pull")
    if MANIFEST.partition("/")[2] in members:
        return PackError(f"{path} is an archive already; copy it into the model store")
    if any(member.startswith("data/aotinductor/") for member in members):
        return PackError(f"{path} is an AOTInductor package; pack what torch.export.save wrote, or give --handler")
    if not start or (start.startswith(b"PK") and not members):
        return PackError(f"{path} is empty or cut short; save or copy it again")
    return PackError(f"{path} is neither a torch.export program nor TorchScript; give --handler to load it yourself")


def _kind_of(path: Path) -> Kind:
    members = _members(path)
    if {"models/model.json", "serialized_exported_program.json"} & members:  # torch 2.8 and later, and earlier
        return Kind.EXPORT
    return Kind.TORCHSCRIPT if "constants.pkl" in members else Kind.OTHER


def _members(path: Path) -> set[str]:
    """torch puts a file's members in one folder, whose name is left out."""
    try:
        with zipfile.ZipFile(path) as file:
            return {name.partition("/")[2] or name for name in file.namelist()}
    except zipfile.BadZipFile:
        return set()
