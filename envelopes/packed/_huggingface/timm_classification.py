"""Classifies pictures with a timm model. transformers wraps it, with timm's own preprocessing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from envelopes.packed._huggingface.image_classification import ImageClassifier


class TimmClassifier(ImageClassifier):
    def model_config(self, folder: Path) -> Any:
        """Mends what transformers misreads in the files of a fine-tuned model."""
        config = super().model_config(folder)
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)  # it would be passed twice
        names = json.loads((folder / "config.json").read_bytes()).get("label_names")
        if isinstance(names, dict):  # its keys would be taken for the names
            config.id2label = {index: names.get(str(index), f"LABEL_{index}") for index in range(config.num_labels)}
        return config

    def pixels(self, picture: Any) -> Any:
        is_grey = self.model.config.pretrained_cfg.get("input_size", [3])[0] == 1
        return super().pixels(picture.convert("L") if is_grey else picture)
