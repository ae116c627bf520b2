"""Reads the parameters of a request to a task, and advises a caller who sent text in place of a file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import check_parameter_names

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
_NAME_OR_ADDRESS = re.compile(rb"https?://.*|.{1,4096}\.\w{2,4}")  # base64 has no dots


class TaskParameters:
    """The parameters that a task takes. A null is a parameter that was not given."""

    def __init__(self, parameters: Mapping[str, Any], taken: Sequence[str]) -> None:
        self._values = {name: value for name, value in parameters.items() if value is not None}
        asked = {name: value for name, value in self._values.items() if value != _IDLE_VALUES.get(name)}
        check_parameter_names(asked, taken)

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


def advice_for(element: bytes) -> str:
    """The end of a sentence, or nothing."""
    if _NAME_OR_ADDRESS.fullmatch(element):
        return "; send the file's bytes, not its name or address"
    return '; mark base64 with the parameter content_type: "base64"' if element and element.isascii() else ""
