"""Finds the entities in texts, through transformers' pipeline. A long text is covered in windows that overlap."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.results import json_tensor
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.text_task import TextTask, whole_texts

_STRATEGIES = ("simple", "first", "average", "max")


class TokenClassifier(TextTask):
    auto_class = "AutoModelForTokenClassification"
    network_outputs = ("logits",)
    parameter_names = ("aggregation_strategy",)
    gains_from_sharing = False
    _rows_are_independent = True

    def prepare(self, folder: Path) -> None:
        import transformers

        super().prepare(folder)
        tokenizer = self.tokenizer
        tokenizer.model_max_length = self.max_length  # the pipeline's windows are of this length
        # The pipeline pads a text's last window. Texts never share a pass, so that depends on no neighbour.
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        # Only a fast tokenizer tells where in the text a token lies, which joining the windows takes.
        windows: dict[str, Any] = {"stride": self.max_length // 4} if tokenizer.is_fast else {}
        front = copy.copy(self.model)
        front.forward = lambda **tokens: self.network(tokens)
        self._pipeline: Any = transformers.pipeline(
            "token-classification", front, tokenizer=tokenizer, device=self.device, **windows
        )

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        strategy = parameters.text("aggregation_strategy", 100) or "simple"
        known = _STRATEGIES if self.tokenizer.is_fast else _STRATEGIES[:1]
        if strategy not in known:
            raise RequestError(
                f"parameter aggregation_strategy must be one of {', '.join(known)}, not {quote(strategy)}"
            )
        texts = whole_texts(inputs, "text")
        if not self.tokenizer.is_fast and max(map(len, self.tokenizer(texts)["input_ids"])) > self.max_length:
            raise RequestError(f"input 'text' holds a text of more than {self.max_length} tokens; send it in parts")
        found: list[Any] = [
            self._pipeline(text, aggregation_strategy=strategy) if self._has_tokens(text) else []
            for (text,) in self.in_slices(texts, 1)
        ]
        return {"entities": json_tensor("entities", found, (len(found),))}

    def _has_tokens(self, text: str) -> bool:
        return bool(text.strip() and self.tokenizer.tokenize(self.shortened(text)))
