"""Saved state: the choices that were made while a server ran, and the file that keeps them.

The file holds choices and not a list of what to serve, so the store stays the source of models. Nothing is forgotten
when an archive goes: a mount that is away for a moment must not undo a rollback.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._engine.plan import SETTING_KEYS, ModelPlan, checked_settings
from envelopes._tensors.errors import quote

FILE_NAME = ".envelopes-state.json"
FORMAT = 1
# How a version stands. One that is NEW has yet to load, and may then become the default.
SERVED, REGISTERED, UNREGISTERED, NEW = "served", "registered", "unregistered", "new"
WORKER_KEYS = ("minWorkers", "maxWorkers")

_LOCK_SECONDS = 5


@dataclass
class SavedVersion:
    file: str
    model: str  # the archive's own name
    digest: str
    status: str = SERVED
    failed: bool = False
    settings: dict[str, int] = field(default_factory=dict)  # by their keys in model-config.yaml
    instead_of: dict[str, int] = field(default_factory=dict)  # the archive's own values for those
    handler: str = ""
    runtime: str = ""

    def choose(self, archive: Archive, settings: Mapping[str, int]) -> None:
        self.settings |= settings
        self.instead_of = {key: value for key, value in self.instead_of.items() if key not in settings}
        self.instead_of |= {key: value for key in settings if (value := _own(archive, key)) is not None}

    def applied_to(self, plan: ModelPlan) -> ModelPlan:
        """A setting holds until the archive's own value for it changes."""
        archive = plan.archive
        changed = {key for key in self.settings if _own(archive, key) != self.instead_of.get(key)}
        if not changed.isdisjoint(WORKER_KEYS):
            changed.update(WORKER_KEYS)
        settings = {SETTING_KEYS[key]: value for key, value in self.settings.items() if key not in changed}
        manifest = {**archive.manifest, "runtime": self.runtime} if self.runtime else archive.manifest
        archive = archive._replace(handler=self.handler or archive.handler, manifest=manifest)
        return plan._replace(archive=archive, settings=plan.settings._replace(**settings))


@dataclass
class SavedModel:
    default: str = ""
    weights: dict[str, float] = field(default_factory=dict)
    shadow: str = ""
    versions: dict[str, SavedVersion] = field(default_factory=dict)

    def knows(self, archive: Archive) -> bool:
        """Whether that version has had its turn to become the default. Mending one that failed gives it another."""
        saved = self.versions.get(archive.version)
        if saved is None or saved.status in (UNREGISTERED, NEW):
            return False
        return saved.digest == archive.digest or not saved.failed

    def keeps_away(self, archive: Archive) -> bool:
        saved = self.versions.get(archive.version)
        return saved is not None and (saved.status, saved.digest) == (UNREGISTERED, archive.digest)

    def has_failed(self, archive: Archive) -> bool:
        saved = self.versions.get(archive.version)
        return saved is not None and saved.failed and saved.digest == archive.digest

    def applied_to(self, plan: ModelPlan) -> ModelPlan:
        saved = self.versions.get(plan.version)
        return saved.applied_to(plan) if saved else plan

    def hand_over(self, old: str, new: str) -> None:
        """Gives a version's place to another, or with "" to none."""
        if old in self.weights and (weight := self.weights.pop(old)) and new:
            self.weights[new] = self.weights.get(new, 0) + weight
        self.default, self.shadow = (new if one == old else one for one in (self.default, self.shadow))
        if not any(self.weights.values()):
            self.weights, self.shadow = {}, ""


