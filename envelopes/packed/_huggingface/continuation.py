"""Turns a generator's tokens into text as they come, and ends it at a stop string.

Text that has been streamed cannot be taken back, so the end of the text is held back while it may still change:

- A token may be part of a character, which decodes as U+FFFD until the rest arrives.
- The end may be the start of a stop string, which is no part of the answer.
- Some tokenizers tidy a text's spaces as they decode, and make "don't" of "do n't".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envelopes._tensors.errors import ResultError

_UNFINISHED = "\ufffd"
_TIDIED_CHARACTERS = 5  # the longest run that the next token can make transformers rewrite is " n ' "
_DETOKENIZED_CHARACTERS = 32  # a tokenizer that is written in Python may have rules of its own, such as Moses's


class Continuation:
    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.ids: list[int] = []
        self.text = ""
        self.met_stop = False
        self._tokenizer, self._stops = tokenizer, stops
        tidied = _TIDIED_CHARACTERS if tokenizer.clean_up_tokenization_spaces else 0
        self._unsettled_characters = tidied if tokenizer.is_fast else _DETOKENIZED_CHARACTERS
        self._taken = ""
        self._decoded_count = 0  # of the ids that `text` stands for
        self._fixed_text, self._fixed_count = "", 0  # a start that is not decoded again

    def add(self, id: int) -> None:
        self.ids.append(id)
        self._decode(is_last=False)

    def finish(self) -> None:
        if not self.met_stop:
            self._decode(is_last=True)

    def take_piece(self, is_last: bool) -> str:
        """The text that has become certain since the last piece."""
        if not self.text.startswith(self._taken):
            raise ResultError("this model's tokenizer rewrote text that it had already decoded")
        end = len(self.text) if is_last else self._certain_length()
        piece = self.text[len(self._taken) : end]
        self._taken += piece
        return piece

    def _decode(self, is_last: bool) -> None:
        text = self._fixed_text + self._decoded_from(self._fixed_count)
        is_unfinished = text.endswith(_UNFINISHED) and not is_last
        if is_unfinished and not any(stop in text.rstrip(_UNFINISHED) for stop in self._stops):
            return
        if not text.startswith(self.text) and text.count(_UNFINISHED) > self.text.count(_UNFINISHED):
            # SentencePiece decodes a run of byte tokens as one, so a stray byte spoils the whole characters before it.
            self._fixed_text, self._fixed_count = self.text, self._decoded_count
            text = self._fixed_text + self._decoded_from(self._fixed_count)
        places = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        self.met_stop = bool(places)
        self.text, self._decoded_count = text[: min(places, default=None)], len(self.ids)

    def _decoded_from(self, start: int) -> str:
        return str(self._tokenizer.decode(self.ids[start:], skip_special_tokens=True))

    def _certain_length(self) -> int:
        text = self.text[: -self._unsettled_characters or None]
        for start in range(len(self._taken), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
