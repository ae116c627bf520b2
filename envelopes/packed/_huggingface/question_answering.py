"""Finds the answer to a question in a context. A long context is covered in windows that overlap.

The model scores each token as the start of the answer, and as its end. Among a window's context tokens and its first
token, which stands for "no answer here", those scores become probabilities. The answer is the span, in any window, for
which their product is highest. transformers 5 has no pipeline for this task.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError
from envelopes.packed._huggingface.encoder import Encoder
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.text_task import paired, whole_texts

_MAX_WINDOW = 512
_ANSWER_TOKENS = 30
_CHARACTERS_PER_ENCODING = 200_000  # bounds the tokenizer's memory, whatever the size of a request


class _Span(NamedTuple):
    score: float
    start: int  # in characters
    end: int


class QuestionAnswerer(Encoder):
    auto_class = "AutoModelForQuestionAnswering"
    network_outputs = ("start_logits", "end_logits")
    input_names = ("question", "context")
    parameter_names = ("max_answer_len", "handle_impossible_answer")

    def token_limit(self) -> int:
        return min(super().token_limit(), _MAX_WINDOW)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        if not self.tokenizer.is_fast:
            raise ConfigError("question answering needs a fast tokenizer, which tells where in the text a token lies")
        self.tokenizer.truncation_side = "right"
        self.choose_padding(self._logits)

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        longest = parameters.whole_number("max_answer_len", 1, self.max_length) or _ANSWER_TOKENS
        may_decline = bool(parameters.switch("handle_impossible_answer"))
        questions, contexts = paired(
            {"question": self._questions(inputs), "context": whole_texts(inputs, "context")},
        )
        step = max(1, _CHARACTERS_PER_ENCODING // (max(map(len, contexts)) + max(map(len, questions))))
        spans: list[_Span] = []
        for pairs in self.in_slices(list(zip(questions, contexts)), step):
            spans += self._best_spans([one for one, _ in pairs], [one for _, one in pairs], longest, may_decline)
        return {
            "answer": [context[span.start : span.end] for context, span in zip(contexts, spans)],
            "score": torch.tensor([span.score for span in spans]),
            "start": [span.start for span in spans],
            "end": [span.end for span in spans],
        }

    def _questions(self, inputs: dict[str, Array]) -> list[str]:
        """Every window repeats the question, and must leave the context more room than the windows' overlap."""
        questions, most = self.starts_of(inputs, "question"), self.max_length // 2
        for index, question in enumerate(questions):
            if not question.strip() or len(self.tokenizer.tokenize(question)) > most:
                raise RequestError(f"input 'question': element {index} must be a question of 1 to {most} tokens")
        return questions

    def _best_spans(self, questions: list[str], contexts: list[str], longest: int, may_decline: bool) -> list[_Span]:
        windows = self.tokenizer(
            questions,
            contexts,
            truncation="only_second",
            max_length=self.max_length,
            stride=self.max_length // 4,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        rows, offsets = windows.pop("overflow_to_sample_mapping"), windows.pop("offset_mapping")
        found: list[list[_Span]] = [[] for _ in questions]
        declined: list[list[_Span]] = [[] for _ in questions]
        for window, (row, logits) in enumerate(zip(rows, torch.from_numpy(self.run(self._logits, windows)))):
            places = [place for place, sequence in enumerate(windows.sequence_ids(window)) if sequence == 1]
            if not places:
                raise RequestError("input 'context' holds a text with no tokens")
            starts, ends = logits[[0, *places]].softmax(0).unbind(1)
            products = torch.outer(starts[1:], ends[1:]).triu().tril(longest - 1)
            first, last = divmod(int(products.argmax()), len(places))
            start, end = offsets[window][places[first]][0], offsets[window][places[last]][1]
            text = contexts[row][start:end]  # a token may take in the space before its word
            found[row].append(_Span(float(products[first, last]), end - len(text.lstrip()), end))
            declined[row].append(_Span(float(starts[0] * ends[0]), 0, 0))
        # The context has no answer only if every window says so.
        return [max([*spans, min(none)] if may_decline else spans) for spans, none in zip(found, declined)]

    def _logits(self, tokens: dict[str, torch.Tensor], mask: Array) -> Array:
        """[windows, max_tokens, 2], with each window's own tokens first, wherever its padding was."""
        result = self.network(tokens)
        logits = torch.stack([result["start_logits"], result["end_logits"]], 2).float().numpy(force=True)
        aligned = np.zeros((len(logits), self.max_length, 2), np.float32)
        aligned[np.arange(self.max_length) < mask.sum(1, keepdims=True)] = logits[mask > 0]
        return aligned
