"""Scores documents for a query."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envelopes._tensors.datatypes import Array
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.sentence_files import check_cross_encoder
from envelopes.packed._huggingface.text_classification import TextClassifier


class Reranker(TextClassifier):
    """A cross-encoder is a classifier of pairs with one label."""

    input_names = ("text", "text_pair")

    def prepare(self, folder: Path) -> None:
        check_cross_encoder(folder)
        super().prepare(folder)

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        """Training marks many of them as regressions, but a relevance is from 0 to 1 whatever the loss was."""
        outputs = super().answer(inputs, parameters)
        return {**outputs, "score": outputs["logits"][:, 0].sigmoid()}
