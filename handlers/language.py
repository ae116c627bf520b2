"""A row handler: an ordinary TorchServe handler that knows nothing of envelopes."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from ts.torch_handler.base_handler import BaseHandler

LANGUAGES = ("English", "French", "German")
FEATURES = 2048


def letter_pairs(text: str) -> torch.Tensor:
    """How often each pair of letters occurs, hashed into a vector of length one."""
    padded = f" {text.lower()} "
    buckets = [zlib.crc32(padded[start : start + 2].encode()) % FEATURES for start in range(len(padded) - 1)]
    counts = torch.bincount(torch.tensor(buckets), minlength=FEATURES).float()
    return torch.nn.functional.normalize(counts, dim=0)


class LanguageHandler(BaseHandler):  # type: ignore[misc]
    def preprocess(self, data: list[dict[str, Any]]) -> torch.Tensor:
        texts = [row.get("data") or row.get("body") or "" for row in data]
        return torch.stack([letter_pairs(text if isinstance(text, str) else text.decode()) for text in texts])

    def postprocess(self, data: torch.Tensor) -> list[str]:
        return [LANGUAGES[index] for index in data.argmax(dim=1).tolist()]
