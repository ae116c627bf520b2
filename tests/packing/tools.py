"""Runs the `envelopes` command as a user does, and loads what it packed."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from support.rig import SCRIPTS

from envelopes._archive.reading import read_archive
from envelopes._archive.unpacking import unpack
from envelopes._worker.hosting import host_archive
from envelopes.testing import LocalModel


def envelopes(*arguments, cwd=None, stdin=None, environment=None):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **(environment or {})}
    command = [SCRIPTS / "envelopes", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=variables, input=stdin, capture_output=True, encoding="utf-8")


def succeeds(*arguments, **options):
    result = envelopes(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*arguments, **options):
    """The one line that the command printed."""
    result = envelopes(*arguments, **options)
    assert result.returncode == 1, result.stdout + result.stderr
    (line,) = result.stderr.splitlines()
    return line


def export(module, path, args, kwargs=None, dynamic=None):
    torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=dynamic), path)


def tensors_of(path):
    schema = read_archive(path).schema
    return [
        {spec.name: (spec.datatype, list(spec.shape)) for spec in specs} for specs in (schema.inputs, schema.outputs)
    ]


def loaded(path, folder=None):
    """An archive in this process, by TorchServe's loader."""
    folder = Path(folder or f"{path}-unpacked").absolute()
    archive, before, home = read_archive(Path(path)), set(sys.modules), os.getcwd()
    model = LocalModel.__new__(LocalModel)
    model._batch_size = archive.config.get("batchSize", 8)
    os.chdir(unpack(Path(path), folder))
    sys.path.insert(0, str(folder))
    try:
        model._host = host_archive(folder, archive.name, archive.handler, gpu_id=None, batch_size=model._batch_size)
    finally:
        os.chdir(home)
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            if str(folder) in repr(vars(sys.modules[name]).get("__spec__")):
                del sys.modules[name]
    return model
