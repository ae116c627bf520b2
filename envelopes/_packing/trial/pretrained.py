"""Tries a Hugging Face model on a text or an image."""

from __future__ import annotations

import io
import os
from pathlib import Path

from envelopes._core.tensor import Tensor
from envelopes._packing.trial.samples import conforming, observed, sample_calls
from envelopes._packing.trial.workbench import Call, Workbench
from envelopes._schema.schema import Schema, assemble
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec

_MEDIA_TYPES = {"image": "image/jpeg", "text": "text/plain"}
_TEXT = "The weather is fine today."


def try_out(bench: Workbench) -> Schema:
    os.environ["HF_HUB_OFFLINE"] = "1"  # so an archive that needs the hub fails now
    recipe, files = bench.plan.details, bench.plan.samples
    task = recipe["kind"]
    names = ["image" if task == "image-classification" else "text"]
    if task == "text-classification" and any(b"text_pair" in file.body or file.name == "text_pair" for file in files):
        names.append("text_pair")
    specs = tuple(TensorSpec(name, "BYTES", (-1,)) for name in names)
    takes = Signature(specs, _MEDIA_TYPES.get(names[-1]))
    calls = conforming(sample_calls(files, takes), takes) or [_default_call(task, bench.folder)]
    bench.load_packed(recipe)
    answers = [bench.run(call) for call in calls]
    return assemble(takes, Signature(observed(answers, batched=answers[0])), calls[0])


def _default_call(task: str, folder: Path) -> Call:
    if task == "image-classification":
        from PIL import Image

        file = io.BytesIO()
        Image.new("RGB", (8, 8), "gray").save(file, "PNG")
        return {"image": Tensor("image", file.getvalue())}
    if task == "fill-mask":
        from transformers import AutoTokenizer

        return {"text": Tensor("text", _TEXT.replace("fine", AutoTokenizer.from_pretrained(folder).mask_token))}
    return {"text": Tensor("text", _TEXT)}
