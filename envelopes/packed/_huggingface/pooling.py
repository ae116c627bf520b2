"""The ways in which sentence-transformers makes one vector of a text's token vectors."""

from __future__ import annotations

from typing import Callable

import torch

# Takes vectors of [texts, tokens, width], and ranks of [texts, tokens, 1]. A token's rank is its place in its own text,
# from 1, or 0 if it is to be left out, as padding is.
Pooling = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _weighted_mean(vectors: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (vectors * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _at(vectors: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return vectors.take_along_dim(positions.unsqueeze(1), 1).squeeze(1)


POOLINGS: dict[str, Pooling] = {
    "cls": lambda vectors, ranks: _at(vectors, ranks.sign().argmax(1)),
    "max": lambda vectors, ranks: vectors.masked_fill(ranks == 0, -1e9).amax(1),
    "mean": lambda vectors, ranks: _weighted_mean(vectors, ranks.sign()),
    "mean_sqrt_len_tokens": lambda vectors, ranks: _weighted_mean(vectors, ranks.sign()) * ranks.sign().sum(1).sqrt(),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda vectors, ranks: _at(vectors * ranks.sign(), ranks.argmax(1)),
}
