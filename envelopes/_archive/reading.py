"""What an archive says about itself."""

from __future__ import annotations

import contextlib
import json
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional

import yaml

from envelopes._schema.schema import ARCHIVE_FILE, Schema, overlaid
from envelopes._tensors.errors import ConfigError

MANIFEST = "MAR-INF/MANIFEST.json"
WORKFLOW_VERSION = "1"
DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)

_WORKFLOW_MANIFEST = "WAR-INF/MANIFEST.json"
_ReadMember = Callable[[str], Optional[bytes]]


class Archive(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: Mapping[str, Any]  # model-config.yaml
    schema: Schema  # without one that only the handler's code declares
    manifest: Mapping[str, Any]

    @property
    def is_workflow(self) -> bool:
        return "workflow" in self.manifest


def read_archive(path: Path) -> Archive:
    """`path` is a .mar, .tar.gz or .war file, or the folder that the archiver writes in its `no-archive` format."""
    is_workflow = path.suffix.lower() == ".war"
    try:
        with _opened(path) as read:
            return _workflow(path, read) if is_workflow else _model(path, read)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (*DAMAGE, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        kind = "workflow" if is_workflow else "model"
        raise ConfigError(f"{path} is not a {kind} archive: {' '.join(str(error).split())}") from None


def is_tarred(path: Path) -> bool:
    """The archiver's `tgz` format, which keeps everything under one folder."""
    return path.name.lower().endswith(".tar.gz")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_ReadMember]:
    if path.is_dir():
        yield lambda name: (path / name).read_bytes() if (path / name).is_file() else None
    elif is_tarred(path):
        with tarfile.open(path) as tar:
            files = {member.name.partition("/")[2]: tar.extractfile(member) for member in tar if member.isfile()}
            yield lambda name: file.read() if (file := files.get(name)) else None
    else:
        with zipfile.ZipFile(path) as zipped:
            yield lambda name: zipped.read(name) if name in zipped.namelist() else None


def _model(path: Path, read: _ReadMember) -> Archive:
    manifest = json.loads(_required(read, MANIFEST, "; write an archive with envelopes pack"))
    model = manifest["model"]
    config = (yaml.safe_load(_required(read, model["configFile"])) if model.get("configFile") else None) or {}
    stored = read(ARCHIVE_FILE)
    section = config.get("envelope") or {}
    declared = Schema(section.get("inputs"), section.get("outputs"))
    schema = overlaid(Schema() if stored is None else Schema.from_json(stored), declared)
    version = str(model.get("modelVersion", "1.0"))
    return Archive(path, str(model["modelName"]), version, model.get("handler") or "", config, schema, manifest)


def _workflow(path: Path, read: _ReadMember) -> Archive:
    manifest = json.loads(_required(read, _WORKFLOW_MANIFEST))
    workflow = manifest["workflow"]
    return Archive(
        path, workflow["workflowName"], WORKFLOW_VERSION, workflow.get("handler", ""), {}, Schema(), manifest
    )


def _required(read: _ReadMember, name: str, advice: str = "") -> bytes:
    content = read(name)
    if content is None:
        raise LookupError(f"it has no {name}{advice}")
    return content
