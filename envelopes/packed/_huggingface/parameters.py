"""Reads the parameters of a request to a task.

Callers and proxies also use parameters for ends of their own, such as a priority or a trace id, so a name that a task
does not know cannot simply be refused. It is refused if the caller evidently expects another answer from it: when it is
an option of transformers, sentence-transformers or a text protocol, or is a slip for, or the start of, one that the
task takes. The other names are logged.
"""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from envelopes._tensors.errors import RequestError, quote

# Clients spell out their defaults. With these values, an option asks for what is done anyway.
_IDLE_VALUES: dict[str, Any] = {
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "min_p", "min_length"), 0),
    **dict.fromkeys(("min_new_tokens", "min_tokens", "no_repeat_ngram_size", "top_logprobs"), 0),
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences", "length_penalty"), 1),
    **dict.fromkeys(("repetition_penalty", "top_p", "typical_p"), 1),
    **dict.fromkeys(("do_sample", "echo", "return_full_text", "details", "ignore_eos"), False),
    **dict.fromkeys(("multi_label", "return_timestamps", "return_all_scores", "handle_impossible_answer"), False),
    **{"aggregation_strategy": "simple", "precision": "float32", "truncation": True, "skip_special_tokens": True},
    "exclude_input_in_output": True,
}
_CHANGE_THE_ANSWER = {
    *_IDLE_VALUES,
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "max_length", "max_time", "top_k", "penalty_alpha"),
    *("stop", "stop_strings", "stop_sequences", "stop_token_ids", "eos_token_id", "forced_bos_token_id", "prefix"),
    *("bad_words_ids", "suppress_tokens", "logit_bias", "logprobs", "suffix", "tools", "grammar", "response_format"),
    *("generate_kwargs", "generate_parameters", "generation_parameters", "sampling_parameters", "src_lang", "tgt_lang"),
    *("truncate_dim", "dimensions", "prompt", "prompt_name", "normalize", "normalize_embeddings", "pooling"),
    *("max_seq_length", "candidate_labels", "hypothesis_template", "function_to_apply", "top_n", "targets"),
    *("ignore_labels", "stride", "doc_stride", "max_answer_len", "threshold", "language", "task", "chunk_length_s"),
    *("add_special_tokens", "truncate", "truncation_side", "truncation_direction", "truncate_prompt_tokens", "n_best"),
    *("early_stopping", "num_beam_groups", "diversity_penalty", "guidance_scale", "sequence_bias", "force_words_ids"),
    *("epsilon_cutoff", "eta_cutoff", "top_h", "watermark", "bad_words", "stop_words", "include_stop_str_in_output"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "clean_up_tokenization_spaces", "adapter_id"),
    *("json_schema", "guided_json", "guided_regex", "guided_choice", "chat_template", "random_seed", "beam_width"),
    *("output_value", "max_seq_len", "max_question_len", "align_to_words", "initial_prompt", "stride_length_s"),
    *("max_output_tokens", "max_gen_len", "max_len", "n_predict", "num_predict", "repeat_penalty", "system_prompt"),
    *("labels", "input_type", "instruction", "output_dimension", "score_threshold", "min_score", "confidence"),
    *("messages", "system"),
}
_SHORTEST_ABBREVIATION, _LONGEST_NAME = 4, 40


class TaskParameters:
    """The parameters that a task takes. A null is a parameter that was not given."""

    def __init__(self, parameters: Mapping[str, Any], taken: Sequence[str]) -> None:
        self._values = {name: value for name, value in parameters.items() if value is not None}
        self.unknown_names = [name for name in self._values if name not in taken and name not in _IDLE_VALUES]
        for name, value in self._values.items():
            if name not in taken and _expects_another_answer(name, value, taken):
                takes = f"it takes {', '.join(taken)}" if taken else "it takes none"
                raise RequestError(f"parameter {quote(name)} is not supported by this model; {takes}")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def whole_number(self, name: str, least: int, most: int) -> int | None:
        value = self._values.get(name)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        raise self._misfit(name, f"a whole number from {least} to {most}")

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self._values.get(name)
        if value is None or (type(value) in (int, float) and least <= value <= most):
            return None if value is None else float(value)
        raise self._misfit(name, f"a number from {least} to {most}")

    def switch(self, name: str) -> bool | None:
        value = self._values.get(name)
        if value is None or type(value) is bool:
            return value
        raise self._misfit(name, "true or false")

    def text(self, name: str, longest: int) -> str | None:
        value = self._values.get(name)
        if value is None or (is_text(value) and len(value) <= longest):
            return value
        raise self._misfit(name, f"a text of at most {longest:,} characters")

    def texts(self, name: str, most: int, longest: int, separator: str | None = None) -> list[str]:
        """A list of texts. v2's parameters have no lists, so text will do too.

        That is a JSON list, as Triton's clients send one, or else one text, which `separator` may divide.
        """
        value = self._values.get(name, [])
        if isinstance(value, str) and value.startswith("[") and len(value) <= most * longest:
            with suppress(ValueError, RecursionError):
                listed = json.loads(value)
                value = listed if all(map(is_text, listed)) and listed else value
        if isinstance(value, str):
            value = [part.strip() for part in value.split(separator) if part.strip()] if separator else [value]
        if (
            type(value) is list
            and len(value) <= most
            and all(is_text(one) and 0 < len(one) <= longest for one in value)
        ):
            return value
        raise self._misfit(name, f"a text or a list of at most {most}, each of 1 to {longest:,} characters")

    def _misfit(self, name: str, expected: str) -> RequestError:
        return RequestError(f"parameter {name} must be {expected}, not {quote(self._values[name])}")


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which is no character, and which a tokenizer fails on."""
    try:
        return isinstance(value, str) and value.encode() is not None
    except UnicodeEncodeError:
        return False


def _expects_another_answer(name: str, value: Any, taken: Sequence[str]) -> bool:
    if name in _IDLE_VALUES:
        return bool(value != _IDLE_VALUES[name])
    if name in _CHANGE_THE_ANSWER:
        return True
    if len(name) >= _SHORTEST_ABBREVIATION and any(one.startswith(name.lower()) for one in taken):
        return True
    return len(name) <= _LONGEST_NAME and bool(difflib.get_close_matches(name.lower(), taken, 1, cutoff=0.85))
