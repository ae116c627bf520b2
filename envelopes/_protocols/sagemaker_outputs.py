"""Writes outputs in any SageMaker media type, or says why that type cannot hold them."""

from __future__ import annotations

import json
from typing import Any, Callable

from envelopes._protocols import json_tensors, npy
from envelopes._protocols.csv_writer import write_csv
from envelopes._protocols.model import Model
from envelopes._tensors.errors import NotAcceptable
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.media import JSON_LINES_TYPES, NPY_TYPES, NPZ
from envelopes._tensors.messages import JSON, OCTET_STREAM, Reply
from envelopes._tensors.tensor import Outputs, Tensor, holds_json, with_array


def write_outputs(outputs: Outputs[Tensor], media_type: str, is_one_item: bool, model: Model) -> Reply:
    translator = model.gives.translator
    if translator and media_type == model.gives.media_type:
        return Reply(bytes(translator.encode(_as_sample(outputs, model))), {"content-type": translator.content_type})
    if is_one_item and len(outputs) == 1:
        tensor = _lone(outputs)
        if tensor.shape == (1,) and holds_json(tensor):  # one document in, one document out
            outputs = Outputs({tensor.name: with_array(tensor, tensor.numpy().reshape(()))})
    body = WRITERS[media_type](outputs, model) if media_type in WRITERS else _media(outputs, media_type, model)
    # The SDK's deserializers compare Content-Type whole, so CSV must go without a charset.
    needs_charset = media_type == "text/plain" and not body.isascii()
    return Reply(body, {"content-type": f"{media_type}; charset=utf-8" if needs_charset else media_type})


def _lone(outputs: Outputs[Tensor]) -> Tensor:
    if len(outputs) != 1:
        raise NotAcceptable(f"it holds one output, and these are {json_tensors.describe_shapes(outputs)}")
    return next(iter(outputs.values()))


def _json(outputs: Outputs[Tensor], model: Model) -> bytes:
    return write_json(json_tensors.write_columns(outputs))


def _json_lines(outputs: Outputs[Tensor], model: Model) -> bytes:
    listed = outputs if model.takes_rows else json_tensors.with_listed_rows(outputs, model.gives)
    if json_tensors.row_count(listed) is not None:
        rows = json_tensors.write_rows(listed)
    elif json_tensors.row_count(outputs) is not None:
        rows = json_tensors.write_rows(outputs)
    else:
        value = json_tensors.write_columns(outputs)
        rows = value if type(value) is list else [value]
    return b"".join([write_json(row) + b"\n" for row in rows])


def _raw(outputs: Outputs[Tensor], model: Model) -> bytes:
    tensor = _lone(outputs)
    if tensor.datatype != "BYTES" or tensor.size != 1 or holds_json(tensor):
        raise NotAcceptable(f"it holds one BYTES element, and the output is {tensor.datatype} {list(tensor.shape)}")
    return bytes(tensor.numpy().flat[0])


def _media(outputs: Outputs[Tensor], media_type: str, model: Model) -> bytes:
    """An image, a sound or a video. A label that a model gives for one must not go out under its type."""
    body = _raw(outputs, model)
    is_text = b"\0" not in body and body.decode(errors="ignore").encode() == body
    if is_text and media_type != model.gives.media_type and not media_type.endswith("+xml"):
        raise NotAcceptable("the output is text")
    return body


def _text(outputs: Outputs[Tensor], model: Model) -> bytes:
    body = _raw(outputs, model)
    try:
        body.decode()
    except UnicodeDecodeError:
        raise NotAcceptable("the output is not UTF-8 text") from None
    return body


def _as_sample(outputs: Outputs[Tensor], model: Model) -> Any:
    """The outputs as the kind of value that the output sample was, which is what its translator takes."""
    kind = model.gives.sample_kind
    if kind == "dict":
        return {name: tensor.numpy() for name, tensor in outputs.items()}
    if kind == "table":
        import pandas

        return pandas.DataFrame({name: json_tensors.nested(tensor) for name, tensor in outputs.items()})
    if kind in ("json", "document"):
        value = json.loads(_json(outputs, model))
        is_listed_document = model.gives.is_document and _lone(outputs).shape == (1,)
        return value[0] if is_listed_document else value
    if kind in ("text", "bytes"):
        return _text(outputs, model).decode() if kind == "text" else _raw(outputs, model)
    return _lone(outputs).torch() if kind == "torch" else _lone(outputs).numpy()


WRITERS: dict[str, Callable[[Outputs[Tensor], Model], bytes]] = {
    JSON: _json,
    **dict.fromkeys(NPY_TYPES, lambda outputs, model: npy.write_npy(_lone(outputs))),
    NPZ: lambda outputs, model: npy.write_npz(outputs),
    "text/csv": lambda outputs, model: write_csv(outputs, model.gives.has_columns),
    **dict.fromkeys(JSON_LINES_TYPES, _json_lines),
    "text/plain": _text,
    OCTET_STREAM: _raw,
}
