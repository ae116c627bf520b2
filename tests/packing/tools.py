"""Runs the `envelopes` command as a user does, and loads what it packed."""

import os
import subprocess
from pathlib import Path

import torch
from support.rig import SCRIPTS

from envelopes._archive import read_archive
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


def loaded(path):
    """With room for a batch, as a server may give an archive that sets no batch size."""
    return LocalModel.load(path, batch_size=read_archive(Path(path)).config.get("batchSize", 8))
