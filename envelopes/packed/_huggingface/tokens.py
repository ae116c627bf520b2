"""What a task on text tells TEI's /tokenize and /info."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.parameters import TaskParameters

_TEIS_POOLINGS = {"lasttoken": "last_token"}


class Tokens:
    def __init__(self, task: Any) -> None:
        """`task` is the `Encoder` that holds this."""
        self._task = task

    def tokens(self, texts: list[str], adds_tokens: bool, prompt_name: str | None) -> list[list[dict[str, Any]]]:
        """Nothing is cut. Places count the bytes of the text as the model reads it, after its prompt."""
        task = self._task
        if not task.tokenizer.is_fast:
            raise RequestError("this model's tokenizer does not tell where in a text its tokens lie")
        prompt = task.reading(TaskParameters({"prompt_name": prompt_name}, ["prompt_name"])).prompt
        if task.message_format and adds_tokens and len(task.input_names) == 1:
            return [self._tokens(task.chat(prompt, [text]), False) for text in texts]
        return [self._tokens(prompt + text, adds_tokens) for text in texts]

    def facts(self) -> dict[str, Any]:
        task = self._task
        return {
            "length": task.max_length,
            "truncates": bool(task.reading(TaskParameters({}, ())).truncation),
            "dtype": "bfloat16" if task.recipe.get("optimize") == "bf16" else str(task.model.dtype).rpartition(".")[2],
            "pooling": "+".join(_TEIS_POOLINGS.get(mode, mode) for mode in task.pooling_modes) or None,
            "labels": {str(number): str(label) for number, label in task.model.config.id2label.items()},
        }

    def _tokens(self, text: str, adds_tokens: bool) -> list[dict[str, Any]]:
        found = self._task.tokenizer(text, add_special_tokens=adds_tokens, verbose=False).encodings[0]
        places = [0, *accumulate(len(character.encode()) for character in text)]
        return [
            {"id": id, "text": token, "special": True, "start": None, "stop": None}
            if is_added
            else {"id": id, "text": text[start:stop], "special": False, "start": places[start], "stop": places[stop]}
            for id, token, is_added, (start, stop) in zip(
                found.ids, found.tokens, found.special_tokens_mask, found.offsets
            )
        ]
