"""Copies the files in which an ONNX model keeps its weights, as torch's exporter does by default."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from envelopes._pack.errors import PackError
from envelopes._pack.stage import Stage


def add_external_data(model: Path, stage: Stage) -> None:
    if importlib.util.find_spec("onnx") is None:
        return  # a handler of the user's does not need the extra, and takes such files from --extra-files
    for location in sorted(set(_locations(read_model(model)))):
        name = PurePosixPath(location.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise PackError(f"{model} keeps weights outside its folder, in {location!r}; save them beside it")
        if not (model.parent / name).is_file():
            raise PackError(f"{model} keeps weights in {location!r}, which is missing; put that file beside it")
        stage.add(model.parent / name, str(name))


def read_model(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise PackError(f"{path} is damaged or cut short; save or copy it again") from None


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie in initializers and attributes, of the graph and of its subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
