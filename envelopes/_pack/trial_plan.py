"""What `pack` tells the process that tries the model, and what it hears back."""

from __future__ import annotations

import base64
import json
from typing import Any, NamedTuple

from envelopes._client.input_files import InputFile


class TrialPlan(NamedTuple):
    folder: str
    name: str
    config: dict[str, Any]  # as the user gave it
    kind: str  # "handler", or the value of a `sources.Kind`
    details: dict[str, Any]  # the handler, the model's file and class, or a Hugging Face recipe
    verbose: bool
    samples: list[InputFile]

    @property
    def batch_size(self) -> int:
        return int(self.config.get("batchSize", 1))

    def to_json(self) -> str:
        samples = [{**sample._asdict(), "body": base64.b64encode(sample.body).decode()} for sample in self.samples]
        return json.dumps({**self._asdict(), "samples": samples}, skipkeys=True, default=str)

    @classmethod
    def from_json(cls, text: str) -> TrialPlan:
        fields = json.loads(text)
        samples = [InputFile(**{**one, "body": base64.b64decode(one["body"])}) for one in fields["samples"]]
        return cls(**{**fields, "samples": samples})


class Findings(NamedTuple):
    settings: dict[str, Any]  # for the `envelope:` section
    notes: list[str]
    ran_sample: bool