class State:
    """With no `path`, or one that cannot be written, the choices last as long as the server.

    Several servers may share the file. Each change is made to what the file holds at that moment, under a lock.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.models: dict[str, SavedModel] = {}
        self.news: set[str] = set()  # the models that another server has changed
        self.warning: dict[str, str] = {}  # for the reply to the last change
        self._content = b""
        self._in_file: dict[str, SavedModel] = {}
        self._one_at_a_time = asyncio.Lock()
        try:
            self.models = self._read()[0]
        except (OSError, ValueError) as error:
            advice = "mend or remove it, or start with --no-state"
            raise LaunchError(f"cannot read the state file {path}: {_cause(error)}; {advice}") from None

    def of(self, name: str) -> SavedModel:
        return self.models.get(name) or SavedModel()

    def check_writable(self) -> None:
        try:
            if self.path is not None:
                with _locked(self.path):
                    if self.path.is_dir():
                        raise OSError("it is a folder")
        except OSError as error:
            say(f"Changes will not outlast a restart, since {self._cannot_write(error)}; --state-file names another.")

    async def refresh(self) -> None:
        """Raises OSError or ValueError if the file cannot be read."""
        async with self._one_at_a_time:
            self.models, news = await asyncio.to_thread(self._read)
            self.news |= news

    async def change(self, name: str, edit: Callable[[SavedModel], None]) -> None:
        """`edit` runs in a thread."""
        async with self._one_at_a_time:
            self.models, news, trouble = await asyncio.to_thread(self._change, name, edit)
            self.news |= news
        warning = {"warning": f"This change will not outlast a restart, since {trouble}."} if trouble else {}
        if warning and warning != self.warning:
            say(warning["warning"])
        self.warning = warning

    def _change(self, name: str, edit: Callable[[SavedModel], None]) -> tuple[dict[str, SavedModel], set[str], str]:
        models, news, trouble, draft = self.models, set[str](), "", None
        with contextlib.ExitStack() as stack:
            try:
                if self.path is not None:
                    locked = stack.enter_context(_locked(self.path))
                    (models, news), draft = self._read(), locked
            except (OSError, ValueError) as error:
                trouble = self._cannot_write(error)
            models = {**models, name: copy.deepcopy(models.get(name) or SavedModel())}
            edit(models[name])
            try:
                if draft is not None and models != self._in_file:
                    self._write(draft, models)
            except OSError as error:
                trouble = self._cannot_write(error)
        return models, news, trouble

    def _read(self) -> tuple[dict[str, SavedModel], set[str]]:
        """Takes what has changed in the file, and so keeps any choice that could not be written."""
        content = b""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            content = self.path.read_bytes() if self.path else b""
        if content == self._content:
            return self.models, set()
        found = _parsed(content)
        news = {name for name in {*found, *self._in_file} if found.get(name) != self._in_file.get(name)}
        self._content, self._in_file = content, found
        kept = {name: model for name, model in self.models.items() if name not in news}
        return kept | {name: found[name] for name in news & found.keys()}, news

    def _write(self, draft: BinaryIO, models: dict[str, SavedModel]) -> None:
        assert self.path is not None
        entries = {name: asdict(models[name], dict_factory=_without_empty) for name in sorted(models)}
        content = json.dumps({"format": FORMAT, "models": entries}, indent=2).encode() + b"\n"
        draft.truncate(0)
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, os.path.realpath(self.path))
        self._content, self._in_file = content, models
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            folder = os.open(os.path.dirname(draft.name), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _cannot_write(self, error: Exception) -> str:
        return f"the state file {self.path} cannot be written: {_cause(error)}"


def are_weights(weights: Any) -> bool:
    return isinstance(weights, dict) and all(type(one) in (int, float) and 0 <= one <= 1e9 for one in weights.values())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """The draft of the next file is also the lock, so none is left behind. It is ours if it still has its name."""
    name, deadline = os.path.realpath(path) + ".new", time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with open(name, "ab") as draft:
            try:
                fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.01)
                continue
            except OSError:  # a file system with no locks
                pass
            if _is_at(draft, name):
                try:
                    yield draft
                finally:
                    if _is_at(draft, name):
                        os.unlink(name)
                return
    raise OSError("another server keeps it locked")


def _is_at(file: BinaryIO, name: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(name))
    except FileNotFoundError:
        return False


def _parsed(content: bytes) -> dict[str, SavedModel]:
    if not content.strip():
        return {}
    try:
        document = json.loads(content)
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {quote(document['format'])}, and this release reads {FORMAT}")
        return {name: _model(name, entry) for name, entry in document["models"].items()}
    except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, LaunchError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _model(name: str, entry: dict[str, Any]) -> SavedModel:
    versions = {version: SavedVersion(**one) for version, one in entry.get("versions", {}).items()}
    model = SavedModel(**{**entry, "versions": versions})
    is_sound = are_weights(model.weights) and isinstance(model.default, str) and isinstance(model.shadow, str)
    for one in versions.values():
        file = PurePosixPath(one.file)
        is_sound &= (
            all(isinstance(text, str) for text in (one.model, one.digest, one.handler, one.runtime))
            and one.status in (SERVED, REGISTERED, UNREGISTERED, NEW)
            and (one.status != REGISTERED or not (file.is_absolute() or ".." in file.parts))
            and all(type(value) is int for value in [*one.settings.values(), *one.instead_of.values()])
            and len(checked_settings(one.settings, quote(name))) == len(one.settings)
        )
    if not is_sound:
        raise LookupError(f"the entry of {quote(name)}")
    return model


def _own(archive: Archive, key: str) -> int | None:
    value = archive.config.get(key)
    return value if type(value) is int else None


def _without_empty(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in fields if value or key == "model"}


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
