"""Embeddings, as OpenAI, Cohere and Hugging Face's text-embeddings-inference (TEI) ask for them."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._protocols.text.answers import TextAnswer, encoded, text_request, total, truncation
from envelopes._protocols.text.fields import Fields
from envelopes._protocols.text.names import takes_just
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.messages import Message, Request
from envelopes._tensors.tensor import Tensor
from envelopes._tensors.values import is_list

_UNIT_TOLERANCE = 1e-2  # a vector normalised in BF16 is this far from length 1
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
INPUT_TYPES = ("search_document", "search_query", "classification", "clustering", "image")
_COHERES_CUTS: dict[str, dict[str, Any]] = {
    "END": {"truncate": True, "truncation_direction": "right"},
    "START": {"truncate": True, "truncation_direction": "left"},
    "NONE": {"truncate": False},
}
# Cohere's int8 and uint8 are not here: they need the range of each number, measured over a corpus.
FORMATS: dict[str, Callable[[Array], Any]] = {
    "float": lambda vectors: vectors,
    "base64": lambda vectors: [base64.b64encode(one.astype("<f4").tobytes()).decode() for one in vectors],
    "ubinary": lambda vectors: np.packbits(vectors > 0, axis=1),
    "binary": lambda vectors: np.packbits(vectors > 0, axis=1).astype(np.int16) - 128,
}


def parse_openai(message: Message, model: Model) -> Request:
    """`modality` is Infinity's field."""
    fields = Fields.of(message, model)
    sent = _strings(fields, "input")
    kind = fields.choice(
        "modality", *(("image",) if "image" in model.takes.by_name else ("text", "image")), default=None
    )
    if kind is None:  # CLIP would otherwise embed a picture's base64 as a text
        may_be_pictures = takes_just(model.takes, ["image"]) and any(map(_DATA_URI.match, sent))
        kind = "image" if may_be_pictures or "image" in model.takes.by_name else "text"
    format, name = fields.choice("encoding_format", "float", "base64"), fields.string("model") or model.name
    answer = _OpenAiEmbeddings(len(sent), fields.whole_number("dimensions"), format, name)
    parameters = {"prompt_name": fields.string("prompt_name"), **truncation(fields, model)}
    fields.refuse_the_rest(harmless=("user",))
    return text_request({kind: _elements(kind, sent, "input", model)}, parameters, answer, model)


