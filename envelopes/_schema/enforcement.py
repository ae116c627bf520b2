"""Holds a request's inputs and a handler's outputs to the schema."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np

from envelopes._schema.columns import conforming_columns
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DTYPES, FLOATS, Misfit, convert
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Outputs, Tensor, holds_json, with_array


def check_input_names(names: Collection[str], takes: Signature) -> None:
    for name in names:
        if name not in takes.by_name and all(spec.name != name for spec in takes.optional):
            raise RequestError(f"input {quote(name)} is unknown; the model expects {takes}")
    for name in takes.by_name:
        if name not in names:
            raise RequestError(f"input {quote(name)} is missing; the model expects {takes}")


def conforming_inputs(inputs: Mapping[str, Tensor], takes: Signature) -> Mapping[str, Tensor]:
    """`inputs` in the schema's order and datatypes: the same object, if they are so already."""
    if takes.follows_pandas:
        if takes.specs and inputs.keys() != takes.by_name.keys():
            check_input_names(inputs, takes)
        return conforming_columns(inputs, takes)
    if len(inputs) == len(takes.specs):
        for spec, (name, tensor) in zip(takes.specs, inputs.items()):
            if spec.name != name or spec.datatype != tensor.datatype or not spec.fits(tensor.shape):
                break
        else:
            return inputs
    specs = takes.specs
    if inputs.keys() != takes.by_name.keys():
        check_input_names(inputs, takes)
        specs += tuple(spec for spec in takes.optional if spec.name in inputs)
    conforming = {}
    for spec in specs:
        tensor = inputs[spec.name]
        if not spec.fits(tensor.shape):
            tensor = _reshaped_input(tensor, spec, takes.has_columns)
        try:
            conforming[spec.name] = _converted(tensor, spec)
        except Misfit as problem:
            raise RequestError(f"input {quote(spec.name)}: {problem}; the model expects {spec}") from None
    return conforming


def conforming_outputs(outputs: Outputs[Tensor], gives: Signature) -> Outputs[Tensor]:
    conforming = outputs
    for name, tensor in outputs.items():
        spec = gives.by_name.get(name)
        if spec is None or (spec.datatype == tensor.datatype and len(spec.shape) == len(tensor.shape)):
            continue
        if conforming is outputs:
            conforming = Outputs(outputs, outputs.parameters)
        if len(tensor.shape) != len(spec.shape) and not spec.is_opaque:
            conforming[name] = tensor = _in_declared_rank(tensor, spec)
        if spec.datatype == tensor.datatype:
            continue
        try:
            conforming[name] = _opaque(tensor, spec) if spec.is_opaque else _converted(tensor, spec)
        except Misfit as problem:
            if tensor.datatype in FLOATS and spec.datatype != "BYTES" and gives.may_widen(name):
                continue
            raise ResultError(f"output {quote(name)} does not fit its schema, {spec}: {problem}") from None
    return conforming


def _reshaped_input(tensor: Tensor, spec: TensorSpec, is_column: bool) -> Tensor:
    """Mends the shapes that clients give for want of a better one, and refuses any other."""
    shape = tensor.shape
    if not shape and (spec.datatype == "BYTES" or is_column):
        shape = (1,) * len(spec.shape) if is_column else (1,)  # one text or one record, in no list
    elif len(shape) <= 2 and shape[-1:] == (1,) and not spec.is_opaque:
        shape = shape[:-1]  # Triton has no empty shape for a scalar, and MLServer sends a column as [N, 1]
    if not spec.fits(shape):
        raise RequestError(f"input {quote(spec.name)} has shape {list(tensor.shape)}; the model expects {spec}")
    return with_array(tensor, tensor.numpy().reshape(shape))


def _in_declared_rank(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """The rank of a list depends on what is in it, so for lists whose length varies the schema decides.

    No boxes are `[0, 4]` where boxes are `[-1, 4]`. Where a row's list is declared as one BYTES element, it is JSON
    text even when it is empty, or happens to be as long as the other rows' lists.
    """
    rank, shape = len(spec.shape), tensor.shape
    if len(shape) > rank:
        if spec.datatype != "BYTES" or tensor.datatype not in DTYPES or (tensor.datatype == "BYTES" and tensor.size):
            return tensor
        lists = tensor.numpy().reshape(math.prod(shape[:rank]), *shape[rank:])
        return json_tensor(tensor.name, list(lists), shape[:rank])
    if holds_json(tensor) and all(element == b"[]" for element in tensor.numpy().flat):
        shape = (*shape, 0)
    elif tensor.size:
        return tensor
    missing = [max(size, 0) for size in spec.shape[len(shape) :]]
    return Tensor(tensor.name, np.empty((*shape, *missing), DTYPES[spec.datatype]))


def _converted(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if tensor.datatype == spec.datatype:
        return tensor
    if spec.is_opaque or tensor.datatype not in DTYPES:
        raise Misfit(
            f"{tensor.datatype} cannot be converted to {spec.datatype}, which travels in v2's binary form only"
        )
    if holds_json(tensor):
        raise Misfit("it is not a rectangular array of numbers")
    array = tensor.numpy()
    return with_array(tensor, convert(array, spec.datatype) if array.size else array.astype(DTYPES[spec.datatype]))


def _opaque(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if tensor.datatype != "BYTES":
        return Tensor(spec.name, tensor.numpy(), tensor.shape, spec.datatype)
    if -1 in spec.shape:
        raise Misfit("raw bytes do not tell their shape; return Tensor(name, data, shape, datatype)")
    return Tensor(spec.name, b"".join(tensor.numpy().flat), spec.shape, spec.datatype)
