"""Generates text as a stream, which the worker joins for a caller who takes none.

Each text runs by itself, so that its answer depends on no other.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, Callable, NamedTuple

import torch

from envelopes._protocols.notes import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface import chat, penalties, sampling
from envelopes.packed._huggingface.continuation import Continuation
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.penalties import Penalties
from envelopes.packed._huggingface.sampling import Sampler, Sampling
from envelopes.packed._huggingface.text_task import TextTask

_NEW_TOKENS, _NEW_CHAT_TOKENS = 64, 512  # where a request does not say
_LEAST_TOKEN_LIMIT = 1024  # a request may ask for this many, even of a model with a shorter context
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256
# A model's generation_config.json may ask for beams or another search. Each token is chosen once here, and for good.
_ONE_TOKEN_AT_A_TIME = {
    **{"do_sample": False, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1},
    **dict.fromkeys(("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "max_time", "stop_strings")),
}
# It may also set these rules, which a request cannot set, but may switch off with 0 under any of these names.
_SAVED_RULES = {
    **dict.fromkeys(("min_length", "min_new_tokens", "min_tokens"), ("min_length", "min_new_tokens")),
    "no_repeat_ngram_size": ("no_repeat_ngram_size",),
}


class _Prompt(NamedTuple):
    ids: list[int]
    most_new_tokens: int
    sampling: Sampling | None
    penalties: Penalties
    rules_off: list[str]
    continuation: Continuation


class TextGenerator(TextTask):
    auto_class = "AutoModelForCausalLM"
    parameter_names = (
        *("max_tokens", "max_new_tokens", "stop", "add_special_tokens"),
        *sampling.PARAMETER_NAMES,
        *penalties.PARAMETER_NAMES,
    )
    gains_from_sharing = False

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> str:
        return chat.prompt_for(self.tokenizer, messages, self.max_length)

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> Iterator[dict[str, Any]]:
        return self._streamed(self._prompts(inputs, parameters))  # every prompt is checked before the first piece

    def _prompts(self, inputs: dict[str, Array], parameters: TaskParameters) -> list[_Prompt]:
        is_chat = parameters.switch("add_special_tokens") is False  # a chat template has written them already
        wanted = self._wanted_tokens(parameters) or (_NEW_CHAT_TOKENS if is_chat else _NEW_TOKENS)
        rules_off = [rule for name, rules in _SAVED_RULES.items() if name in parameters for rule in rules]
        how = Sampling.asked_for(parameters), Penalties.asked_for(parameters), rules_off
        stops = parameters.texts("stop", _MAX_STOPS, _MAX_STOP_CHARACTERS)
        prompts = []
        for index, text in enumerate(self.starts_of(inputs, "text")):
            ids = self.tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
            if not 0 < len(ids) < self.max_length:
                raise RequestError(
                    f"input 'text': element {index} has {'too many' if ids else 'no'} tokens; "
                    f"the model's context takes a prompt of 1 to {self.max_length - 1}"
                )
            room = self.max_length - (0 if self.model.config.is_encoder_decoder else len(ids))
            prompts.append(_Prompt(ids, min(wanted, room), *how, Continuation(self.tokenizer, stops)))
        return prompts

    def _wanted_tokens(self, parameters: TaskParameters) -> int | None:
        """transformers and OpenAI have different names for it."""
        most = max(self.max_length, _LEAST_TOKEN_LIMIT)
        given = {parameters.whole_number(name, 1, most) for name in ("max_new_tokens", "max_tokens")} - {None}
        if len(given) > 1:
            raise RequestError("the parameters max_new_tokens and max_tokens differ; give one of them")
        return given.pop() if given else None

    def _generate(self, prompt: _Prompt, after_token: Callable[[], bool]) -> None:
        """Fills the prompt's continuation, for as long as `after_token` says to go on."""
        import transformers

        continuation, has_ended = prompt.continuation, False

        def ends(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            nonlocal has_ended
            if not has_ended:  # on some devices transformers runs a step ahead of its stopping criteria
                continuation.add(int(input_ids[0, -1]))
                has_ended = continuation.met_stop or continuation.ids[-1] in self._end_ids() or not after_token()
            return torch.tensor([has_ended], device=input_ids.device)

        def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores = prompt.penalties.applied(continuation.ids, scores)
            return sampler(input_ids, scores) if sampler else scores

        sampler = Sampler(prompt.sampling) if prompt.sampling else None
        repetition = {"repetition_penalty": prompt.penalties.repetition} if prompt.penalties.repetition else {}
        ids = torch.tensor([prompt.ids], device=self.device)
        with torch.inference_mode():
            self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=prompt.most_new_tokens,
                max_length=None,  # or a model that has one logs a warning for each request
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([ends]),
                **_ONE_TOKEN_AT_A_TIME,
                **repetition,
                **dict.fromkeys(prompt.rules_off, 0),
            )
        continuation.finish()

    def _streamed(self, prompts: list[_Prompt]) -> Iterator[dict[str, Any]]:
        """The texts in turn. Each piece has a row for every text, so that a piece's place says whose it is."""
        for row, prompt in enumerate(prompts):
            with closing(self._pieces(prompt)) as pieces:
                for piece in pieces:
                    yield {"generated_text": [piece if other == row else "" for other in range(len(prompts))]}
        rests = [prompt.continuation.take_piece(is_last=True) for prompt in prompts]
        yield {"generated_text": rests, **self._notes(prompts)}

    def _pieces(self, prompt: _Prompt) -> Generator[str, None, None]:
        """`generate` cannot be paused, so it runs in a thread, which stops at its next token when this is closed."""
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # holds one answer at most
        is_closed = threading.Event()

        def pass_on() -> bool:
            if piece := prompt.continuation.take_piece(is_last=False):
                pieces.put(piece)
            return not is_closed.is_set()

        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._generate, prompt, pass_on)
            work.add_done_callback(lambda _: pieces.put(None))
            try:
                yield from iter(pieces.get, None)
            finally:
                is_closed.set()
            work.result()

    def _notes(self, prompts: list[_Prompt]) -> dict[str, Any]:
        return {
            PROMPT_TOKENS: [len(prompt.ids) for prompt in prompts],
            COMPLETION_TOKENS: [len(prompt.continuation.ids) for prompt in prompts],
            FINISH_REASON: [self._finish_reason(prompt) for prompt in prompts],
        }

    def _finish_reason(self, prompt: _Prompt) -> str:
        ids = prompt.continuation.ids
        # BART and its kin are made to write their end token when they run out of room.
        is_forced = self.model.generation_config.forced_eos_token_id is not None and len(ids) == prompt.most_new_tokens
        return "stop" if prompt.continuation.met_stop or (ids[-1] in self._end_ids() and not is_forced) else "length"

    def _end_ids(self) -> list[int]:
        ids = self.model.generation_config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())


class TextTransformer(TextGenerator):
    auto_class = "AutoModelForSeq2SeqLM"