def parse_tei(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    texts, is_scaled = _strings(fields, "inputs"), fields.switch("normalize") is not False
    answer = _TeiEmbeddings(len(texts), fields.whole_number("dimensions"), is_scaled)
    parameters = {"prompt_name": fields.string("prompt_name"), **truncation(fields, model)}
    if not is_scaled and model.takes_parameters:  # TEI then leaves out the model's own last step
        parameters["normalize"] = False
    fields.refuse_the_rest(harmless=("model",), idle={"encoding_format": ("float",), "parameters": ({},)})
    return text_request({"text": encoded(texts, "inputs", model)}, parameters, answer, model)


def parse_cohere(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    kind, field, sent = _coheres_inputs(fields, model)
    purpose = fields.choice("input_type", *INPUT_TYPES[: None if kind == "image" else -1], default=None)
    cut, most = fields.choice("truncate", *_COHERES_CUTS, default=None), fields.whole_number("max_tokens")
    formats = fields.strings("embedding_types") or ["float"]
    if unknown := {*formats} - FORMATS.keys():
        raise RequestError(f"embedding_types may hold {', '.join(FORMATS)}, not {quote(min(unknown))}")
    texts = sent if field == "texts" else None
    answer = _CohereEmbeddings(len(sent), fields.whole_number("output_dimension"), formats, texts, message.id)
    fields.refuse_the_rest(harmless=("model", "priority"))
    parameters: dict[str, Any] = {}
    if kind == "text":
        parameters = {"max_tokens": most}
        # Its clients always send these, so a model that takes no parameters is spared them.
        if model.takes_parameters or cut == "START":
            parameters |= {**_COHERES_CUTS.get(cut, {}), "input_type": purpose}
    return text_request({kind: _elements(kind, sent, field, model)}, parameters, answer, model)


def _strings(fields: Fields, name: str) -> Any:
    value = fields.required(name)
    if is_list(value) and len(value) and (type(value) is not list or is_list(value[0]) or type(value[0]) is int):
        raise RequestError(
            f"{name} holds token ids, which may be another tokenizer's; send text "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    return Fields({name: value}).strings(name, required=True)


def _coheres_inputs(fields: Fields, model: Model) -> tuple[str, str, list[str]]:
    """The model's input that they are for, the field that held them, and the strings."""
    given = {"texts": fields.strings("texts"), "images": fields.strings("images"), "inputs": fields.take("inputs")}
    filled = [(field, sent) for field, sent in given.items() if sent is not None and (not is_list(sent) or len(sent))]
    if len(filled) != 1 or type(filled[0][1]) is not list:
        raise RequestError("send a list in one of the fields texts, images and inputs")
    ((field, sent),) = filled
    if field != "inputs":
        return field.removesuffix("s"), field, sent
    check_row_count(len(sent), model.settings)
    kinds, strings = zip(*(_coheres_part(one, f"inputs[{index}].") for index, one in enumerate(sent)))
    if len({*kinds}) > 1:
        raise RequestError("inputs holds both texts and images; send each kind in a request of its own")
    return kinds[0], field, list(strings)


def _coheres_part(sent: Any, prefix: str) -> tuple[str, str]:
    fields = Fields(sent, prefix)
    content = fields.required("content")
    if type(content) is not list or len(content) != 1:
        raise RequestError(f"{prefix}content must be a list of one text or one image; no model here embeds a mix")
    part = Fields(content[0], f"{prefix}content[0].")
    if part.choice("type", "text", "image_url") == "text":
        found = "text", part.string("text", required=True)
    else:
        image = Fields(part.required("image_url"), f"{prefix}content[0].image_url.")
        found = "image", image.string("url", required=True)
        image.refuse_the_rest()
    part.refuse_the_rest()
    fields.refuse_the_rest()
    return found


def _elements(kind: str, sent: Sequence[str], field: str, model: Model) -> list[bytes]:
    if kind == "text":
        return encoded(sent, field, model)
    check_row_count(len(sent), model.settings)
    return [_file(uri, f"{field}[{index}]") for index, uri in enumerate(sent)]


def _file(uri: str, where: str) -> bytes:
    if not (head := _DATA_URI.match(uri)):
        raise RequestError(f"{where} must be an image as a data URI (data:image/png;base64,...); no address is fetched")
    try:
        return base64.b64decode(uri[head.end() :].replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise RequestError(f"{where} is not valid base64") from None


class _Embeddings(TextAnswer):
    output = "embedding"

    def __init__(self, rows: int, dimensions: int | None) -> None:
        super().__init__(rows)
        self._dimensions = dimensions

    def vectors(self, outputs: Mapping[str, Tensor], is_scaled: bool | None = None) -> Array:
        """Unless `is_scaled` says, vectors of length 1 keep that length when they are cut, as OpenAI's do."""
        vectors, dimensions = self.numbers(outputs), self._dimensions
        if self.rows > 1 and len(outputs[self.output].shape) < 2:
            raise ResultError(f"{outputs[self.output]} is one vector, for {self.rows} texts")
        if not is_scaled and dimensions in (None, vectors.shape[1]):
            return vectors
        if dimensions and dimensions > vectors.shape[1]:
            raise RequestError(
                f"{dimensions} dimensions are wanted, but the model's embeddings have {vectors.shape[1]}"
            )
        cut = vectors[:, :dimensions]
        lengths = np.linalg.norm(cut, axis=1, keepdims=True)
        was_unit = np.abs(np.linalg.norm(vectors, axis=1, keepdims=True) - 1) < _UNIT_TOLERANCE
        to_scale = (was_unit if is_scaled is None else is_scaled) & (lengths > 0)
        return np.ascontiguousarray(cut / np.where(to_scale, lengths, np.float32(1)))


class _OpenAiEmbeddings(_Embeddings):
    def __init__(self, rows: int, dimensions: int | None, format: str, model_name: str) -> None:
        super().__init__(rows, dimensions)
        self._format, self._model_name = format, model_name

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        written = FORMATS[self._format](self.vectors(outputs))
        tokens = total(outputs, PROMPT_TOKENS) or 0  # the field is required, so 0 stands for "not counted"
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(written)],
            "model": self._model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class _TeiEmbeddings(_Embeddings):
    def __init__(self, rows: int, dimensions: int | None, is_scaled: bool) -> None:
        super().__init__(rows, dimensions)
        self._is_scaled = is_scaled

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        return self.vectors(outputs, self._is_scaled)


class _CohereEmbeddings(_Embeddings):
    def __init__(self, rows: int, dimensions: int | None, formats: list[str], texts: list[str] | None, id: str) -> None:
        super().__init__(rows, dimensions)
        self._formats = dict.fromkeys(formats)
        self._head = {"id": id, "response_type": "embeddings_by_type", "texts": texts or []}

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        vectors, tokens = self.vectors(outputs), total(outputs, PROMPT_TOKENS)
        counts = {name: {"input_tokens": tokens} for name in ("billed_units", "tokens") if tokens is not None}
        embeddings = {format: FORMATS[format](vectors) for format in self._formats}
        return {**self._head, "embeddings": embeddings, "meta": {"api_version": {"version": "2"}, **counts}}
