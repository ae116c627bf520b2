"""The routes of text and speech models, which the names of a model's tensors give it."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from urllib.parse import quote

from envelopes._protocols.streams import EVENT_STREAM
from envelopes._protocols.text import names as dialects
from envelopes._protocols.text.embeddings import FORMATS, INPUT_TYPES
from envelopes._schema.made_up import GREY_PICTURE, TEXT
from envelopes._schema.schema import Schema
from envelopes._server.openapi.parts import (
    BOOLEAN,
    FILE,
    INTEGER,
    NUMBER,
    STRING,
    Json,
    array,
    content,
    operation,
    record,
)

_QUESTION = "How is the weather?"
_COUNT = {**INTEGER, "minimum": 1}
_TEXTS = {"anyOf": [STRING, array(STRING, minItems=1)]}
_PICTURE = f"data:image/png;base64,{base64.b64encode(GREY_PICTURE).decode()}"
_VECTORS = array(array(NUMBER))
_CUTTING = {"truncate": BOOLEAN, "truncation_direction": {"enum": ["right", "left"]}}
_EVENTS = content({}, media_type=EVENT_STREAM)
_SAMPLING = {
    "max_tokens": _COUNT,
    "temperature": {**NUMBER, "minimum": 0, "maximum": 2},
    "top_p": {**NUMBER, "exclusiveMinimum": 0, "maximum": 1},
    "seed": INTEGER,
    "stop": {"anyOf": [STRING, array(STRING)]},
}


def text_paths(schemas: Mapping[str, Schema]) -> Json:
    """OpenAI's and Cohere's routes name the model in their body, so each is listed under every model that it fits."""

    def fitting(dialect: str) -> list[str]:
        return [name for name, schema in schemas.items() if dialects.fits(schema, dialect)]

    paths: Json = {}
    if names := fitting(dialects.OPENAI_EMBEDDINGS):
        of_text = fitting(dialects.TEI_EMBED)
        names, text = [*of_text, *(name for name in names if name not in of_text)], TEXT if of_text else _PICTURE
        paths |= {"/v1/embeddings": _embeddings(names, text), "/v2/embed": _coheres_embed(names, text)}
    if names := fitting(dialects.TEI_EMBED):
        paths["/embed"] = _teis_embed(names)
    if names := fitting(dialects.COHERE_RERANK):
        paths |= {"/v1/rerank": _rerank(names), "/v2/rerank": _rerank(names), "/rerank": _teis_rerank(names)}
    if names := fitting(dialects.OPENAI_COMPLETIONS):
        paths |= {"/v1/completions": _completions(names), "/v1/chat/completions": _chat(names)}
        for name in names:
            paths |= _generate(name)
    if names := fitting(dialects.OPENAI_TRANSCRIPTIONS):
        paths["/v1/audio/transcriptions"] = _transcriptions(names)
    return paths


def _embeddings(names: list[str], text: str) -> Json:
    fields = {"model": {"enum": names}, "input": _TEXTS}
    takes = record(
        fields, encoding_format={"enum": ["float", "base64"]}, dimensions=_COUNT, modality={"enum": ["text", "image"]}
    )
    embedding = record({"index": INTEGER, "embedding": {"anyOf": [array(NUMBER), STRING]}})
    gives = record({"model": STRING, "data": array(embedding), "usage": {"type": "object"}})
    return operation(names, "OpenAI's embeddings", content(gives), content(takes, {"model": names[0], "input": [text]}))


def _coheres_embed(names: list[str], text: str) -> Json:
    takes = record(
        {"model": {"enum": names}},
        **dict.fromkeys(("texts", "images"), array(STRING)),
        **dict.fromkeys(("output_dimension", "max_tokens"), _COUNT),
        input_type={"enum": list(INPUT_TYPES)},
        embedding_types=array({"enum": list(FORMATS)}),
        truncate={"enum": ["END", "START", "NONE"]},
    )
    gives = record({"id": STRING, "embeddings": record({}, float=_VECTORS)})
    example = {"model": names[0], "texts" if text == TEXT else "images": [text]}
    return operation(names, "Cohere's embed", content(gives), content(takes, example))


def _teis_embed(names: list[str]) -> Json:
    takes = record(
        {"inputs": _TEXTS}, model={"enum": names}, normalize=BOOLEAN, dimensions=_COUNT, prompt_name=STRING, **_CUTTING
    )
    return operation(names, "TEI's embed", content(_VECTORS), content(takes, {"model": names[0], "inputs": [TEXT]}))


def _teis_rerank(names: list[str]) -> Json:
    fields = {"query": STRING, "texts": array(STRING, minItems=1)}
    takes = record(fields, model={"enum": names}, raw_scores=BOOLEAN, return_text=BOOLEAN, **_CUTTING)
    gives = array(record({"index": INTEGER, "score": NUMBER}))
    example = {"model": names[0], "query": _QUESTION, "texts": ["Cats purr.", TEXT]}
    return operation(names, "TEI's rerank", content(gives), content(takes, example))


def _rerank(names: list[str]) -> Json:
    fields = {"model": {"enum": names}, "query": STRING, "documents": array(STRING, minItems=1)}
    takes = record(fields, top_n=_COUNT, return_documents=BOOLEAN)
    gives = record({"results": array(record({"index": INTEGER, "relevance_score": NUMBER}))})
    example = {"model": names[0], "query": _QUESTION, "documents": ["Cats purr.", TEXT]}
    return operation(names, "Cohere's rerank", content(gives), content(takes, example))


def _completions(names: list[str]) -> Json:
    takes = record({"model": {"enum": names}, "prompt": _TEXTS}, stream=BOOLEAN, **_SAMPLING)
    gives = record({"choices": array(record({"index": INTEGER, "text": STRING}))})
    example = {"model": names[0], "prompt": TEXT}
    return operation(names, "OpenAI's completions", content(gives) | _EVENTS, content(takes, example))


def _chat(names: list[str]) -> Json:
    message = record({"role": {"enum": ["system", "user", "assistant"]}, "content": STRING})
    takes = record({"model": {"enum": names}, "messages": array(message, minItems=1)}, stream=BOOLEAN, **_SAMPLING)
    gives = record({"choices": array(record({"index": INTEGER, "message": message}))})
    example = {"model": names[0], "messages": [{"role": "user", "content": _QUESTION}]}
    summary = "OpenAI's chat, for a model with a chat template"
    return operation(names, summary, content(gives) | _EVENTS, content(takes, example))


def _generate(name: str) -> Json:
    path = f"/v2/models/{quote(name, safe='')}/generate"
    takes = content(record({"text_input": STRING}, parameters=record({}, **_SAMPLING)), {"text_input": TEXT})
    return {
        path: operation([name], "Generate text", content(record({"text_output": STRING})), takes),
        f"{path}_stream": operation([name], "Generate text, piece by piece", _EVENTS, takes),
    }


def _transcriptions(names: list[str]) -> Json:
    formats = {"enum": ["json", "verbose_json", "text", "srt", "vtt"]}
    form = record(
        {"model": {"enum": names}, "file": FILE}, language={**STRING, "examples": [""]}, response_format=formats
    )
    takes = content(form, media_type="multipart/form-data")
    return operation(names, "OpenAI's transcriptions", content(record({"text": STRING})), takes)
