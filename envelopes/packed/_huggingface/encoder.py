"""Tokenizes texts as the model's library does, and runs them together, with the answers that each would get alone.

Texts that share a pass are padded to one length, and the attention mask is meant to hide the padding. In many
architectures it does not. BERT numbers positions from the left, so it needs its padding on the right. XLNet classifies
by the last position, so it needs it on the left. ConvBERT, Funnel and FNet mix neighbouring positions whatever the mask
says. A tokenizer's own `padding_side` is no guide either, as it is often left over from training. So the model is tried
when it loads: each side in turn, against the same texts alone. If neither side gives those answers, every text gets its
own pass.

The work between two passes is numpy's. torch would wake its threads for it, which then spin on ONNX Runtime's cores.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._graph import logger
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.sentence_files import CROSS_ENCODER, SentenceFiles, read_sentence_files
from envelopes.packed._huggingface.task import OFFLINE
from envelopes.packed._huggingface.text_task import NO_LIMIT, TextTask
from envelopes.packed._huggingface.tokens import Tokens

# For each input of the model, such as input_ids, one list of numbers for each text.
Encoded = Mapping[str, Sequence[Sequence[int]]]
# Takes the model's inputs and a mask that is 0 for padding. Gives a tensor or array with a row for each text.
Forward = Callable[[dict[str, torch.Tensor], Array], Any]

CUTTING_PARAMETERS = ("truncate", "truncation_direction")
PROMPT_PARAMETERS = ("prompt_name", "prompt")
# The last three are for Cohere's and TEI's routes.
EMBEDDING_PARAMETERS = ("normalize_embeddings", *CUTTING_PARAMETERS, "input_type", "max_tokens", "normalize")

_TEXTS_PER_ENCODING = 256  # bounds the tokenizer's memory, and the time between two pauses
# The most tokens in a pass, and the most padding that is cheaper than starting another. A CPU pays for each token, and
# slows down once a pass outgrows its cache. A GPU pays mostly for each pass.
_CPU_BUDGET, _GPU_BUDGET = (1024, 32), (16384, 4096)
# Relative to the largest value. A batched kernel sums in another order, which is all the difference that is allowed.
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FULL_PRECISION_TOLERANCE = 2e-5
_PROBE_WORDS = "A ferry leaves the old harbour at noon , and 42 people wait for it .".split()  # noqa: SIM905
_PROBE_LENGTHS = (1, 2, 7, 70)
_MAX_PROMPT_CHARACTERS = 2000
_PROMPTS_BY_PURPOSE = {
    "search_query": ("query",),
    "search_document": ("document", "passage", "corpus"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}
# By these signs sentence-transformers takes a template to want a list of typed parts, and not a string, as a content.
_WANTS_PARTS = re.compile(r"content\[0\]|\.type|'type'|\"type\"|message\.content\[")
_NEVER_WANT_PARTS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


class Reading(NamedTuple):
    """How a request wants its texts tokenized."""

    prompt: str = ""
    truncation: str | bool = "longest_first"  # as the tokenizer takes it
    side: str | None = None
    length: int = NO_LIMIT


class Encoder(TextTask):
    """A task that reads each text, or pair of texts, in one pass."""

    sentence_type: str | None = None  # the class in sentence-transformers that it answers as, if any
    pooling_modes: Sequence[str] = ()
    _rows_are_independent = True
    _most_shared_rows = 64

    @cached_property
    def files(self) -> SentenceFiles:
        return read_sentence_files(self.saved, self.sentence_type) if self.sentence_type else SentenceFiles()

    @cached_property
    def _envelopes_tokens(self) -> Tokens:
        return Tokens(self)

    def model_config(self, folder: Path) -> Any:
        import transformers

        return transformers.AutoConfig.from_pretrained(str(folder), **{**self.files.config_arguments, **OFFLINE})

    def tokenizer_arguments(self) -> Mapping[str, Any]:
        return self.files.tokenizer_arguments

    def token_limit(self) -> int:
        """The length that the model was saved with overrules its configuration's, but not a table of positions."""
        if not (saved := self.files.tokenizer_arguments.get("model_max_length")) or saved >= NO_LIMIT:
            return super().token_limit()
        tables = [name for name, module in self.model.named_modules() if isinstance(module, torch.nn.Embedding)]
        has_table = any("position" in name or name.endswith("wpe") for name in tables)
        return int(min(saved, self.positions()) if has_table and self.positions() > 0 else saved)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self._padding_side: str | None = None
        self._cutting_side = self.tokenizer.truncation_side
        self._cuts = self.least_limit() < NO_LIMIT  # a model with no length of its own is never given part of a text
        self.prompts = {name: text or "" for name, text in (self.files.general.get("prompts") or {}).items()}
        if self.files.lower_case and self.tokenizer.is_fast:
            # In the tokenizer and not before it, so that a special token written in a text, such as [SEP], stays one.
            from tokenizers import normalizers

            backend = self.tokenizer.backend_tokenizer
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.message_format = self._message_format()

    def reading(self, parameters: TaskParameters) -> Reading:
        prompt, name = (parameters.text(key, _MAX_PROMPT_CHARACTERS) for key in ("prompt", "prompt_name"))
        if name is not None and prompt is not None:
            raise RequestError("give one of the parameters prompt and prompt_name, not both")
        if name is not None and name not in self.prompts:
            names = ", ".join(self.prompts) or "the model's prompts, and it has none"
            raise RequestError(f"parameter prompt_name must be one of {names}, not {quote(name)}")
        if prompt is None and name is None and (purpose := parameters.text("input_type", 100)) is not None:
            if purpose not in _PROMPTS_BY_PURPOSE:
                known = ", ".join(_PROMPTS_BY_PURPOSE)
                raise RequestError(f"parameter input_type must be one of {known}, not {quote(purpose)}")
            name = next(filter(self.prompts.get, _PROMPTS_BY_PURPOSE[purpose]), None)
            name = name or next(filter(self.prompts.__contains__, _PROMPTS_BY_PURPOSE[purpose]), None)
        if prompt is None:
            prompt = self.prompts.get(name or self.files.general.get("default_prompt_name"), "")
        side = parameters.text("truncation_direction", 100)
        if side is not None and side.lower() not in ("left", "right"):
            raise RequestError(f"parameter truncation_direction must be left or right, not {quote(side)}")
        asked = parameters.switch("truncate")
        length = parameters.whole_number("max_tokens", self.tokenizer.num_special_tokens_to_add() + 1, 2**63)
        cuts = (self._cuts or bool(length)) if asked is None else asked
        return Reading(prompt, cuts and "longest_first", side and side.lower(), length or NO_LIMIT)

    def encode(self, columns: Sequence[Sequence[str]], reading: Reading) -> Encoded:
        """`columns` holds the texts, and for pairs their second texts."""
        self.tokenizer.truncation_side = reading.side or self._cutting_side
        if self.files.lower_case and not self.tokenizer.is_fast:
            columns = [[text.lower() for text in column] for column in columns]
        if self.message_format:
            columns = [[self.chat(reading.prompt, texts) for texts in zip(*columns)]]
        elif reading.prompt:
            columns = [[reading.prompt + text for text in columns[0]], *columns[1:]]
        if len(columns) == 1:
            columns = [list(map(self.shortened, columns[0]))]
        else:
            columns = list(map(list, zip(*map(self.shortened.pair, *columns))))
        most = min(reading.length, self.max_length)
        encoded: dict[str, list[list[int]]] = self.tokenizer(
            *columns,
            truncation=reading.truncation,
            max_length=most if reading.truncation else None,
            add_special_tokens=not self.message_format,
            verbose=False,
        )
        for ids in encoded["input_ids"]:
            if not ids:
                raise RequestError("input 'text' holds a text with no tokens")
            if len(ids) > most:
                raise RequestError(f"a text has over {most} tokens; send less, or set truncate to true")
            if self.message_format and len(ids) == most and reading.truncation:
                ending = self._chat_ending(reading.prompt)[-len(ids) :]
                ids[len(ids) - len(ending) :] = ending
        return encoded

    def choose_padding(self, forward: Forward, first_word: str = "The") -> None:
        if self.rounds_by_pass:
            return
        texts = [" ".join([first_word, *(_PROBE_WORDS * 5)[:length]]) for length in _PROBE_LENGTHS]
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        tolerance = _TOLERANCES.get(self.model.dtype, _FULL_PRECISION_TOLERANCE)
        with torch.inference_mode():
            alone = np.concatenate([self._pass(forward, encoded, [row], None) for row in range(len(texts))])
            for side in ("right", "left") if self.tokenizer.pad_token_id is not None else ():
                try:
                    together = self._pass(forward, encoded, range(len(texts)), side)
                except ValueError:  # a classifier on a decoder takes no batch unless its configuration has a pad token
                    break
                if np.abs(together - alone).max() <= tolerance * np.abs(alone).max():
                    self._padding_side = side
                    return
        logger.warning("Each text runs through this model by itself, because padding would change its answers.")

    def run_texts(
        self, forward: Forward, columns: Sequence[Sequence[str]], reading: Reading
    ) -> tuple[Array, list[int]]:
        """One row for each text, or pair of texts, and the number of tokens that the model read of each."""
        results = []
        counts: list[int] = []
        # Texts of like length are tokenized together, so that they can share passes.
        order = sorted(range(len(columns[0])), key=lambda row: sum(len(column[row]) for column in columns))
        for rows in self.in_slices(order, _TEXTS_PER_ENCODING):
            encoded = self.encode([[column[row] for row in rows] for column in columns], reading)
            counts += map(len, encoded["input_ids"])
            results.append(self.run(forward, encoded))
        return _in_order(results, order), [count for _, count in sorted(zip(order, counts))]

    def run(self, forward: Forward, encoded: Encoded) -> Array:
        groups = list(self._groups([len(ids) for ids in encoded["input_ids"]]))
        results = [self._pass(forward, encoded, rows, self._padding_side) for (rows,) in self.in_slices(groups, 1)]
        return _in_order(results, list(chain(*groups)))

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """The rows of each pass. Texts of like length go together, the longest first."""
        most_tokens, most_padding = _CPU_BUDGET if self.device.type == "cpu" else _GPU_BUDGET
        rows: list[int] = []
        padding = 0
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if rows:
                width = lengths[rows[0]]
                padding += width - lengths[row]
                if not self._padding_side or padding > most_padding or width * (len(rows) + 1) > most_tokens:
                    yield rows
                    rows, padding = [], 0
            rows.append(row)
        yield rows

    def _pass(self, forward: Forward, encoded: Encoded, rows: Sequence[int], side: str | None) -> Array:
        lengths = [len(encoded["input_ids"][row]) for row in rows]
        block = np.zeros((len(encoded) + 1, len(rows), max(lengths)), np.int64)  # the last is the mask
        if min(lengths) < max(lengths):
            block[:-1] = [[[self._fillers.get(name) or 0]] for name in encoded]
        for place, (row, length) in enumerate(zip(rows, lengths)):
            span = slice(-length, None) if side == "left" else slice(length)
            block[:, place, span] = [*(column[row] for column in encoded.values()), [1] * length]
        found = forward(dict(zip(encoded, torch.from_numpy(block).to(self.device))), block[-1])
        return found if isinstance(found, np.ndarray) else found.float().numpy(force=True)

    @cached_property
    def _fillers(self) -> dict[str, int | None]:
        return {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}

    def _message_format(self) -> str | None:
        wanted, template = self.files.message_format, self.tokenizer.chat_template
        if wanted == "auto" and template:
            is_flat = isinstance(template, str) and not _WANTS_PARTS.search(template)
            wanted = "flat" if is_flat or self.model.config.model_type in _NEVER_WANT_PARTS else "structured"
        self.message_format = None if wanted == "auto" else wanted
        if self.message_format and self.sentence_type == CROSS_ENCODER:
            from jinja2 import TemplateError

            try:
                chats = {self.chat("", pair) for pair in (("a", "b"), ("c", "b"), ("a", "c"))}
            except TemplateError:
                chats = set()
            if len(chats) < 3:  # as with a template that the model has inherited from a generator
                self.saved.refuse("a reranker whose chat template leaves out the roles query and document")
                return None
        return self.message_format

    def chat(self, prompt: str, texts: Sequence[str]) -> str:
        said = list(zip(("user",) if len(texts) == 1 else ("query", "document"), texts))
        messages = [
            {"role": role, "content": text if self.message_format == "flat" else [{"type": "text", "text": text}]}
            for role, text in [("system", prompt)] * bool(prompt) + said
        ]
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False))

    def _chat_ending(self, prompt: str) -> list[int]:
        """The tokens that the template puts after any text. The model reads its answer there, so a cut keeps them."""
        chats = [self.chat(prompt, [text] * (1 + (self.sentence_type == CROSS_ENCODER))) for text in ("0", "1 2 3 4")]
        backwards = [ids[::-1] for ids in self.tokenizer(chats, add_special_tokens=False, verbose=False)["input_ids"]]
        common = [one for one, _ in takewhile(lambda ids: ids[0] == ids[1], zip(*backwards))]
        return common[::-1] if len(common) < min(map(len, backwards)) else []


def _in_order(results: list[Array], rows: list[int]) -> Array:
    """Puts results that were made in the order of `rows` back in that of the request."""
    return np.concatenate(results)[np.argsort(rows)] if len(rows) > 1 else results[0]
