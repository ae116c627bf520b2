"""Chooses a generator's next token at random, in a way that depends on nothing but the request."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.parameters import TaskParameters

PARAMETER_NAMES = ("temperature", "top_p", "top_k", "seed", "do_sample")

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature would overflow
_MAX_TEMPERATURE = 100


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    top_k: int  # 0 for all tokens
    seed: int | None

    @classmethod
    def asked_for(cls, parameters: TaskParameters) -> Sampling | None:
        """None stands for the likeliest token each time. The model's own preferences for sampling play no part."""
        temperature, top_p = parameters.number("temperature", 0, _MAX_TEMPERATURE), parameters.number("top_p", 0, 1)
        top_k = parameters.whole_number("top_k", -1, 2**31 - 1)  # vLLM's clients say "all" with -1
        seed = parameters.whole_number("seed", -(2**63), 2**64 - 1)
        do_sample = parameters.switch("do_sample")
        if do_sample is False or (temperature is not None and temperature < _GREEDY_BELOW):
            if do_sample and temperature is not None:
                raise RequestError("parameter do_sample is true, but a temperature of 0 leaves nothing to sample")
            return None
        if not do_sample and temperature is None and top_p is None and top_k is None:
            return None
        return cls(temperature or 1.0, 1.0 if top_p is None else top_p, max(top_k or 0, 0), seed)


class Sampler:
    """A logits processor that draws one token and rules out the rest, so that greedy decoding then takes it.

    transformers' own sampling draws from torch's one global generator, which any other request may advance meanwhile.
    This has a generator for one text. It is on the CPU, so a seed means the same numbers on any device.
    """

    def __init__(self, sampling: Sampling) -> None:
        import transformers

        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed)
        self._filters: list[Any] = [transformers.TemperatureLogitsWarper(sampling.temperature)]
        if sampling.top_k:
            self._filters.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(sampling.top_p))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for narrow in self._filters:
            scores = narrow(input_ids, scores)
        drawn = torch.multinomial(scores.softmax(1).cpu(), 1, generator=self._generator)
        return torch.full_like(scores, -torch.inf).scatter(1, drawn.to(scores.device), 0)
