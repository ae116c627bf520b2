"""Classifies texts, or pairs of texts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface import zero_shot
from envelopes.packed._huggingface.labels import classified
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.passes import Passes
from envelopes.packed._huggingface.text_task import TextTask, paired


class TextClassifier(TextTask):
    auto_class = "AutoModelForSequenceClassification"

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self.passes = Passes(self.model, self.tokenizer, self.max_length)
        self.passes.choose_padding(self.logits)
        if zero_shot.entailment_class(self.model.config.id2label) is not None:
            self.parameter_names = zero_shot.PARAMETER_NAMES

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        names: list[str] = [name for name in ("text", "text_pair") if name in inputs]
        columns = {name: self.starts_of(inputs, name) for name in names}
        if zero_shot.is_asked_for(parameters):
            if "text_pair" in columns:
                raise RequestError("parameter candidate_labels needs a model that was packed without 'text_pair'")
            return zero_shot.answer(self, columns["text"], parameters)
        logits, counts = self.passes.run_texts(
            self.logits, *(paired(columns) if len(columns) > 1 else columns.values())
        )
        return {**classified(logits, self.model.config), PROMPT_TOKENS: counts}

    def logits(self, tokens: dict[str, torch.Tensor], mask: torch.Tensor) -> Any:
        return self.model(**tokens).logits
