"""Generates text as a stream, which the worker joins for a caller who takes none.

Each text runs by itself, so that its answer depends on no other.
"""

from __future__ import annotations

import json
import queue
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch

from envelopes._protocols.notes import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._huggingface import generation_settings
from envelopes.packed._huggingface.continuation import Continuation
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.text_task import TextTask

_NEW_TOKENS = 256  # transformers' pipeline's, where neither the request nor the model says
_LONGEST_WITHOUT_POSITIONS = 8192  # attention's memory grows as the square of this
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256
_PENALTIES = ("frequency_penalty", "presence_penalty")
# What OpenAI, vLLM, TGI and TensorRT-LLM call the same things.
_SYNONYMS = {
    **{"max_new_tokens": "max_tokens", "min_tokens": "min_new_tokens", "stop_sequences": "stop", "stop_words": "stop"},
    **{"random_seed": "seed", "beam_width": "num_beams"},
}
# Their clients send these by habit, empty or false.
_SENT_EMPTY = (
    *("stop", "stop_words", "stop_sequences", "bad_words", "stop_token_ids", "logit_bias"),
    *("stream", "watermark", "decoder_input_details", "top_n_tokens"),
)


@dataclass
class _Prompt:
    ids: list[int]
    arguments: dict[str, Any]  # for `generate`
    seed: int | None
    penalties: list[float]
    new_continuation: Callable[[], Continuation]
    is_complete: bool = False  # the model ended the answer, or a stop string did

    def __post_init__(self) -> None:
        self.continuation = self.new_continuation()


