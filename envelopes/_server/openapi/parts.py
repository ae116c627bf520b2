"""The small pieces of an OpenAPI document.

Swagger UI renders each `description` as Markdown, so one never holds a name or a sample. Those go only where they stay
text: in a path, a tag, a `summary`, a `title`, a `const`, a property's name or an example.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from envelopes._tensors.messages import JSON

Json = dict[str, Any]

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}
FILE: Json = {"type": "string", "format": "binary"}


def record(required: Mapping[str, Any], **optional: Any) -> Json:
    return {"type": "object", "required": list(required), "properties": {**required, **optional}}


def array(items: Any, **limits: int) -> Json:
    return {"type": "array", "items": items, **limits}


def shared(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def content(schema: Json, example: Any = None, media_type: str = JSON) -> Json:
    return {media_type: {"schema": schema} if example is None else {"schema": schema, "example": example}}


def operation(tags: Sequence[str], summary: str, gives: Json, takes: Json | None = None, **more: Any) -> Json:
    """A path's item: a POST if it takes a body, and otherwise a GET. A file may be empty, and JSON may not."""
    responses = {
        "200": {"description": "The answer.", "content": gives},
        "default": {"description": "A fault, which the body names.", "content": content(shared("Error"))},
    }
    described = {"tags": list(tags), "summary": summary, **more, "responses": responses}
    if takes is None:
        return {"get": described}
    return {
        "post": {**described, "requestBody": {"required": {"schema": FILE} not in takes.values(), "content": takes}}
    }
