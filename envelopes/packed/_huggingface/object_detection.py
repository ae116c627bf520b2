"""Finds the objects in pictures, through transformers' pipeline."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envelopes._tensors.datatypes import Array
from envelopes._tensors.results import json_tensor
from envelopes.packed._huggingface import pictures
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.task import Task

_THRESHOLD = 0.5


class ObjectDetector(Task):
    auto_class = "AutoModelForObjectDetection"
    input_names = ("image",)
    parameter_names = ("threshold",)
    gains_from_sharing = False

    def prepare(self, folder: Path) -> None:
        import transformers

        processor = pictures.load_processor(folder)
        self._pipeline: Any = transformers.pipeline(
            "object-detection", self.model, image_processor=processor, device=self.device
        )

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        threshold = parameters.number("threshold", 0, 1)
        threshold = _THRESHOLD if threshold is None else threshold
        # One at a time: pictures in one pass are padded to one size, which moves their boxes.
        found = [
            self._pipeline(pictures.decoded("image", index, element), threshold=threshold)
            for index, element in enumerate(inputs["image"])
        ]
        return {"objects": json_tensor("objects", found, (len(found),))}
