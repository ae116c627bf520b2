"""What a model store holds now. These calls read files, so a running server makes them in a thread."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from envelopes._archive import Archive, archives_in, fingerprint_of, read_archive
from envelopes._engine.errors import Refusal
from envelopes._server.management.calls import bad_request
from envelopes._tensors.errors import ConfigError, quote

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:/", re.IGNORECASE)
_NOT_FOUND = "ModelNotFoundException"


class Store:
    def __init__(self, folder: Path, workflows: Path | None = None) -> None:
        self.folder = folder  # not resolved, since it may be a link that is swapped
        self.workflows = workflows or folder
        self._read: dict[Path, Archive] = {}

    def fingerprints(self) -> dict[Path, int]:
        """Raises OSError if the folder cannot be listed."""
        found = {path: fingerprint_of(path) for path in archives_in(self.folder)}
        self._read = {path: archive for path, archive in self._read.copy().items() if path in found}
        return {path: fingerprint for path, fingerprint in found.items() if fingerprint is not None}

    def read(self, path: Path) -> Archive | str:
        """The archive, or why it is none. It is read again only when it has changed."""
        archive = self._read.get(path)
        if archive is None or archive.fingerprint != fingerprint_of(path):
            try:
                archive = self._read[path] = read_archive(path)
            except ConfigError as error:
                return str(error)
        return archive

    def url_of(self, archive: Archive) -> str:
        for folder in (self.workflows, self.folder) if archive.is_workflow else (self.folder,):
            if folder in archive.path.parents:
                return os.path.relpath(archive.path, folder)
        return str(archive.path)

    def path_of(self, url: str) -> Path:
        is_workflow = url.lower().endswith(".war") and os.path.exists(self.workflows / url)
        return (self.workflows if is_workflow else self.folder) / url

    def asked_for(self, url: str, first_paths: Collection[Path]) -> Archive:
        """What a register call names. A link that leads out of the store must be one that the server started with."""
        store = self.folder
        if _SCHEME.match(url):
            raise bad_request(f"{quote(url)} is a URL; copy the archive into the model store, and give its file's name")
        if ".." in PurePosixPath(url).parts:
            raise Refusal(404, f"Relative path is not allowed in url: {url}", _NOT_FOUND)
        if not url:
            raise Refusal(404, "empty url", _NOT_FOUND)
        path = store / url
        for known_as in (store.absolute(), store.resolve()):
            if path.is_absolute() and known_as in path.parents:
                path = store / path.relative_to(known_as)
        if store not in path.parents or (path.is_absolute() and not store.is_absolute()):
            raise bad_request(f"{quote(url)} is not inside the model store; copy it there, and give its file's name")
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise Refusal(404, f"Model not found at: {url}", _NOT_FOUND)
        if store.resolve() not in path.resolve().parents and path not in first_paths:
            raise bad_request(f"{quote(url)} is a link that leads out of the model store; copy the archive into it")
        archive = self.read(path)
        if isinstance(archive, str):
            raise Refusal(400, archive, "InvalidModelException")
        return archive
