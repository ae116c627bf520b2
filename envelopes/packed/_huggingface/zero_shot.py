"""Classifies texts by labels that come with the request, on a model that was trained to judge entailment.

Each label becomes a sentence, such as "This example is sport.", and scores by how firmly the text entails it. The
scores are those of transformers' pipeline. That one is not used, since it makes a pass for each pair and runs the
caller's template through `str.format`, where "{:9999999999}" would take the worker's memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._huggingface.parameters import TaskParameters

if TYPE_CHECKING:
    from envelopes.packed._huggingface.text_classification import TextClassifier

PARAMETER_NAMES = ("candidate_labels", "hypothesis_template", "multi_label")

_TEMPLATE = "This example is {}."
_MAX_LABELS = 256
_MAX_PAIRS = 100_000
_MAX_CHARACTERS = 1000


def entailment_class(id2label: Mapping[Any, Any]) -> int | None:
    return _class_named("entail", id2label) if len(id2label) > 1 else None


def is_asked_for(parameters: TaskParameters) -> bool:
    return (
        "candidate_labels" in parameters
        or "hypothesis_template" in parameters
        or bool(parameters.switch("multi_label"))
    )


def answer(classifier: TextClassifier, texts: list[str], parameters: TaskParameters) -> dict[str, Any]:
    labels = parameters.texts("candidate_labels", _MAX_LABELS, _MAX_CHARACTERS, separator=",")
    if not labels:
        raise RequestError("parameter candidate_labels must name at least one label")
    if len(texts) * len(labels) > _MAX_PAIRS:
        raise RequestError(f"{len(texts):,} texts and {len(labels)} labels make more than {_MAX_PAIRS:,} pairs")
    are_independent = parameters.switch("multi_label") or len(labels) == 1
    hypotheses = _hypotheses(classifier, labels, parameters)
    premises = [text for text in texts for _ in labels]
    logits, _ = classifier.passes.run_texts(
        classifier.logits, premises, hypotheses * len(texts), truncation="only_first"
    )
    logits = logits.view(len(texts), len(labels), -1)
    scores = _scores(logits, classifier.model.config.id2label, are_independent)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    ranked = [[labels[index] for index in row] for row in order.tolist()]
    return {
        "label": [row[0] for row in ranked],
        "score": scores[:, 0],
        "logits": logits[torch.arange(len(texts)), order[:, 0]],  # the model's schema promises it
        "labels": ranked,
        "scores": scores,
    }


def _hypotheses(classifier: TextClassifier, labels: list[str], parameters: TaskParameters) -> list[str]:
    template = parameters.text("hypothesis_template", _MAX_CHARACTERS)
    template = _TEMPLATE if template is None else template
    if template.count("{}") != 1:
        raise RequestError(f"parameter hypothesis_template must hold {{}} once, for the label, as in {_TEMPLATE!r}")
    hypotheses = [template.replace("{}", label) for label in labels]
    room = classifier.max_length - classifier.tokenizer.num_special_tokens_to_add(pair=True)
    for label, ids in zip(labels, classifier.tokenizer(hypotheses, add_special_tokens=False)["input_ids"]):
        if len(ids) >= room:
            raise RequestError(f"the label {quote(label)} and its template leave the model no room for the text")
    return hypotheses


def _scores(logits: torch.Tensor, id2label: Mapping[Any, Any], are_independent: bool) -> torch.Tensor:
    """`logits` is [texts, labels, classes]."""
    entailment = entailment_class(id2label)
    if not are_independent:
        return logits[..., entailment].softmax(1)
    contradiction = _class_named("contradict", id2label)
    if contradiction is None:  # a model of two classes calls the other one "not_entailment"
        contradiction = -1 if entailment == 0 else 0
    return (logits[..., entailment] - logits[..., contradiction]).sigmoid()


def _class_named(start: str, id2label: Mapping[Any, Any]) -> int | None:
    return next((int(index) for index, label in id2label.items() if str(label).lower().startswith(start)), None)
