"""What the tasks on text share: a tokenizer, and the number of tokens that the model takes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError
from envelopes.packed._huggingface.long_texts import Shortener
from envelopes.packed._huggingface.task import OFFLINE, Task
from envelopes.packed._model import decoded

NO_LIMIT = 1 << 30
_MOST_TOKENS_WITH_NO_LIMIT = 4096  # attention's memory grows with the square of this
# Past this, a text that must be read to its end would hold the worker for minutes.
_MAX_WINDOWED_CHARACTERS = 100_000


class TextTask(Task):
    def prepare(self, folder: Path) -> None:
        import transformers

        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            str(folder), **{**self.tokenizer_arguments(), **OFFLINE}
        )
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ConfigError("the model has no tokenizer files; save them with tokenizer.save_pretrained")
        self.max_length = self.token_limit()
        self.shortened = Shortener(self.tokenizer, self.max_length)

    def tokenizer_arguments(self) -> Mapping[str, Any]:
        return {}

    def token_limit(self) -> int:
        limit = self.least_limit()
        return limit if limit < NO_LIMIT else _MOST_TOKENS_WITH_NO_LIMIT

    def least_limit(self, *more: int) -> int:
        """A tokenizer with no limit says 1e30, and a model with none says -1 or nothing."""
        limits = (self.tokenizer.model_max_length, self.positions(), *more)
        return int(min((limit for limit in limits if 0 < limit < NO_LIMIT), default=NO_LIMIT))

    def positions(self) -> int:
        """How many tokens the model can number, or less than 1 if its configuration does not say."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # RoBERTa and its kin number their positions from there
        return positions

    def starts_of(self, inputs: Mapping[str, Array], name: str) -> list[str]:
        """The texts of an input, for a task that reads no more of each than the model's length."""
        return [self.shortened(text) for text in decoded(name, inputs[name])]


def whole_texts(inputs: Mapping[str, Array], name: str) -> list[str]:
    """The texts of an input, for a task that covers each in windows."""
    texts = decoded(name, inputs[name])
    for index, text in enumerate(texts):
        if len(text) > _MAX_WINDOWED_CHARACTERS:
            raise RequestError(
                f"input {name!r}: element {index} has {len(text):,} characters; "
                f"send it in parts of at most {_MAX_WINDOWED_CHARACTERS:,}"
            )
    return texts


def paired(columns: Mapping[str, list[str]]) -> list[list[str]]:
    """Two columns of one length. A lone text goes with each text of the other column."""
    (first_name, first), (second_name, second) = columns.items()
    count = max(len(first), len(second))
    if {len(first), len(second)} - {1, count}:
        raise RequestError(
            f"input {first_name!r} has {len(first)} texts, but {second_name!r} has {len(second)}; "
            "send as many of each, or only one of either"
        )
    return [column * (count // len(column)) for column in (first, second)]
