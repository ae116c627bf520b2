"""Reads and unpacks archives, and lists model stores, for every command. No code in an archive is run.

A file in a store can change at any moment, so an `Archive` carries two marks of what was read. Its `fingerprint` is
made of inodes and times: it is cheap to poll and misses no write, but means nothing to another process. Its `digest` is
made of the content, and is the same for every copy.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any, Callable, NamedTuple

import yaml

from envelopes._schema.schema import ARCHIVE_FILE, Schema, overlaid
from envelopes._tensors.errors import ConfigError, quote

MANIFEST = "MAR-INF/MANIFEST.json"
WORKFLOW_VERSION = "1"

_WORKFLOW_MANIFEST = "WAR-INF/MANIFEST.json"
_SUFFIXES = (".mar", ".tar.gz", ".war")
_KSERVE_STORE = "model-store"
_KSERVE_CONFIG = "config/config.properties"
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
_MOST_COPIED = 1 << 30  # bytes of a folder; its largest files are linked to past that
_SAMPLE = 1 << 16  # bytes, of each of 16 places in a folder's file, that go into its digest
_WHOLE = re.compile(r"([0-9]{1,18})(?:\.0+)*")
_RELEASE = re.compile(r"v?([0-9]+(?:\.[0-9]+)*)(.*)", re.DOTALL)


class Archive(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: Mapping[str, Any]  # model-config.yaml
    schema: Schema  # without one that only the handler's code declares
    manifest: Mapping[str, Any]
    fingerprint: int | None
    digest: str

    @property
    def is_workflow(self) -> bool:
        return "workflow" in self.manifest

    def is_in_place(self) -> bool:
        """Whether its path still holds what was read. A folder's digest is of samples, and so proves nothing."""
        with contextlib.suppress(ConfigError):
            return fingerprint_of(self.path) == self.fingerprint or (
                self.path.is_file() and read_archive(self.path).digest == self.digest
            )
        return False

    def unpack(self, folder: Path, copies_all: bool = False) -> Unpacked:
        """Puts the files that were read in `folder`, and none outside it, or else raises `ConfigError`."""
        path = self.path
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                before = self.fingerprint
                _copy_folder(path, folder, copies_all)
            else:
                before = fingerprint_of(path)
                with _opened(path) as content:
                    if content.digest != self.digest:
                        raise ConfigError("it has changed since it was read")
                    content.extract(folder)
            unpacked = Unpacked(folder)
            # A zip file's checksums have vouched for each byte.
            if (path.is_dir() or _is_tarred(path)) and fingerprint_of(path) != before:
                raise ConfigError("it has changed since it was read")
        except (*_DAMAGE, ConfigError) as error:
            raise ConfigError(f"cannot unpack {path}: {error}") from None
        return unpacked


class Unpacked:
    """An archive's files in a folder of ours. A handler may write to them, but not to those that are links."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = [path.relative_to(folder) for path in _walk(folder) if not path.is_dir()]
        self._links = {name: _size_and_time(folder / name) for name in self._files if (folder / name).is_symlink()}

    def is_whole(self) -> bool:
        return all(os.path.exists(self.folder / name) for name in self._files) and not self.changed_link()

    def changed_link(self) -> Path | None:
        return next((name for name, was in self._links.items() if _size_and_time(self.folder / name) != was), None)


def read_archive(path: Path) -> Archive:
    """`path` is a .mar, .tar.gz or .war file, or the folder that the archiver writes in its `no-archive` format."""
    is_workflow = path.suffix.lower() == ".war"
    try:
        if path.is_dir() and not (path / MANIFEST).is_file():  # and so is not walked
            raise LookupError(f"it has no {MANIFEST}; write an archive with envelopes pack")
        fingerprint = fingerprint_of(path)
        with _opened(path) as content:
            if is_workflow:
                manifest = json.loads(content.required(_WORKFLOW_MANIFEST))
                name, handler = manifest["workflow"]["workflowName"], manifest["workflow"].get("handler", "")
                return Archive(
                    path, name, WORKFLOW_VERSION, handler, {}, Schema(), manifest, fingerprint, content.digest
                )
            return _model(path, content, fingerprint)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (*_DAMAGE, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        kind = "workflow" if is_workflow else "model"
        raise ConfigError(f"{path} is not a {kind} archive: {' '.join(str(error).split())}") from None


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) or os.path.isfile(path / MANIFEST)


def archives_in(store: Path) -> list[Path]:
    """The packed and unpacked archives of a model store, and its workflows."""
    return sorted(path for path in store.iterdir() if not path.name.startswith(".") and is_archive(path))


def kserve_layout(folder: Path) -> tuple[Path, Path | None]:
    """The store and TorchServe's configuration, if `folder` or its parent is laid out for KServe's runtime."""
    is_kserve_root = (folder / _KSERVE_STORE).is_dir() and not any(folder.glob("*.mar"))
    store = folder / _KSERVE_STORE if is_kserve_root else folder
    config = store.parent / _KSERVE_CONFIG
    return store, config if store.name == _KSERVE_STORE and config.is_file() else None


def fingerprint_of(path: Path) -> int | None:
    """Links are followed. None if there is nothing there."""
    try:
        if path.is_dir():
            return hash(frozenset((one, fingerprint_of(one)) for one in _walk(path) if not one.is_dir()))
        status = path.stat()
    except OSError:
        return None
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def whole_number(version: str) -> int | None:
    """TorchServe's versions are free text, usually `1.0`. TF-Serving's and Triton's clients count in whole numbers."""
    match = _WHOLE.fullmatch(version)
    return int(match[1]) if match else None


