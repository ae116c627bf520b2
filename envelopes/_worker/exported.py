"""Loads a `torch.export` program onto any device, whichever one it was exported on.

torch writes the device into the program's graph, weights and example, and `torch.export.load` has no `map_location`:
an export of `cuda:0` fails to load with no GPU, and fills that one GPU from every worker. So a program that names
a device is first copied with the CPU in its place, and then moved like any other.
"""

from __future__ import annotations

import io
import re
import shutil
import tempfile
import zipfile
from typing import IO, Any

import torch

_ACCELERATOR = re.compile(rb'\{\s*"type":\s*"(?:cuda|mps|xpu|hpu|xla)"(?:,\s*"index":\s*(?:\d+|null))?\s*\}')
_CPU = b'{"type": "cpu", "index": null}'


def load_program(path: str, device: torch.device) -> Any:
    with zipfile.ZipFile(path) as original, tempfile.TemporaryFile() as copy:
        if any(_ACCELERATOR.search(original.read(name)) for name in original.namelist() if name.endswith(".json")):
            _copy_for_cpu(original, copy)
            copy.seek(0)
            program = torch.export.load(copy)
        else:
            program = torch.export.load(path)
    if device.type == "cpu":
        return program
    from torch.export.passes import move_to_device_pass  # `.to` misses the devices written into the graph

    return move_to_device_pass(program, device)


def _copy_for_cpu(original: zipfile.ZipFile, copy: IO[bytes]) -> None:
    with zipfile.ZipFile(copy, "w") as written:
        for name in original.namelist():
            with original.open(name) as source, written.open(name, "w", force_zip64=True) as target:
                if name.endswith(".json"):
                    target.write(_ACCELERATOR.sub(_CPU, source.read()))
                elif name.endswith(".pt"):  # the example; and before torch 2.9, the weights
                    target.write(_saved_for_cpu(source.read()))
                else:
                    shutil.copyfileobj(source, target)


def _saved_for_cpu(saved: bytes) -> bytes:
    if not saved:
        return saved
    file = io.BytesIO()
    # torch.export.load is about to unpickle these very bytes with no restriction.
    torch.save(torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False), file)
    return file.getvalue()
