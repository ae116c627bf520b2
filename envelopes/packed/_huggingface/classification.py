"""Classifies texts and pairs of texts, and scores documents for a query.

A model that was trained to judge entailment also classifies by labels that come with the request (zero-shot). Each
label becomes a sentence, such as "This example is sport.", and scores by how firmly the text entails it. The scores are
those of transformers' pipeline. That one is not used, since it makes a pass for each pair and runs the caller's
template through `str.format`, where "{:9999999999}" would take the worker's memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._huggingface.encoder import CUTTING_PARAMETERS, PROMPT_PARAMETERS, Encoder, Reading
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.sentence_files import CROSS_ENCODER, activation
from envelopes.packed._huggingface.text_task import paired
from envelopes.packed._model import decoded

_TEMPLATE = "This example is {}."
_MAX_LABELS = 256
_MAX_PAIRS = 100_000
_MAX_CHARACTERS = 1000


class TextClassifier(Encoder):
    auto_class = "AutoModelForSequenceClassification"
    network_outputs = ("logits",)
    parameter_names: tuple[str, ...] = (*CUTTING_PARAMETERS, "max_tokens_per_doc")

    def model_config(self, folder: Path) -> Any:
        if (folder / "modules.json").exists():
            self.sentence_type = CROSS_ENCODER
        return super().model_config(folder)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self.choose_padding(self._logits)
        self._entailment = _class_named("entail", self.model.config.id2label)
        if self._entailment is not None and self.model.config.num_labels > 1:
            self.parameter_names += ("candidate_labels", "hypothesis_template", "multi_label")
        if self.sentence_type:
            self.parameter_names += PROMPT_PARAMETERS

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        columns = {name: decoded(name, inputs[name]) for name in sorted(inputs)}
        reading = self.reading(parameters)
        if "candidate_labels" in parameters or "hypothesis_template" in parameters or parameters.switch("multi_label"):
            if "text_pair" in columns:
                raise RequestError("parameter candidate_labels needs a model that was packed without 'text_pair'")
            return self._by_own_labels(columns["text"], parameters, reading)
        most = parameters.whole_number("max_tokens_per_doc", 1, 2**63)
        if most and "text_pair" not in columns:
            raise RequestError("parameter max_tokens_per_doc needs a model that was packed with 'text_pair'")
        if most and most < self.max_length:
            parts = self.in_slices(columns["text_pair"], 64)
            columns["text_pair"] = [self._first_tokens(text, most) for part in parts for text in part]
        texts = paired(columns) if len(columns) > 1 else [columns["text"]]
        logits, counts = self.run_texts(self._logits, texts, reading)
        return {**classified(torch.from_numpy(logits), self.model.config), PROMPT_TOKENS: counts}

    def _logits(self, tokens: dict[str, torch.Tensor], mask: Array) -> Any:
        return self.network(tokens)["logits"]

    def _first_tokens(self, text: str, count: int) -> str:
        self.tokenizer.truncation_side = "right"
        text = self.shortened(text)
        if not self.tokenizer.is_fast:
            tokens = self.tokenizer.tokenize(text)
            return str(self.tokenizer.convert_tokens_to_string(tokens[:count])) if len(tokens) > count else text
        places = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[: places["offset_mapping"][count - 1][1]] if len(places["input_ids"]) > count else text

    def _by_own_labels(self, texts: list[str], parameters: TaskParameters, reading: Reading) -> dict[str, Any]:
        labels = parameters.texts("candidate_labels", _MAX_LABELS, _MAX_CHARACTERS, separator=",")
        if not labels:
            raise RequestError("parameter candidate_labels must name at least one label")
        if len(texts) * len(labels) > _MAX_PAIRS:
            raise RequestError(f"{len(texts):,} texts and {len(labels)} labels make more than {_MAX_PAIRS:,} pairs")
        are_independent = parameters.switch("multi_label") or len(labels) == 1
        self.tokenizer.truncation_side = reading.side or self._cutting_side
        premises = [premise for text in texts for premise in [self.shortened(text)] * len(labels)]
        pairs = [premises, self._hypotheses(labels, parameters) * len(texts)]
        found, _ = self.run_texts(self._logits, pairs, reading._replace(truncation=reading.truncation and "only_first"))
        logits = torch.from_numpy(found).view(len(texts), len(labels), -1)
        if are_independent:
            contradiction = _class_named("contradict", self.model.config.id2label)
            if contradiction is None:  # a model of two classes calls the other one "not_entailment"
                contradiction = -1 if self._entailment == 0 else 0
            scores = (logits[..., self._entailment] - logits[..., contradiction]).sigmoid()
        else:
            scores = logits[..., self._entailment].softmax(1)
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        ranked = [[labels[index] for index in row] for row in order.tolist()]
        return {
            "label": [row[0] for row in ranked],
            "score": scores[:, 0],
            "logits": logits[torch.arange(len(texts)), order[:, 0]],  # the model's schema promises it
            "labels": ranked,
            "scores": scores,
        }

    def _hypotheses(self, labels: list[str], parameters: TaskParameters) -> list[str]:
        template = parameters.text("hypothesis_template", _MAX_CHARACTERS)
        template = _TEMPLATE if template is None else template
        if template.count("{}") != 1:
            raise RequestError(f"parameter hypothesis_template must hold {{}} once, for the label, as in {_TEMPLATE!r}")
        hypotheses = [template.replace("{}", label) for label in labels]
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        for label, ids in zip(labels, self.tokenizer(hypotheses, add_special_tokens=False)["input_ids"]):
            if len(ids) >= room:
                raise RequestError(f"the label {quote(label)} and its template leave the model no room for the text")
        return hypotheses


class Reranker(TextClassifier):
    """A cross-encoder is a classifier of pairs with one label."""

    input_names = ("text", "text_pair")
    sentence_type = CROSS_ENCODER

    def prepare(self, folder: Path) -> None:
        """Many are saved with no activation, for their logits. But the protocols' relevance is from 0 to 1."""
        super().prepare(folder)
        config = self.model.config
        path = (
            self.files.general.get("activation_fn")
            or getattr(config, "sentence_transformers", {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
        )
        own = activation(self.saved, path) if path and not path.endswith(".Identity") else None
        self._activation = own or torch.sigmoid

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        outputs = super().answer(inputs, parameters)
        return {**outputs, "score": self._activation(outputs["logits"])[:, 0]}


def classified(logits: torch.Tensor, config: Any) -> dict[str, Any]:
    if config.problem_type == "regression":
        scores = logits
    elif config.problem_type == "multi_label_classification" or logits.shape[1] == 1:
        scores = logits.sigmoid()
    else:
        scores = logits.softmax(1)
    best, classes = scores.max(1)
    return {"label": [str(config.id2label[index]) for index in classes.tolist()], "score": best, "logits": logits}


def _class_named(start: str, id2label: Mapping[Any, Any]) -> int | None:
    return next((int(index) for index, label in id2label.items() if str(label).lower().startswith(start)), None)