class TextGenerator(TextTask):
    auto_class = "AutoModelForCausalLM"
    parameter_names = ("max_tokens", "stop", "add_special_tokens", *_PENALTIES, *generation_settings.PARAMETER_NAMES)
    gains_from_sharing = False

    def prepare(self, folder: Path) -> None:
        import transformers

        super().prepare(folder)
        self._settings = saved = generation_settings.followed(self, generation_settings.OF_TEXT)
        if any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema")):
            self.saved.refuse("a tokenizer that parses the model's answers (response_template)")
        self._end_ids = [saved.eos_token_id] if isinstance(saved.eos_token_id, int) else saved.eos_token_id or []
        self._own_stops = saved.stop_strings and transformers.StopStringCriteria(self.tokenizer, saved.stop_strings)

    def token_limit(self) -> int:
        return self._positions("max_encoder_position_embeddings")

    def _positions(self, *own_names: str) -> int:
        """A tokenizer's length is no limit: transformers only warns of it."""
        config = self.model.config
        for one in (config, config.get_text_config()):
            for name in (*own_names, "max_position_embeddings", "max_seq_len"):
                if (positions := getattr(one, name, None) or 0) > 0:
                    return int(positions)
        stated = self.tokenizer.model_max_length  # 1e30 if it has none
        return int(stated) if _LONGEST_WITHOUT_POSITIONS < stated < 1 << 30 else _LONGEST_WITHOUT_POSITIONS

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise RequestError("this model has no chat template, so it takes a plain prompt and not messages")
        if len(messages) > self.max_length:
            raise RequestError(f"there are {len(messages):,} messages; the model takes {self.max_length:,} tokens")
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
        except TemplateError as error:  # how a template refuses, say, roles that do not alternate
            raise RequestError(f"the messages do not fit the model's chat template: {error!s:.200}") from None

    def predict(self, inputs: dict[str, Array], parameters: dict[str, Any]) -> Any:
        return super().predict(inputs, _under_our_names(parameters))

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> Iterator[dict[str, Any]]:
        return self._streamed(self._prompts(inputs, parameters))  # every prompt is checked before the first piece

    def _prompts(self, inputs: dict[str, Array], parameters: TaskParameters) -> list[_Prompt]:
        adds_tokens = parameters.switch("add_special_tokens") is not False  # a chat template has written them already
        is_chat = not adds_tokens and bool(self.tokenizer.chat_template)
        continues = not is_chat and not self.model.config.is_encoder_decoder
        prefix = (continues and getattr(self.model.config, "prefix", None)) or ""
        arguments, seed = generation_settings.asked_for(parameters), generation_settings.seed_of(parameters)
        penalties = [parameters.number(name, -2, 2) or 0 for name in _PENALTIES]
        stops = parameters.texts("stop", _MAX_STOPS, _MAX_STOP_CHARACTERS)
        wanted = parameters.whole_number("max_tokens", 1, 2**63)
        longest = self.max_length - (not self.model.config.is_encoder_decoder)
        prompts = []
        for index, text in enumerate(self.starts_of(inputs, "text")):
            ids = self.tokenizer(prefix + text, add_special_tokens=adds_tokens, verbose=False)["input_ids"]
            if not 0 < len(ids) <= longest:
                raise RequestError(
                    f"input 'text': element {index} has {'too many' if ids else 'no'} tokens; "
                    f"the model's context takes a prompt of 1 to {longest:,}"
                )
            length = {"max_new_tokens": self._new_tokens(wanted, len(ids), is_chat), "max_length": None}
            continuation = partial(Continuation, self.tokenizer, stops, continues and bool(prefix + text))
            prompts.append(_Prompt(ids, arguments | length, seed, penalties, continuation))
        return prompts

    def _new_tokens(self, wanted: int | None, prompt_length: int, is_chat: bool) -> int:
        used, context = prompt_length, self.max_length
        if self.model.config.is_encoder_decoder:
            used, context = 1, self._positions("max_decoder_position_embeddings")
        saved_length = self._settings.to_diff_dict().get("max_length") or 0  # transformers 4 fills in a default
        saved = self._settings.max_new_tokens or max(saved_length - used, 0)
        return min(wanted or saved or _NEW_TOKENS * (1 + is_chat), context - used)

    def _generate(self, prompt: _Prompt, goes_on: Callable[[], bool]) -> None:
        """Fills the prompt's continuation. `goes_on` is asked after each token."""
        import transformers

        continuation, has_ended = prompt.continuation, False
        start = 1 if self.model.config.is_encoder_decoder else len(prompt.ids)

        def take_token(ids: torch.Tensor, scores: Any = None, **_: Any) -> torch.Tensor:
            nonlocal has_ended
            if not has_ended:  # on some devices transformers runs a step ahead of its stopping criteria
                continuation.add(int(ids[0, -1]))
                # BART and its kin are made to write their end token when they run out of room.
                is_full = len(continuation.ids) == prompt.arguments["max_new_tokens"]
                is_end = continuation.ids[-1] in self._end_ids
                is_forced = is_full and self._settings.forced_eos_token_id is not None
                prompt.is_complete = continuation.met_stop or (is_end and not is_forced) or meets_own_stop(ids)[0]
                has_ended = not goes_on() or prompt.is_complete
            return torch.tensor([has_ended], device=ids.device)

        def meets_own_stop(rows: torch.Tensor) -> list[bool]:
            return self._own_stops(rows, None).tolist() if self._own_stops else [False] * len(rows)

        def ends_beams(rows: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            ends, is_wanted = meets_own_stop(rows), goes_on()
            for index, ids in enumerate(rows[:, start:].tolist()):
                beam = prompt.new_continuation()
                beam.add(*ids)
                ends[index] |= beam.met_stop or not is_wanted
            return torch.tensor(ends, device=rows.device)

        def penalize(rows: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """As OpenAI does: for each time that the answer already holds a token, and once if it does at all."""
            written, (frequency, presence) = rows[:, start:], prompt.penalties
            counts = torch.zeros_like(scores).scatter_add(1, written, torch.ones_like(written, dtype=scores.dtype))
            return scores - frequency * counts - presence * (counts > 0)

        has_beams = (prompt.arguments.get("num_beams") or self._settings.num_beams or 1) > 1
        with generation_settings.seeded(prompt.seed, self.device):
            ids = torch.tensor([prompt.ids], device=self.device)
            found = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=transformers.LogitsProcessorList([penalize] if any(prompt.penalties) else []),
                stopping_criteria=transformers.StoppingCriteriaList([ends_beams if has_beams else take_token]),
                stop_strings=None,
                **prompt.arguments,
            )
            if has_beams:  # no token is certain until the search is over
                for end in range(start, found.shape[1]):
                    take_token(found[:, : end + 1])
        continuation.finish()

    def _streamed(self, prompts: list[_Prompt]) -> Iterator[dict[str, Any]]:
        """The texts in turn. Each piece has a row for every text, so that a piece's place says whose it is."""
        counts = {PROMPT_TOKENS: [len(prompt.ids) for prompt in prompts]}
        for row, prompt in enumerate(prompts):
            with closing(self._pieces(prompt)) as pieces:
                for piece in pieces:
                    texts = [piece if other == row else "" for other in range(len(prompts))]
                    # A note is sent to nobody, but gives the worker its turn to see whether the caller has left.
                    yield {"generated_text": texts} if piece else counts
        yield {
            "generated_text": [prompt.continuation.take_piece(is_last=True) for prompt in prompts],
            COMPLETION_TOKENS: [len(prompt.continuation.ids) for prompt in prompts],
            FINISH_REASON: ["stop" if prompt.is_complete else "length" for prompt in prompts],
            **counts,
        }

    def _pieces(self, prompt: _Prompt) -> Generator[str, None, None]:
        """`generate` cannot be paused, so it runs in a thread, which stops at its next token when this is closed."""
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # holds one answer at most
        is_closed = threading.Event()

        def pass_on() -> bool:
            pieces.put(prompt.continuation.take_piece(is_last=False))
            return not is_closed.is_set()

        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._generate, prompt, pass_on)
            work.add_done_callback(lambda _: pieces.put(None))
            try:
                yield from iter(pieces.get, None)
            finally:
                is_closed.set()
            work.result()


class TextTransformer(TextGenerator):
    auto_class = "AutoModelForSeq2SeqLM"


def _under_our_names(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Triton's vLLM backend takes its parameters in `sampling_parameters`, as an object or as JSON in a string."""
    given = dict(parameters)
    nested: Any = given.pop("sampling_parameters", None) or {}
    with suppress(TypeError, ValueError, RecursionError):
        nested = json.loads(nested)
    if type(nested) is not dict:
        raise RequestError(f"parameter sampling_parameters must be a JSON object, not {quote(nested)}")
    found: dict[str, Any] = {}
    for name, value in (*given.items(), *nested.items()):
        if value is None or (name in _SENT_EMPTY and value in ("", [], [""], {}, False)):
            continue
        if found.setdefault(ours := _SYNONYMS.get(name, name), value) != value:
            raise RequestError(f"parameter {quote(ours)} is given twice, and the values differ; give one of them")
    return found
