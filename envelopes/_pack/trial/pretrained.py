"""Tries a Hugging Face model on a text, a picture or a recording."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path

from envelopes._pack.trial.samples import conforming, observed, sample_calls
from envelopes._pack.trial.workbench import Call, Workbench
from envelopes._schema.made_up import GREY_PICTURE, TEXT, silence
from envelopes._schema.schema import Schema, assemble
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.tensor import Tensor
from envelopes.packed._huggingface import TASKS

_MEDIA_TYPES: dict[tuple[str, ...], str] = {("image",): "image/jpeg", ("audio",): "audio/wav", ("text",): "text/plain"}
_QUESTION = "How is the weather?"
_MAY_BE_A_RERANKER = (
    "It scores single texts. If it is a reranker, pack it with a --sample-input that has a text and a text_pair."
)


def try_out(bench: Workbench) -> Schema:
    os.environ["HF_HUB_OFFLINE"] = "1"  # so an archive that needs the hub fails now
    recipe, files = bench.plan.details, bench.plan.samples
    kind, config = recipe["kind"], json.loads((bench.folder / "config.json").read_bytes())
    names = TASKS[kind].input_names
    if kind == "text-classification":
        if any(b"text_pair" in file.body or file.name == "text_pair" for file in files):
            names = ("text", "text_pair")
        elif not files and len(config.get("id2label") or ()) == 1:
            bench.notes.append(_MAY_BE_A_RERANKER)
    if not TASKS[kind].gains_from_sharing:
        bench.settings["share_calls"] = False
    takes = Signature(tuple(TensorSpec(name, "BYTES", (-1,)) for name in names), _MEDIA_TYPES.get(names))
    if not names:  # it takes either
        names, takes = (
            ("text",),
            Signature(optional=tuple(TensorSpec(one, "BYTES", (-1,)) for one in ("text", "image"))),
        )
    calls = conforming(sample_calls(files, takes), takes) or [_default_call(kind, names, bench.folder)]
    _load(bench)
    answers = [bench.run(call) for call in calls]
    return assemble(takes, Signature(observed(answers, batched=answers[0])), calls[0])


def _load(bench: Workbench) -> None:
    """A task checks the model as it loads, as for padding. What it warns a server of, `pack` tells its user."""
    warnings = BufferingHandler(capacity=100)
    logging.getLogger("envelopes.packed").addHandler(warnings)
    bench.load_packed(bench.plan.details)
    bench.notes += [record.getMessage() for record in warnings.buffer]


def _default_call(kind: str, names: tuple[str, ...], folder: Path) -> Call:
    values: Sequence[str | bytes] = [_QUESTION, TEXT][-len(names) :]
    if names == ("image",):
        values = [GREY_PICTURE]
    elif names == ("audio",):
        values = [silence()]
    elif kind == "fill-mask":
        from transformers import AutoTokenizer

        values = [TEXT.replace("fine", AutoTokenizer.from_pretrained(folder).mask_token)]
    return {name: Tensor(name, value) for name, value in zip(names, values)}
