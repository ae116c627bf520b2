"""Runs texts of different lengths through a model together, with the answers that each would get alone.

Texts that share a pass are padded to one length, and the attention mask is meant to hide the padding. In many
architectures it does not. BERT numbers positions from the left, so it needs its padding on the right. XLNet classifies
by the last position, so it needs it on the left. ConvBERT, Funnel and FNet mix neighbouring positions whatever the mask
says. A tokenizer's own `padding_side` is no guide either, as it is often left over from training. So the model is tried
when it loads: each side in turn, against the same texts alone. If neither side gives those answers, every text gets its
own pass.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import numpy as np
import torch

from envelopes._tensors.errors import RequestError

# For each input of the model, such as input_ids, one list of numbers for each text.
Encoded = Mapping[str, Sequence[Sequence[int]]]
# Takes the model's inputs and a mask that is false for padding. Gives one row for each text.
Forward = Callable[[dict[str, torch.Tensor], torch.Tensor], torch.Tensor]

logger = logging.getLogger(__name__)

_TEXTS_PER_ENCODING = 1024  # bounds the tokenizer's memory, whatever the size of a request
# The most tokens in a pass, and the most padding that is cheaper than starting another. A CPU pays for each token, and
# slows down once a pass outgrows its cache. A GPU pays mostly for each pass.
_CPU_BUDGET, _GPU_BUDGET = (1024, 32), (16384, 4096)
# Relative to the largest value. A batched kernel sums in another order, which is all the difference that is allowed.
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FULL_PRECISION_TOLERANCE = 2e-5
_PROBE_WORDS = "A ferry leaves the old harbour at noon , and 42 people wait for it .".split()  # noqa: SIM905
_PROBE_LENGTHS = (1, 2, 7, 70)


class Passes:
    def __init__(self, model: Any, tokenizer: Any, max_length: int) -> None:
        self._model, self._tokenizer, self._max_length = model, tokenizer, max_length
        self._side: str | None = None

    def choose_padding(self, forward: Forward, first_word: str = "The") -> None:
        texts = [" ".join([first_word, *(_PROBE_WORDS * 5)[:length]]) for length in _PROBE_LENGTHS]
        encoded = self._tokenizer(texts, truncation=True, max_length=self._max_length)
        tolerance = _TOLERANCES.get(self._model.dtype, _FULL_PRECISION_TOLERANCE)
        with torch.inference_mode():
            alone = torch.cat([self._pass(forward, encoded, [row], None) for row in range(len(texts))])
            for side in ("right", "left") if self._tokenizer.pad_token_id is not None else ():
                try:
                    together = self._pass(forward, encoded, range(len(texts)), side)
                except ValueError:  # a classifier on a decoder takes no batch unless its configuration has a pad token
                    break
                if (together - alone).abs().max() <= tolerance * alone.abs().max():
                    self._side = side
                    return
        logger.warning("Each text runs through this model by itself, because padding would change its answers.")

    def run_texts(
        self, forward: Forward, *columns: Sequence[str], truncation: str = "longest_first"
    ) -> tuple[torch.Tensor, list[int]]:
        """One row for each text, or pair of texts, and the number of tokens that the model read of each."""
        results = []
        counts: list[int] = []
        for start in range(0, len(columns[0]), _TEXTS_PER_ENCODING):
            parts = [column[start : start + _TEXTS_PER_ENCODING] for column in columns]
            encoded = self._tokenizer(*parts, truncation=truncation, max_length=self._max_length)
            counts += map(len, encoded["input_ids"])
            if not all(encoded["input_ids"]):
                raise RequestError("input 'text' holds a text with no tokens")
            results.append(self.run(forward, encoded))
        return torch.cat(results), counts

    def run(self, forward: Forward, encoded: Encoded) -> torch.Tensor:
        groups = list(self._groups([len(ids) for ids in encoded["input_ids"]]))
        results = torch.cat([self._pass(forward, encoded, rows, self._side) for rows in groups])
        return results[torch.tensor([row for rows in groups for row in rows]).argsort()]

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """The rows of each pass. Texts of like length go together, the longest first."""
        most_tokens, most_padding = _CPU_BUDGET if self._model.device.type == "cpu" else _GPU_BUDGET
        rows: list[int] = []
        padding = 0
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if rows:
                width = lengths[rows[0]]
                padding += width - lengths[row]
                if not self._side or padding > most_padding or width * (len(rows) + 1) > most_tokens:
                    yield rows
                    rows, padding = [], 0
            rows.append(row)
        yield rows

    def _pass(self, forward: Forward, encoded: Encoded, rows: Sequence[int], side: str | None) -> torch.Tensor:
        lengths = np.array([len(encoded["input_ids"][row]) for row in rows])
        positions = np.arange(lengths.max())
        mask = (positions[::-1] if side == "left" else positions) < lengths[:, None]
        fillers = {"input_ids": self._tokenizer.pad_token_id, "token_type_ids": self._tokenizer.pad_token_type_id}
        device, tokens = self._model.device, {}
        for name, column in encoded.items():
            padded = np.full(mask.shape, fillers.get(name) or 0, np.int64)
            padded[mask] = [value for row in rows for value in column[row]]
            tokens[name] = torch.from_numpy(padded).to(device)
        return forward(tokens, torch.from_numpy(mask).to(device)).float().cpu()
