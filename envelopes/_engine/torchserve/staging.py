"""A model's files, laid out for a TorchServe that is our child.

TorchServe holds one model for each name and version, so it cannot load a replacement beside the model that it
replaces. But its frontend reads the manifest and model-config.yaml only once, as the model is registered, and a worker
reads them again as it starts. So the frontend is shown a manifest of our making, with a version that is free and the
settings of the plan. The archive's own is put back before any worker starts, and handlers cannot tell.
"""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import yaml

from envelopes._archive import MANIFEST, archives_in
from envelopes._engine.plan import ModelPlan

_FRONTENDS_CONFIG = ".envelopes-frontend.yaml"
_NEVER_GIVE_UP_SECONDS = 2_000_000  # TorchServe counts the milliseconds in 32 bits


def stage_model(plan: ModelPlan, folder: Path) -> None:
    """Nothing is written to an archive that is unpacked already: `folder` gets links to its files."""
    source = plan.archive.unpack(folder, plan.copies_folder).folder
    if source != folder:
        (folder / MANIFEST).parent.mkdir(parents=True)
        shutil.copyfile(source / MANIFEST, folder / MANIFEST)
        for entry in source.iterdir():
            if not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)


@contextlib.contextmanager
def frontends_view(plan: ModelPlan, folder: Path, version: str) -> Iterator[None]:
    """In it the model has no workers, whatever its archive asks for."""
    archive, settings = plan.archive, plan.settings
    config = {
        **{key: value for key, value in archive.config.items() if key not in ("minWorkers", "maxWorkers")},
        "responseTimeout": settings.response_timeout,
        "startupTimeout": settings.startup_timeout,
        "jobQueueSize": settings.queue_size,
        "maxRetryTimeoutInSec": _NEVER_GIVE_UP_SECONDS,
    }
    model = {"modelName": plan.name, "modelVersion": version, "handler": archive.handler}
    manifest = {**archive.manifest, "model": {**archive.manifest["model"], **model, "configFile": _FRONTENDS_CONFIG}}
    own_manifest = (folder / MANIFEST).read_bytes()
    (folder / _FRONTENDS_CONFIG).write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / MANIFEST).unlink()  # a copy may be read-only
    (folder / MANIFEST).write_text(json.dumps(manifest))
    try:
        yield
    finally:
        (folder / MANIFEST).write_bytes(own_manifest)
        (folder / _FRONTENDS_CONFIG).unlink()


def stage_workflow(path: Path, store: Path) -> None:
    """A workflow names its nodes' archives, which lie beside it."""
    for archive in archives_in(path.parent):
        (store / archive.name).unlink(missing_ok=True)
        (store / archive.name).symlink_to(archive.absolute())
