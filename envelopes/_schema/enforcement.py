"""Holds a request's inputs and a handler's outputs to the schema."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from envelopes._core.datatypes import DTYPES, Misfit, convert
from envelopes._core.errors import RequestError, ResultError, quote
from envelopes._core.tensor import Outputs, Tensor, holds_json, with_array
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec


def check_input_names(names: Collection[str], takes: Signature) -> None:
    for name in names:
        if name not in takes.by_name:
            raise RequestError(f"input {quote(name)} is unknown; the model expects {takes}")
    for name in takes.by_name:
        if name not in names:
            raise RequestError(f"input {quote(name)} is missing; the model expects {takes}")


def conforming_inputs(inputs: Mapping[str, Tensor], takes: Signature) -> dict[str, Tensor]:
    """`inputs` in the schema's order and datatypes."""
    check_input_names(inputs, takes)
    conforming = {}
    for spec in takes.specs:
        tensor = inputs[spec.name]
        if not spec.fits(tensor.shape):
            # v2 clients send a scalar as [1], since Triton has no empty shape, and others one text as no list.
            is_lone_text = spec.datatype == "BYTES" and not tensor.shape and spec.fits((1,))
            if not is_lone_text and (spec.shape or tensor.shape != (1,) or spec.is_opaque):
                raise RequestError(f"input {quote(spec.name)} has shape {list(tensor.shape)}; the model expects {spec}")
            tensor = with_array(tensor, tensor.numpy().reshape((1,) if is_lone_text else ()))
        try:
            conforming[spec.name] = _converted(tensor, spec)
        except Misfit as problem:
            raise RequestError(f"input {quote(spec.name)}: {problem}; the model expects {spec}") from None
    return conforming


def conforming_outputs(outputs: Outputs[Tensor], gives: Signature) -> Outputs[Tensor]:
    conforming = Outputs(outputs, outputs.parameters)
    for name, tensor in outputs.items():
        spec = gives.by_name.get(name)
        if spec is None or spec.datatype == tensor.datatype:
            continue
        try:
            conforming[name] = _opaque(tensor, spec) if spec.is_opaque else _converted(tensor, spec)
        except Misfit as problem:
            raise ResultError(f"output {quote(name)} does not fit its schema, {spec}: {problem}") from None
    return conforming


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
