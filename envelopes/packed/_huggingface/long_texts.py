"""Finds the part of a long text that a model will see, without tokenizing the rest.

A tokenizer reads a whole text before it truncates, and needs some 200 bytes of memory for each character. So it is
given the start of the text, and a longer start until that yields more tokens than the model takes. The cut may fall
within a word and change that word's tokens, so there must be some to spare, which truncation then drops.
"""

from __future__ import annotations

import re
from typing import Any

from envelopes._tensors.errors import RequestError

_SPARE_TOKENS = 128  # WordPiece spells out a word of up to 100 letters, and gives a longer one a single token
_USUAL_CHARACTERS_PER_TOKEN = 6
_MOST_CHARACTERS_PER_TOKEN = 400
_MOST_COUNTED_CHARACTERS = 500_000
_RUN_LENGTH = 128
# Runs of characters that many tokenizers read alike whatever their length: as no token, or as one unknown word.
_RUNS = {r"[ \t\r\n]": " \t\r\n", "[0-9A-Za-z]": "aZ09"}


class Shortener:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._enough = max_length + _SPARE_TOKENS
        self._idle_runs = [
            re.compile(f"(?<!{kind})({kind}{{{_RUN_LENGTH}}}){kind}+")
            for kind, sample in _RUNS.items()
            if self._is_idle(sample * (_RUN_LENGTH // len(sample)))
        ]

    def pair(self, first: str, second: str) -> tuple[str, str]:
        """Two long texts share the room, and the one with more tokens gets the odd place. It must stay the longer."""
        texts, starts = (first, second), [self(first), self(second)]
        if tuple(starts) == texts:
            return texts
        counts = [len(self._ids(start)) for start in starts]
        if min(counts) * 2 < self._enough - 2 * _SPARE_TOKENS:  # one is not cut at all
            return starts[0], starts[1]
        brief = int(len(second) < len(first))  # the one to count in full
        if len(texts[brief]) > _MOST_COUNTED_CHARACTERS:
            raise RequestError(f"both texts of a pair have over {_MOST_COUNTED_CHARACTERS:,} characters; send less")
        whole = len(self._ids(texts[brief]))
        other = len(self._ids(self(texts[1 - brief], whole)))
        longer = 1 if whole == other else brief if whole > other else 1 - brief  # a tie goes to the second
        starts[longer] = self(texts[longer], counts[1 - longer])
        return starts[0], starts[1]

    def __call__(self, text: str, more_than: int = 0) -> str:
        """A text that truncates to the same tokens as `text`. One that is cut has more tokens than the model takes."""
        enough = max(self._enough, more_than + _SPARE_TOKENS)
        length, most = enough * _USUAL_CHARACTERS_PER_TOKEN, enough * _MOST_CHARACTERS_PER_TOKEN
        has_runs = True
        while len(text) > length:
            part = text[-length:] if self._tokenizer.truncation_side == "left" else text[:length]
            if len(self._ids(part)) >= enough:
                return part
            if length == most:
                raise RequestError(
                    f"a text goes on for over {most:,} characters with hardly any words; send less of it"
                )
            if has_runs and any(run.search(part) for run in self._idle_runs):
                for run in self._idle_runs:
                    text = run.sub(r"\1", text)
                has_runs = False
            else:
                text = self._without_idle_rest(text, length)
            length = min(length * 3, most)
        return text

    def _without_idle_rest(self, text: str, length: int) -> str:
        """If the cut at `length` falls within a run of any other characters, such as emoji, drops the rest of it."""
        way = -1 if self._tokenizer.truncation_side == "left" else 1
        ahead = text[::way]
        edge = ahead[length - _RUN_LENGTH : length]
        run = re.compile(f"[{re.escape(''.join(set(edge)))}]+").match(ahead, length)
        return (ahead[:length] + ahead[run.end() :])[::way] if run and self._is_idle(edge[::way]) else text

    def _is_idle(self, run: str) -> bool:
        return self._ids(f"a {run} a") == self._ids(f"a {run * 4} a")

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
