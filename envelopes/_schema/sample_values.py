"""Reads tensors, and the format that suits them, off a sample value."""

from __future__ import annotations

import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._schema.translator import Translator
from envelopes._tensors.datatypes import Misfit
from envelopes._tensors.errors import ConfigError, ResultError
from envelopes._tensors.messages import JSON, OCTET_STREAM
from envelopes._tensors.results import columns_if_table, json_tensor
from envelopes._tensors.tensor import Tensor, holds_json, is_array, is_torch_tensor, trusted_tensor
from envelopes._tensors.values import to_array

NOTE_PREFIX = "envelopes."  # of what a handler returns for the dialects alone, such as its counts of tokens


class Sample(NamedTuple):
    tensors: dict[str, Tensor]
    media_type: str
    kind: str


def read_sample(sample: Any, lone_name: str) -> Sample:
    """Raises TypeError or ValueError for a value that no tensor can hold."""
    columns = columns_if_table(sample)
    if columns is not sample:
        return Sample({name: _only_tensor(name, column) for name, column in columns.items()}, "text/csv", "table")
    if isinstance(sample, Path):
        media_type = mimetypes.guess_type(sample.name)[0] or ""
        is_opaque_media = media_type.partition("/")[0] in ("image", "audio", "video")
        return Sample(
            {lone_name: Tensor(lone_name, sample.read_bytes())},
            media_type if is_opaque_media else OCTET_STREAM,
            "bytes",
        )
    if isinstance(sample, str):
        return Sample({lone_name: Tensor(lone_name, sample)}, "text/plain", "text")
    if isinstance(sample, (bytes, bytearray)):
        return Sample({lone_name: Tensor(lone_name, bytes(sample))}, OCTET_STREAM, "bytes")
    if is_torch_tensor(sample):
        return Sample({lone_name: Tensor(lone_name, sample)}, "tensor/pt", "torch")
    if hasattr(sample, "__array__"):
        name = sample.name if isinstance(sample, Tensor) else lone_name
        return Sample({name: Tensor(name, sample)}, "application/x-npy", "array")
    if isinstance(sample, tuple) and sample and all(map(is_array, sample)):
        sample = {f"{lone_name.rpartition('-')[0]}-{position}": item for position, item in enumerate(sample)}
    if isinstance(sample, Mapping) and any(
        is_array(item) or isinstance(item, (bytes, Path)) for item in sample.values()
    ):
        tensors = {str(key): _only_tensor(str(key), item) for key, item in sample.items()}
        is_numeric = all(tensor.datatype != "BYTES" for tensor in tensors.values())
        return Sample(tensors, "application/x-npz" if is_numeric else JSON, "dict")
    tensors = _json_tensors(sample, lone_name)
    return Sample(tensors, JSON, "document" if all(map(holds_json, tensors.values())) else "json")


def signature_of(sample: Any, direction: str, translator: Translator | None) -> tuple[Signature, dict[str, Tensor]]:
    if sample is None:
        return Signature(), {}
    if direction == "output" and isinstance(sample, Mapping):
        sample = {name: value for name, value in sample.items() if not str(name).startswith(NOTE_PREFIX)}
    try:
        tensors, media_type, kind = read_sample(sample, f"{direction}-0")
    except (TypeError, ValueError, ResultError) as error:
        raise ConfigError(f"the {direction} sample, a {type(sample).__name__}, cannot be described: {error}") from error
    specs = tuple(
        TensorSpec(name, tensor.datatype, (-1, *tensor.shape[1:]) if tensor.shape else ())
        for name, tensor in tensors.items()
    )
    if translator is None:
        return Signature(specs, media_type, kind), tensors
    _check_round_trip(translator, sample, tensors, direction)
    return Signature.translated(specs, kind, translator), tensors


def _only_tensor(name: str, value: Any) -> Tensor:
    try:
        tensors = read_sample(value, name).tensors
    except TypeError as error:
        raise ValueError(f"in {name!r}, {error}") from None
    if len(tensors) != 1:
        raise ValueError(f"{name!r} holds several tensors; use one flat dict")
    return Tensor(name, next(iter(tensors.values())))


def _json_tensors(value: Any, lone_name: str) -> dict[str, Tensor]:
    is_named = isinstance(value, Mapping) and bool(value) and all(isinstance(item, list) for item in value.values())
    try:
        arrays = {str(name): to_array(item, None) for name, item in (value if is_named else {lone_name: value}).items()}
    except Misfit:
        if isinstance(value, list) and all(map(is_array, value)):
            return {lone_name: Tensor(lone_name, value)}
        return {lone_name: json_tensor(lone_name, [value], (1,))}
    return {
        name: trusted_tensor(name, array, Tensor(name, array).datatype, is_text=True) for name, array in arrays.items()
    }


def _check_round_trip(translator: Translator, sample: Any, tensors: dict[str, Tensor], direction: str) -> None:
    label = f"{direction}_translator {type(translator).__name__}"
    try:
        returned = read_sample(translator.decode(bytes(translator.encode(sample))), f"{direction}-0").tensors
    except Exception as error:
        raise ConfigError(f"{label} fails on the {direction} sample: {type(error).__name__}: {error}") from error
    if returned.keys() != tensors.keys() or not all(_same_values(returned[name], one) for name, one in tensors.items()):
        raise ConfigError(f"{label} does not give the {direction} sample back from decode(encode(sample))")


def _same_values(returned: Tensor, original: Tensor) -> bool:
    try:
        converted = Tensor(returned.name, returned, None, original.datatype)
    except Misfit:
        return False
    return np.array_equal(converted.numpy(), original.numpy(), equal_nan=original.datatype != "BYTES")
