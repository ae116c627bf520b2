"""`fixtures/embedder-0.1.0.mar` was packed by release 0.1.0, which gave these answers: never write either again.

Its model has a prompt, lower case, a `truncate_dim` of 5, and a `max_seq_length` above its tokenizer's limit.
"""

from pathlib import Path

import numpy as np
from models.tiny import needs_transformers_5
from packing.tools import loaded

TEXTS = ["  A fine film.\n", "Ada Lovelace lives in Oslo", "Ünï 🙂 " * 20]
EVERY_THIRD_NUMBER = [
    [0.164813, -0.305453, -0.176523, 0.111066, 0.324381, -0.029893],
    [0.225062, -0.335878, -0.232549, 0.103987, 0.199985, -0.016953],
    [0.178122, -0.366357, -0.176334, 0.106747, 0.230129, 0.042891],
]


@needs_transformers_5  # which wrote its tokenizer
def test_an_embedder_keeps_its_vectors():
    model = loaded(Path(__file__).parent / "fixtures" / "embedder-0.1.0.mar")
    np.testing.assert_allclose(model.infer({"text": TEXTS})["embedding"][:, ::3], EVERY_THIRD_NUMBER, atol=5e-6)
