"""A pipeline: finds the documents nearest to a query with an embedder, and orders those with a reranker."""

from typing import Any

import numpy as np

from envelopes import Model, Schema, TensorHandler

DOCUMENTS = [
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "The tides are caused by the pull of the Moon and the Sun.",
    "A bicycle's gears trade the force on the pedals for speed.",
    "Leaves turn red in autumn as their chlorophyll breaks down.",
    "Thunder is the sound of air that lightning has heated.",
    "Bees tell each other where flowers are by dancing.",
    "Salt lowers the temperature at which water freezes.",
    "The Moon shows one side to us because it turns once in each orbit.",
]
CANDIDATES = 3


class Search(TensorHandler):
    embedder = Model("embedder")
    reranker = Model("reranker")
    schema = Schema.from_samples({"query": ["why is there high and low water at the coast?"]})

    def initialize(self, context: Any) -> None:
        self.documents = np.array(DOCUMENTS, object)
        self.vectors = self.embedder.infer({"text": self.documents})["embedding"]

    def predict(self, inputs: dict[str, Any]) -> dict[str, Any]:
        queries = inputs["query"]
        similarities = self.embedder.infer({"text": queries})["embedding"] @ self.vectors.T
        candidates = self.documents[np.argsort(-similarities)[:, :CANDIDATES]]
        pairs = {"text": np.repeat(queries, CANDIDATES), "text_pair": candidates.ravel()}
        scores = self.reranker.infer(pairs)["score"].reshape(candidates.shape)
        order = np.argsort(-scores)
        return {"document": np.take_along_axis(candidates, order, 1), "score": np.take_along_axis(scores, order, 1)}
