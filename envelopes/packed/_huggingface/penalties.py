"""Makes a generator less likely to repeat itself."""

from __future__ import annotations

from typing import NamedTuple

import torch

from envelopes.packed._huggingface.parameters import TaskParameters

PARAMETER_NAMES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class Penalties(NamedTuple):
    repetition: float | None  # transformers' own, which counts the prompt too. None leaves the model's in force.
    frequency: float  # OpenAI's: taken off a token's logit for each time that the answer already holds it
    presence: float  # OpenAI's: taken off once, if the answer holds it at all

    @classmethod
    def asked_for(cls, parameters: TaskParameters) -> Penalties:
        frequency, presence = (parameters.number(name, -2, 2) or 0 for name in PARAMETER_NAMES[1:])
        return cls(parameters.number("repetition_penalty", 0.01, 100), frequency, presence)

    def applied(self, answer_ids: list[int], scores: torch.Tensor) -> torch.Tensor:
        if not answer_ids or not (self.frequency or self.presence):
            return scores
        counts = torch.bincount(torch.tensor(answer_ids, device=scores.device), minlength=scores.shape[1])
        return scores - self.frequency * counts - self.presence * (counts > 0)
