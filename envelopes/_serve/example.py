"""A call that the user can paste, made from a model's schema."""

from __future__ import annotations

import math
import shlex
from urllib.parse import quote as percent_encoded

import numpy as np

from envelopes._codecs.v2 import write_request
from envelopes._core.datatypes import DTYPES
from envelopes._core.tensor import Tensor
from envelopes._schema.schema import Schema, signatures
from envelopes._schema.spec import TensorSpec

_LONGEST_BODY = 600


def example_call(url: str, name: str, schema: Schema) -> str:
    """Where the inputs fit on a line, a call that works as it stands. Otherwise one that wants the user's file."""
    path = percent_encoded(name, safe="")
    body = _small_body(schema)
    if body is not None:
        return shlex.join(["curl", f"{url}/v2/models/{path}/infer", "-d", body])
    if schema.inputs:
        media_type = schema.formats()["input"] or "application/json"
        header = f"Content-Type: {media_type}"
        return shlex.join(["curl", f"{url}/predictions/{path}", "-H", header, "--data-binary", "@FILE"])
    return shlex.join(["curl", f"{url}/v2/models/{path}/infer", "-d", _body([Tensor("x", np.ones((1, 3), "float32"))])])


def _small_body(schema: Schema) -> str | None:
    sizes = [one.size for one in schema.example.values()] or [abs(math.prod(spec.shape)) for spec in schema.inputs]
    if not sizes or sum(sizes) > _LONGEST_BODY or any(spec.is_opaque for spec in schema.inputs):
        return None
    if not schema.example and signatures(schema)[0].sample_kind == "bytes":
        return None
    body = _body(list(schema.example.values()) or [_filler(spec) for spec in schema.inputs])
    return body if len(body) <= _LONGEST_BODY else None


def _filler(spec: TensorSpec) -> Tensor:
    shape = [abs(size) for size in spec.shape]
    return Tensor(spec.name, np.full(shape, b"text" if spec.datatype == "BYTES" else 1, DTYPES[spec.datatype]))


def _body(tensors: list[Tensor]) -> str:
    return write_request(tensors, binary=False)[0].decode()
