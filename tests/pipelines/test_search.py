"""The manual's example of a pipeline, packed and served with its real models."""

import numpy as np
import pytest
from packing.tools import fails, succeeds
from support.gateway import gateway

from envelopes import Client
from handlers import search

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.mark.huggingface
def test_search_finds_and_ranks_as_the_libraries_do(tmp_path):
    from sentence_transformers import CrossEncoder

    store = ("--model-store", tmp_path)
    assert "the part 'embedder': it is not in" in fails("pack", search.__file__, *store)
    for name, model in (("embedder", EMBEDDER), ("reranker", RERANKER)):
        succeeds("pack", model, "--name", name, "--optimize", "off", *store)
    succeeds("pack", search.__file__, *store)
    queries = ["what makes the sea rise and fall?", "how do insects communicate?"]
    with gateway(tmp_path) as server:
        found = Client(server.url).infer("search", {"query": queries})
    assert [best.decode() for best in found["document"][:, 0]] == [search.DOCUMENTS[1], search.DOCUMENTS[5]]
    pairs = [(query, one.decode()) for query, documents in zip(queries, found["document"]) for one in documents]
    logits = CrossEncoder(RERANKER).predict(pairs)
    np.testing.assert_allclose(found["score"].ravel(), 1 / (1 + np.exp(-logits)), atol=1e-4)
