"""The names of the text dialects, and errors in the form that each one's clients read."""

from __future__ import annotations

import json

from envelopes._schema.schema import Schema
from envelopes._tensors.messages import Reply

GENERATE = "generate"
GENERATE_STREAM = "generate_stream"
OPENAI_EMBEDDINGS = "openai-embeddings"
OPENAI_COMPLETIONS = "openai-completions"
OPENAI_CHAT = "openai-chat"
OPENAI_TRANSCRIPTIONS = "openai-transcriptions"
COHERE_RERANK = "cohere-rerank"
TEI_RERANK = "tei-rerank"

# For the routes whose path names no model: the inputs that a model must take, and the output that it must give.
TENSORS = {
    OPENAI_EMBEDDINGS: (("text",), "embedding"),
    OPENAI_COMPLETIONS: (("text",), "generated_text"),
    OPENAI_CHAT: (("text",), "generated_text"),
    OPENAI_TRANSCRIPTIONS: (("audio",), "text"),
    COHERE_RERANK: (("text", "text_pair"), "score"),
    TEI_RERANK: (("text", "text_pair"), "score"),
}

_OPENAI = (OPENAI_EMBEDDINGS, OPENAI_COMPLETIONS, OPENAI_CHAT, OPENAI_TRANSCRIPTIONS)
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}
_TEI_TYPES = {429: "Overloaded", 503: "Overloaded"}


def fits(schema: Schema, dialect: str) -> bool:
    inputs, output = TENSORS[dialect]
    return {spec.name for spec in schema.inputs} == {*inputs} and any(spec.name == output for spec in schema.outputs)


def in_protocol(error: Reply, dialect: str) -> Reply:
    """`error`, which is `{"error": message}`, as the callers of `dialect` expect it."""
    if dialect not in (*_OPENAI, COHERE_RERANK, TEI_RERANK):
        return error
    said = error.json()
    message = said.get("error", said.get("message"))  # TorchServe's own errors have the latter
    is_callers_fault = error.status < 500
    document: object
    if dialect == COHERE_RERANK:
        document = {"message": message}
    elif dialect == TEI_RERANK:
        kind = _TEI_TYPES.get(error.status, "Validation" if is_callers_fault else "Backend")
        document = {"error": message, "error_type": kind}
    else:
        kind = "invalid_request_error" if is_callers_fault else "server_error"
        document = {"error": {"message": message, "type": kind, "param": None, "code": _OPENAI_CODES.get(error.status)}}
    return error._replace(body=json.dumps(document).encode())
