"""The ways in which sentence-transformers makes one vector of a text's token vectors. Padding is on the right."""

from __future__ import annotations

from typing import Callable

import torch


def _weighted_mean(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _last_token(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return tokens[torch.arange(len(tokens)), mask.sum((1, 2)).long() - 1]


# Each takes [texts, tokens, width], and a mask of [texts, tokens, 1]. Several are joined in this order.
POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda tokens, mask: tokens[:, 0],
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": _last_token,
}
