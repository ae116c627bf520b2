"""Proposes words for the mask in a text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.encoder import CUTTING_PARAMETERS, Encoder
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._model import decoded

_PROPOSALS = 5
_MAX_PROPOSALS = 100


class MaskFiller(Encoder):
    auto_class = "AutoModelForMaskedLM"
    network_outputs = ("logits",)
    parameter_names = ("top_k", *CUTTING_PARAMETERS)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self.choose_padding(self._logits_at_mask, self.tokenizer.mask_token)

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        count = parameters.whole_number("top_k", 1, min(_MAX_PROPOSALS, len(self.tokenizer))) or _PROPOSALS

        def best(tokens: dict[str, torch.Tensor], mask: Array) -> torch.Tensor:
            scores, ids = self._logits_at_mask(tokens, mask).float().softmax(1).topk(count)
            return torch.stack([scores, ids.float()], 1)

        found, _ = self.run_texts(best, [decoded("text", inputs["text"])], self.reading(parameters))
        scores, ids = found.swapaxes(0, 1)
        words = [[self.tokenizer.decode([id]).strip() for id in row] for row in ids.astype(int).tolist()]
        return {"token": words, "score": scores}

    def _logits_at_mask(self, tokens: dict[str, torch.Tensor], mask: Array) -> Any:
        is_masked = tokens["input_ids"] == self.tokenizer.mask_token_id
        if (is_masked.sum(1) != 1).any():
            raise RequestError(
                f"each text must hold {self.tokenizer.mask_token} once, within its first {self.max_length} tokens"
            )
        return self.network(tokens)["logits"][is_masked]
