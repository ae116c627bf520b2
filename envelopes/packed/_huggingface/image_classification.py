"""Classifies pictures."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from envelopes._tensors.datatypes import Array
from envelopes.packed._huggingface import pictures
from envelopes.packed._huggingface.labels import classified
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.task import Task

_PICTURES_PER_PASS = 32  # bounds memory, whatever the size of a request


class ImageClassifier(Task):
    auto_class = "AutoModelForImageClassification"
    input_names = ("image",)

    def prepare(self, folder: Path) -> None:
        self._processor = pictures.load_processor(folder)

    def pixels(self, picture: Any) -> Any:
        return self._processor(picture, return_tensors="pt")["pixel_values"]

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        elements = inputs["image"]
        logits = []
        for start in range(0, len(elements), _PICTURES_PER_PASS):
            # One at a time: a decoded photograph is hundreds of times the size of the model's input.
            pixels = [
                self.pixels(pictures.decoded("image", index, element))
                for index, element in enumerate(elements[start : start + _PICTURES_PER_PASS], start)
            ]
            for _, alike in groupby(pixels, key=torch.Tensor.size):  # a processor that does not crop keeps proportions
                batch = torch.cat(list(alike)).to(self.device, self.model.dtype)
                logits.append(self.model(batch).logits.float().cpu())
        return classified(torch.cat(logits), self.model.config)
