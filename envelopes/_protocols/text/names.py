"""The names of the text dialects, and errors in the form that each one's clients read."""

from __future__ import annotations

import json
from collections.abc import Sequence

from envelopes._schema.schema import Schema, signatures
from envelopes._schema.signature import Signature
from envelopes._tensors.messages import Reply

GENERATE = "generate"
GENERATE_STREAM = "generate_stream"
OPENAI_EMBEDDINGS = "openai-embeddings"
OPENAI_COMPLETIONS = "openai-completions"
OPENAI_CHAT = "openai-chat"
OPENAI_TRANSCRIPTIONS = "openai-transcriptions"
COHERE_RERANK = "cohere-rerank"
COHERE_EMBED = "cohere-embed"
TEI_RERANK = "tei-rerank"
TEI_EMBED = "tei-embed"
TEI_TOKENIZE = "tei-tokenize"
TEI_INFO = "tei-info"

# For the routes whose path names no model: the inputs that a model may take, each with the output that it must give.
_Tensors = dict[tuple[str, ...], str]
_EMBEDS: _Tensors = {("text",): "embedding"}
_RERANKS: _Tensors = {("text", "text_pair"): "score"}
_GENERATES: _Tensors = {("text",): "generated_text"}
TENSORS: dict[str, _Tensors] = {
    **dict.fromkeys((OPENAI_EMBEDDINGS, COHERE_EMBED), _EMBEDS | {("image",): "embedding"}),
    **dict.fromkeys((OPENAI_COMPLETIONS, OPENAI_CHAT), _GENERATES),
    **dict.fromkeys((COHERE_RERANK, TEI_RERANK), _RERANKS),
    **dict.fromkeys((TEI_TOKENIZE, TEI_INFO), _EMBEDS | _RERANKS),
    TEI_EMBED: _EMBEDS,
    OPENAI_TRANSCRIPTIONS: {("audio",): "text"},
}

_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}
_TEI_TYPES = {429: "Overloaded", 503: "Overloaded"}


def fits(schema: Schema, dialect: str) -> bool:
    takes, gives = signatures(schema)
    return any(takes_just(takes, inputs) and output in gives.by_name for inputs, output in TENSORS[dialect].items())


def takes_just(takes: Signature, inputs: Sequence[str]) -> bool:
    return takes.by_name.keys() <= {*inputs} <= {spec.name for spec in (*takes.specs, *takes.optional)}


def in_protocol(error: Reply, dialect: str) -> Reply:
    """`error`, which is `{"error": message}`, as the callers of `dialect` expect it."""
    if dialect not in TENSORS:
        return error
    said = error.json()
    message = said.get("error", said.get("message"))  # TorchServe's own errors have the latter
    is_callers_fault = error.status < 500
    document: object
    if dialect.startswith("cohere"):
        document = {"message": message}
    elif dialect.startswith("tei"):
        kind = _TEI_TYPES.get(error.status, "Validation" if is_callers_fault else "Backend")
        document = {"error": message, "error_type": kind}
    else:
        kind = "invalid_request_error" if is_callers_fault else "server_error"
        document = {"error": {"message": message, "type": kind, "param": None, "code": _OPENAI_CODES.get(error.status)}}
    return error._replace(body=json.dumps(document).encode())
