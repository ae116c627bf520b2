"""Turns a register call into a plan. Only a file inside the store can be named."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import Refusal
from envelopes._engine.plan import ModelPlan
from envelopes._server.management.inventory import Fingerprint, checked_archive, fingerprint_of
from envelopes._server.management.manager import Manager
from envelopes._server.management.parameters import Parameters, bad_request
from envelopes._tensors.errors import ConfigError, quote

MOST_WORKERS = 256
_BOUNDS = {
    "batch_size": (1, 10_000),
    "max_batch_delay": (0, 3_600_000),
    "response_timeout": (1, 2_000_000),
    "startup_timeout": (1, 2_000_000),
}
PARAMETERS = ("url", "model_name", "handler", "runtime", *_BOUNDS, "initial_workers", "synchronous", "s3_sse_kms")

_NAME = re.compile(r"[^\x00-\x20\x7f-\x9f/]{1,200}")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:/", re.IGNORECASE)
_RUNTIMES = ("python", "python3", "LSP")
_NOT_FOUND = "ModelNotFoundException"


async def read_registration(
    manager: Manager, given: Parameters, default_workers: int, first_paths: Collection[Path]
) -> tuple[ModelPlan, Fingerprint | None]:
    url, name = given.text("url"), given.text("model_name")
    overrides = {key: value for key, bounds in _BOUNDS.items() if (value := given.whole(key, *bounds)) is not None}
    asked = given.whole("initial_workers", 0, MOST_WORKERS)
    if given.raw("url") is None:
        raise bad_request("Parameter url is required.")
    if given.flag("s3_sse_kms", False):
        raise bad_request("s3_sse_kms is for downloads, and only files in the model store can be registered")
    fingerprint, archive = await asyncio.to_thread(_read, manager.store.folder, url, first_paths)
    if not _NAME.fullmatch(name or archive.name) or (name or archive.name) in (".", ".."):
        raise bad_request(f"{quote(name or archive.name)} cannot be a model_name; use no slash or space")
    plan = manager.plan(_as_asked(archive, given.text("handler"), given.text("runtime")), name, **overrides)
    least, most = plan.settings[:2]
    if not least or (least, most) != (archive.config.get("minWorkers"), archive.config.get("maxWorkers")):
        least = most = default_workers if asked is None else asked
    elif asked not in (None, least):
        say(f"{archive.path}: initial_workers={asked} has no effect, since its own minWorkers is {least}.")
    return plan._replace(settings=plan.settings._replace(min_workers=least, max_workers=most)), fingerprint


def _read(store: Path, url: str, first_paths: Collection[Path]) -> tuple[Fingerprint | None, Archive]:
    """A link that leads out of the store is followed only if the server started with it."""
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
    try:
        fingerprint, archive = fingerprint_of(path), checked_archive(path)
    except ConfigError as error:
        raise Refusal(400, str(error), "InvalidModelException") from None
    if archive.is_workflow:
        raise bad_request(f"{quote(url)} is a workflow; load it with POST /v2/repository/models/NAME/load")
    return fingerprint, archive


def _as_asked(archive: Archive, handler: str, runtime: str) -> Archive:
    if handler.startswith(("/", "\\")) or ".." in handler or not handler.isprintable():
        raise bad_request(f"handler must be a file in the archive or a built-in one, not {quote(handler)}")
    if runtime and runtime not in _RUNTIMES:
        raise bad_request(f"runtime must be one of {', '.join(_RUNTIMES)}, not {quote(runtime)}")
    manifest = {**archive.manifest, "runtime": runtime} if runtime else archive.manifest
    return archive._replace(handler=handler or archive.handler, manifest=manifest)
