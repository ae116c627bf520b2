"""Writes a model's outputs for a terminal, or to a file in the format of its extension."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from envelopes._codecs.csv_writer import write_csv
from envelopes._codecs.json_tensors import nested
from envelopes._core.errors import NotAcceptable
from envelopes._core.json_writer import write_json_with_nan
from envelopes._core.media import NPY_TYPES, NPZ
from envelopes._core.messages import OCTET_STREAM
from envelopes._core.tensor import Outputs, Tensor
from envelopes._dialects.model import Model
from envelopes._dialects.sagemaker_outputs import WRITERS


def as_json(outputs: Mapping[str, Tensor]) -> str:
    """One object, with a line for each output."""
    members = [
        f"  {json.dumps(name, ensure_ascii=False)}: {write_json_with_nan(nested(tensor)).decode()}"
        for name, tensor in outputs.items()
    ]
    return "{\n" + ",\n".join(members) + "\n}"


def file_content(outputs: Outputs[Tensor], path: Path) -> bytes:
    """A file of any other extension takes a lone BYTES element as it is, such as a text or an image."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".json":
            return f"{as_json(outputs)}\n".encode()
        if suffix == ".csv":
            return write_csv(outputs, with_header=len(outputs) > 1)
        return WRITERS[{".npy": NPY_TYPES[0], ".npz": NPZ}.get(suffix, OCTET_STREAM)](outputs, Model())
    except NotAcceptable as refusal:
        raise NotAcceptable(f"{path} cannot hold the answer: {refusal}; save it as .npz or .json") from None