def version_order(version: str) -> tuple[list[int], bool, list[str]]:
    """A sort key: 9 < 10, 1.9 < 1.10, and 2.0-rc1 < 2.0. A version that starts with no number is below them all."""
    match = _RELEASE.fullmatch(version)
    numbers, suffix = ([int(part) for part in match[1].split(".")], match[2]) if match else ([], version)
    return numbers, not suffix, [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", suffix)]


class _Content(NamedTuple):
    digest: str
    read: Callable[[str], bytes | None]
    extract: Callable[[Path], None]

    def required(self, name: str, advice: str = "") -> bytes:
        found = self.read(name)
        if found is None:
            raise LookupError(f"it has no {name}{advice}")
        return found


def _model(path: Path, content: _Content, fingerprint: int | None) -> Archive:
    manifest = json.loads(content.required(MANIFEST, "; write an archive with envelopes pack"))
    model = manifest["model"]
    config = (yaml.safe_load(content.required(model["configFile"])) if model.get("configFile") else None) or {}
    stored = content.read(ARCHIVE_FILE)
    section = config.get("envelope") or {}
    declared = Schema(section.get("inputs"), section.get("outputs"))
    schema = overlaid(Schema() if stored is None else Schema.from_json(stored), declared)
    name, version = str(model["modelName"]), str(model.get("modelVersion", "1.0"))
    return Archive(
        path, name, version, model.get("handler") or "", config, schema, manifest, fingerprint, content.digest
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_Content]:
    """Saved state holds digests, so every release must make them as this does."""
    if path.is_dir():
        yield _Content(
            _digest((one.relative_to(path).as_posix(), *_sampled(one)) for one in _walk(path) if not one.is_dir()),
            lambda name: (path / name).read_bytes() if (path / name).is_file() else None,
            lambda folder: _copy_folder(path, folder, copies_all=True),
        )
    elif _is_tarred(path):
        with path.open("rb") as file, tarfile.open(fileobj=file) as tar:
            yield _tarred(file, tar)
    else:
        with zipfile.ZipFile(path) as zipped:
            _check_names(names := set(zipped.namelist()))
            yield _Content(
                _digest((one.filename, one.file_size, one.CRC) for one in zipped.infolist()),
                lambda name: zipped.read(name) if name in names else None,
                zipped.extractall,
            )


def _tarred(file: IO[bytes], tar: tarfile.TarFile) -> _Content:
    """The archiver's `tgz` format keeps everything under one folder."""
    members = {member.name.partition("/")[2]: member for member in tar}
    _check_names([*members, *tar.getnames()])
    for member in tar:
        if not (member.isfile() or member.isdir()):
            raise ConfigError(f"it is refused, since its entry {quote(member.name)} is a link or a device, not a file")
    size = os.fstat(file.fileno()).st_size
    checksum = int.from_bytes(os.pread(file.fileno(), 4, size - 8), "little")  # gzip's own, of all that it holds

    def read(name: str) -> bytes | None:
        source = tar.extractfile(members[name]) if name in members else None
        return source.read() if source else None

    def extract(folder: Path) -> None:
        for name, member in members.items():
            source = tar.extractfile(member)
            ((folder / name).parent if source else folder / name).mkdir(parents=True, exist_ok=True)
            if source:
                with (folder / name).open("wb") as target:
                    shutil.copyfileobj(source, target)

    return _Content(_digest([("", size, checksum)]), read, extract)


def _is_tarred(path: Path) -> bool:
    return path.name.lower().endswith(".tar.gz")


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        entry = PurePosixPath(name.replace("\\", "/"))
        if entry.is_absolute() or ".." in entry.parts:
            raise ConfigError(f"it is refused, since its entry {quote(name)} climbs out of its folder")


def _digest(files: Iterable[tuple[str, int, int]]) -> str:
    """Of each file's name, size and CRC."""
    return hashlib.sha256(json.dumps(sorted(files)).encode()).hexdigest()[:32]


def _sampled(path: Path) -> tuple[int, int]:
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE, size // 16)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE), checksum)
    return size, checksum


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Its files and folders, by way of any link that does not lead in a circle."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != "__pycache__" and path.resolve() not in above:
            yield path
            yield from _walk(path, above)


def _copy_folder(source: Path, folder: Path, copies_all: bool) -> None:
    copied = 0
    for size, path in sorted((-1 if path.is_dir() else path.stat().st_size, path) for path in _walk(source)):
        target, copied = folder / path.relative_to(source), copied + size
        if size < 0:
            target.mkdir()
        elif copies_all or copied <= _MOST_COPIED:
            shutil.copy(path, target)
        else:
            target.symlink_to(path.resolve())


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
