"""The outputs of a classifier, of texts or of pictures."""

from __future__ import annotations

from typing import Any

import torch


def classified(logits: torch.Tensor, config: Any) -> dict[str, Any]:
    if config.problem_type == "regression":
        scores = logits
    elif config.problem_type == "multi_label_classification" or logits.shape[1] == 1:
        scores = logits.sigmoid()
    else:
        scores = logits.softmax(1)
    best, classes = scores.max(1)
    return {"label": [str(config.id2label[index]) for index in classes.tolist()], "score": best, "logits": logits}
