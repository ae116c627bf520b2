"""OpenAI's embeddings."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._protocols.text.answers import TextAnswer, encoded, text_request, total
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, ResultError
from envelopes._tensors.messages import Message, Request
from envelopes._tensors.tensor import Tensor
from envelopes._tensors.values import is_list

_UNIT_TOLERANCE = 1e-2  # a vector normalised in BF16 is this far from length 1


def parse(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    texts = _texts(fields.required("input"))
    is_base64 = fields.choice("encoding_format", "float", "base64") == "base64"
    answer = _Embeddings(len(texts), fields.string("model") or model.name, is_base64, fields.whole_number("dimensions"))
    parameters = {"prompt_name": fields.string("prompt_name")}
    fields.refuse_the_rest(harmless=("user",))
    return text_request({"text": encoded(texts, "input", model)}, parameters, answer, model)


def _texts(value: Any) -> Any:
    if is_list(value) and len(value) and (type(value) is not list or is_list(value[0]) or type(value[0]) is int):
        raise RequestError(
            "input holds token ids, which would be another tokenizer's; send text "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    return Fields({"input": value}).strings("input", required=True)


class _Embeddings(TextAnswer):
    output = "embedding"

    def __init__(self, rows: int, model_name: str, is_base64: bool, dimensions: int | None) -> None:
        super().__init__(rows)
        self._model_name, self._is_base64, self._dimensions = model_name, is_base64, dimensions

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        vectors = self.numbers(outputs)
        if self.rows > 1 and len(outputs[self.output].shape) < 2:
            raise ResultError(f"{outputs[self.output]} is one vector, for {self.rows} texts")
        if self._dimensions and self._dimensions != vectors.shape[1]:
            vectors = _shortened(vectors, self._dimensions)
        written = [_base64(one) for one in vectors] if self._is_base64 else vectors
        tokens = total(outputs, PROMPT_TOKENS) or 0  # the field is required, so 0 stands for "not counted"
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(written)],
            "model": self._model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _base64(vector: Array) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _shortened(vectors: Array, dimensions: int) -> Array:
    """Vectors of length 1 keep that length, as OpenAI's do."""
    if dimensions > vectors.shape[1]:
        raise RequestError(f"dimensions is {dimensions}, but the model's embeddings have {vectors.shape[1]}")
    cut = np.ascontiguousarray(vectors[:, :dimensions])
    lengths = np.linalg.norm(cut, axis=1, keepdims=True)
    was_unit = np.abs(np.linalg.norm(vectors, axis=1, keepdims=True) - 1) < _UNIT_TOLERANCE
    shortened: Array = cut / np.where(was_unit & (lengths > 0), lengths, np.float32(1))
    return shortened
