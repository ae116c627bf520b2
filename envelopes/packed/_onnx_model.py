"""Serves an ONNX file, whose graph names its own tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from envelopes._tensors.datatypes import Array
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Outputs
from envelopes.packed._graph import Graph
from envelopes.packed._model import PackedModel, decoded


class OnnxModel(PackedModel):
    graph: Graph

    def load(self, context: Any) -> None:
        file = context.manifest["model"]["serializedFile"]
        self.graph = Graph(self.folder, {"file": file}, context.system_properties.get("gpu_id"))

    def predict(self, inputs: dict[str, Array]) -> Outputs[Any]:
        return self.by_rows(self._answer, inputs)

    def _answer(self, inputs: dict[str, Array]) -> Outputs[Any]:
        # onnxruntime would take bytes for the text of their repr.
        texts = {name: array for name, array in inputs.items() if array.dtype == object}
        feed = {name: np.array(decoded(name, array), object).reshape(array.shape) for name, array in texts.items()}
        outputs: Outputs[Any] = Outputs({})
        for name, result in self.graph.run({**inputs, **feed}).items():
            if type(result) is list and all(type(row) is dict for row in result):  # a classifier's ZipMap
                outputs[name] = json_tensor(name, result, (len(result),))
            elif result is not None:
                outputs[name] = result
        return outputs
