"""Turns a generator's tokens into text as they come, and ends it at a stop string.

Text that has been streamed cannot be taken back, so the end of the text is held back while it may still change:

- A token may be part of a character, which decodes as U+FFFD until the rest arrives.
- The end may be the start of a stop string, which is no part of the answer.
- Some tokenizers tidy a text's spaces as they decode, and make "don't" of "do n't".

Special tokens are left out of the text, but a stop string may name one. So stop strings are also sought in the tokens
spelled out in full.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envelopes._tensors.errors import ResultError

_UNFINISHED = "\ufffd"
_TIDIED_CHARACTERS = 5  # the longest run that the next token can make transformers rewrite is " n ' "
_DETOKENIZED_CHARACTERS = 32  # a tokenizer that is written in Python may have rules of its own, such as Moses's


class Continuation:
    def __init__(self, tokenizer: Any, stops: Sequence[str], follows_text: bool = False) -> None:
        self.ids: list[int] = []
        self.text = ""
        self.met_stop = False
        self._tokenizer, self._stops = tokenizer, stops
        tidied = _TIDIED_CHARACTERS if tokenizer.clean_up_tokenization_spaces else 0
        self._unsettled_characters = tidied if tokenizer.is_fast else _DETOKENIZED_CHARACTERS
        # SentencePiece drops the space before a text's first word, so another word is decoded before the first.
        self._lead: list[int] = tokenizer.encode("a", add_special_tokens=False) if follows_text else []
        self._taken = ""
        self._may_be_in_stop = False
        self._decoded_count = 0  # of the ids that `text` stands for
        self._fixed_text, self._fixed_count = "", 0  # a start that is not decoded again

    def add(self, *ids: int) -> None:
        self.ids += ids
        self._decode(is_last=False)

    def finish(self) -> None:
        if not self.met_stop:
            self._decode(is_last=True)

    def take_piece(self, is_last: bool) -> str:
        """The text that has become certain since the last piece."""
        if not self.text.startswith(self._taken):
            raise ResultError("this model's tokenizer rewrote text that it had already decoded")
        if self._may_be_in_stop and not is_last:
            return ""
        settled = self.text[: -self._unsettled_characters or None]
        piece = self.text[len(self._taken) : None if is_last else self._stop_may_begin(settled, len(self._taken))]
        self._taken += piece
        return piece

    def _decode(self, is_last: bool) -> None:
        text = self._decoded()
        is_unfinished = text.endswith(_UNFINISHED) and not is_last
        if self._stops and (spelled := self._decoded(in_full=True)) != text:
            if (place := self._first_stop(spelled)) is not None:
                text, self.met_stop = max(self._text_before(spelled[:place]), self._taken, key=len), True
            self._may_be_in_stop = self._stop_may_begin(spelled, 0) < len(spelled)
        if not self.met_stop:
            if is_unfinished and self._first_stop(text.rstrip(_UNFINISHED)) is None:
                return
            if not text.startswith(self.text) and text.count(_UNFINISHED) > self.text.count(_UNFINISHED):
                # SentencePiece decodes a run of byte tokens as one, so a stray byte spoils the characters before it.
                self._fixed_text, self._fixed_count = self.text, self._decoded_count
                text = self._decoded()
        place = self._first_stop(text)
        self.met_stop |= place is not None
        self.text, self._decoded_count = text[:place], len(self.ids)

    def _decoded(self, end: int | None = None, in_full: bool = False) -> str:
        lead = [] if self._fixed_count else self._lead
        start, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=not in_full)
            for ids in (lead, lead + self.ids[self._fixed_count : end])
        )
        return self._fixed_text + str(whole[len(start) :])

    def _text_before(self, spelled: str) -> str:
        """The text of a start of the tokens that are spelled out, which may end within a token."""
        end = len(self.ids)
        while end > self._fixed_count and not spelled.startswith(self._decoded(end, in_full=True)):
            end -= 1
        text, rest = self._decoded(end), spelled[len(self._decoded(end, in_full=True)) :]
        return text + rest if self._decoded().startswith(text + rest) else text

    def _first_stop(self, text: str) -> int | None:
        return min((place for stop in self._stops if (place := text.find(stop)) >= 0), default=None)

    def _stop_may_begin(self, text: str, earliest: int) -> int:
        starts = range(max(earliest, len(text) - max(map(len, self._stops), default=0)), len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
