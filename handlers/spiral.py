"""A tensor handler: which of a spiral's three arms is each point on?"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from envelopes import RequestError, Schema, TensorHandler


class SpiralHandler(TensorHandler):
    schema = Schema.from_samples(
        {"points": np.zeros((1, 2), "float32")},
        {"arm": np.zeros(1, "int64"), "probabilities": np.zeros((1, 3), "float32")},
    )

    def predict(self, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        if not np.isfinite(inputs["points"]).all():
            raise RequestError("points must be finite")
        with torch.inference_mode():
            probabilities = self.model(torch.from_numpy(inputs["points"]).to(self.device)).softmax(dim=1)
        return {"arm": probabilities.argmax(dim=1), "probabilities": probabilities}
