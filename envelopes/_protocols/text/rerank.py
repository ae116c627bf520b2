"""Cohere's rerank, versions 1 and 2, and that of Hugging Face's text-embeddings-inference (TEI)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._protocols.text.answers import TextAnswer, encoded, text_request, total, truncation
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import LimitError, RequestError, ResultError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Message, Request
from envelopes._tensors.tensor import Tensor

_CLIENTS_TOKENS_PER_DOCUMENT = 4000  # LangChain's default; Cohere's own is 4096


def parse_cohere(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    query, documents = fields.string("query", required=True), fields.required("documents")
    texts = _texts(documents, "documents")
    top_n, is_echoed = fields.whole_number("top_n"), bool(fields.switch("return_documents"))
    most = fields.whole_number("max_tokens_per_doc")
    if most and most >= _CLIENTS_TOKENS_PER_DOCUMENT and not model.takes_parameters:
        most = None
    idle = {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1, 10)}
    fields.refuse_the_rest(harmless=("model", "priority"), idle=idle)
    answer = _CohereRanking(texts, documents if is_echoed else None, top_n, message.id)
    return _request(query, {"max_tokens_per_doc": most}, answer, model)


def parse_tei(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    query, texts = fields.string("query", required=True), _texts(fields.required("texts"), "texts")
    top_n = fields.whole_number("top_n")  # TEI has none, but clients that also speak Cohere's send it
    answer = _TeiRanking(texts, top_n, bool(fields.switch("return_text")), bool(fields.switch("raw_scores")))
    parameters = truncation(fields, model)
    fields.refuse_the_rest(harmless=("model",))
    return _request(query, parameters, answer, model)


def _texts(sent: Any, name: str) -> list[str]:
    if type(sent) is not list or not sent:
        raise RequestError(f"{name} must be a list of one or more strings, not {quote(sent)}")
    texts = [one.get("text") if type(one) is dict else one for one in sent]
    for index, text in enumerate(texts):
        if type(text) is not str:
            raise RequestError(f'{name}[{index}] must be a string or {{"text": string}}, not {quote(sent[index])}')
    return texts  # type: ignore[return-value]


def _request(query: str, parameters: Mapping[str, Any], answer: _Ranking, model: Model) -> Request:
    queries, limit = encoded([query], "query", model), model.settings.max_request_bytes
    if len(queries[0]) * answer.rows > limit:
        raise LimitError("the size of the query, repeated for each document,", "max_request_bytes", limit)
    inputs = {"text": queries * answer.rows, "text_pair": encoded(answer.documents, "a document", model)}
    return text_request(inputs, parameters, answer, model)


class _Ranking(TextAnswer):
    output = "score"

    def __init__(self, texts: Sequence[str], top_n: int | None) -> None:
        super().__init__(len(texts))
        self.documents, self._top_n = texts, top_n

    def ranked(self, outputs: Mapping[str, Tensor], name: str = "score") -> list[tuple[int, Any]]:
        """Each document's index and score, best first."""
        if "logits" in outputs and outputs["logits"].size > self.rows:
            raise RequestError("the model is a classifier with several labels, so its score is not one of relevance")
        scores = self.numbers(outputs, name).ravel()
        if len(scores) != self.rows:
            raise ResultError(f"{outputs[name]} does not hold one number for each of the {self.rows} documents")
        return [(index, scores[index]) for index in np.argsort(-scores, kind="stable")[: self._top_n].tolist()]


class _CohereRanking(_Ranking):
    def __init__(self, texts: Sequence[str], echoed: Sequence[Any] | None, top_n: int | None, id: str) -> None:
        """`echoed` is the documents as they were sent, if the caller wants them back."""
        super().__init__(texts, top_n)
        self._echoed = [detached(one) if type(one) is dict else {"text": one} for one in echoed or ()]
        self._id = id

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        results = [
            {"index": index, "relevance_score": score} | ({"document": self._echoed[index]} if self._echoed else {})
            for index, score in self.ranked(outputs)
        ]
        tokens = total(outputs, PROMPT_TOKENS)
        meta = {} if tokens is None else {"tokens": {"input_tokens": tokens}}
        return {"id": self._id, "results": results, "meta": meta}


class _TeiRanking(_Ranking):
    def __init__(self, texts: Sequence[str], top_n: int | None, is_echoed: bool, is_raw: bool) -> None:
        super().__init__(texts, top_n)
        self._is_echoed, self._is_raw = is_echoed, is_raw

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        if self._is_raw and "logits" not in outputs:
            raise RequestError("parameter 'raw_scores' is not supported: the model gives no output named 'logits'")
        return [
            {"index": index, "score": score} | ({"text": self.documents[index]} if self._is_echoed else {})
            for index, score in self.ranked(outputs, "logits" if self._is_raw else "score")
        ]
