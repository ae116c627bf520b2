"""Takes the names of a TorchScript module's inputs from its `forward`, and the rest from trying the samples."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from envelopes._client.input_files import InputFile, with_names
from envelopes._pack.errors import PackError
from envelopes._pack.trial import sharing
from envelopes._pack.trial.samples import observed, sample_calls, wire_format
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.schema import Schema, assemble
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import INTEGER_RANGES
from envelopes._tensors.tensor import Tensor, with_array

_VALUE_DATATYPES = {"int": "INT64", "float": "FP64", "bool": "BOOL", "str": "BYTES"}


class Argument(NamedTuple):
    name: str
    type: Any  # TorchScript's
    is_optional: bool


def try_out(bench: Workbench) -> Schema:
    module = torch.jit.load(bench.plan.details["file"], map_location="cpu")  # type: ignore[no-untyped-call]
    if not hasattr(module, "forward"):
        raise PackError("the TorchScript module has no forward method; give --handler to call another")
    arguments = [Argument(one.name, one.type, one.has_default_value()) for one in module.forward.schema.arguments[1:]]
    own_float = float_datatype(module)
    del module  # the handler loads the weights again
    return try_forward(bench, arguments, own_float, "TorchScript")


def float_datatype(module: torch.nn.Module) -> str | None:
    """That of the weights, if they all have one."""
    weights = [one for one in module.state_dict().values() if isinstance(one, torch.Tensor)]
    floats = {weight.dtype for weight in weights if weight.is_floating_point()}
    return Tensor("", torch.empty(0, dtype=floats.pop())).datatype if len(floats) == 1 else None


def try_forward(bench: Workbench, arguments: Sequence[Argument], own_float: str | None, kind: str) -> Schema:
    """For any module that TorchServe's own loader can load from the archive. `kind` is for messages."""
    calls = _named_calls(bench.plan.samples, arguments, kind)
    binder = _Binder(calls[0])
    bench.load_packed(
        {"kind": "torch", "args": [], "kwargs": binder.kwargs(arguments), "axes": [], "table_sizes": {}, "imports": []}
    )
    calls = _accepted(bench, [binder.typed(call) for call in calls], own_float, binder.tensor_names)
    answers: list[Call] = [bench.run(call) for call in calls]
    for longer, answer in _with_more_rows(bench, calls[0]):
        # `squeeze` may have dropped the axis of a lone row.
        if all(len(answer.get(name, tensor).shape) == len(tensor.shape) for name, tensor in answers[0].items()):
            calls.append(longer)
            answers.append(answer)
    takes, gives = observed(calls), observed(answers)
    sharing.decide(bench, (*takes, *gives), calls[0])
    return assemble(Signature(takes, wire_format(bench.plan.samples, takes)), Signature(gives), calls[0])


def _named_calls(files: Sequence[InputFile], arguments: Sequence[Argument], kind: str) -> list[Call]:
    names = [argument.name for argument in arguments]
    needed = [argument.name for argument in arguments if not argument.is_optional] or names[:1]
    if not files:
        example = "FILE.npy" if len(needed) < 2 else f"FILE.npz, with arrays named {', '.join(needed)}"
        raise PackError(f"{kind} keeps no shapes or datatypes, so give a sample: --sample-input {example}")
    calls = sample_calls(with_names(files, needed), Signature())
    given = list(calls[0])
    # numpy.savez(file, a, b) names them arr_0 and arr_1.
    if given in (["input-0"], [f"arr_{index}" for index in range(len(given))]) and len(given) <= len(names):
        return [{name: Tensor(name, call[old]) for name, old in zip(names, given)} for call in calls]
    return calls


class _Binder:
    """Finds each argument of `forward` among a sample's tensors: `x`, or `xs.0` and `batch.key` in containers."""

    def __init__(self, call: Call) -> None:
        self._unused = list(call)
        self._values: dict[str, tuple[str, bool]] = {}  # the datatype of a Python value, and whether it is a scalar
        self.tensor_names: list[str] = []

    def kwargs(self, arguments: Sequence[Argument]) -> dict[str, Any]:
        given = ", ".join(self._unused)
        trees = {one.name: self._tree(one.name, one.type, len(arguments) == 1) for one in arguments}
        if not any(trees.values()):  # the sample has names of its own for them all, so it goes by order
            trees |= {one.name: self._tree(name, one.type) for one, name in zip(arguments, list(self._unused))}
        if self._unused or any(trees[one.name] is None and not one.is_optional for one in arguments):
            signature = ", ".join(f"{one.name}: {one.type.annotation_str}" for one in arguments)
            raise PackError(f"forward takes ({signature}), but the sample has {given}; use --sample-input NAME=FILE")
        return {name: tree for name, tree in trees.items() if tree}

    def typed(self, call: Call) -> Call:
        for name in self.tensor_names:
            if call[name].datatype == "BYTES":
                raise PackError(
                    f"forward takes {name!r} as a tensor, but the sample is text or bytes; give an array saved with "
                    "numpy.save, or a --handler that reads such a file"
                )
        typed = dict(call)
        for name, (datatype, is_scalar) in self._values.items():
            try:
                typed[name] = Tensor(name, call[name], () if is_scalar else None, datatype)
            except ValueError as error:
                raise PackError(f"--sample-input does not fit: input {name!r}: {error}") from None
        return typed

    def _tree(self, name: str, declared: Any, is_lone: bool = False) -> dict[str, Any] | None:
        kind = declared.kind()
        if kind == "OptionalType":
            return self._tree(name, declared.getElementType(), is_lone)
        if name in self._unused and (leaf := self._leaf(name, declared.annotation_str)):
            self._unused.remove(name)
            return leaf
        if kind == "DictType":
            prefix = "" if is_lone else f"{name}."
            keys = [one for one in self._unused if one.startswith(prefix)]
            items = [[key.removeprefix(prefix), self._tree(key, declared.getValueType())] for key in keys]
            return {"dict": items} if items else None
        if kind in ("ListType", "TupleType"):
            count = sum(one.startswith(f"{name}.") for one in self._unused)
            types = declared.elements() if kind == "TupleType" else [declared.getElementType()] * count
            trees = [self._tree(f"{name}.{index}", one) for index, one in enumerate(types)]
            return {"tuple" if kind == "TupleType" else "list": trees} if trees and all(trees) else None
        return None

    def _leaf(self, name: str, annotation: str) -> dict[str, Any] | None:
        if annotation == "Tensor":
            self.tensor_names.append(name)
            return {"tensor": name}
        element = annotation.replace("List[", "").rstrip("]")
        if element not in _VALUE_DATATYPES:
            return None
        self._values[name] = _VALUE_DATATYPES[element], element == annotation
        return {"value": name}


def _accepted(bench: Workbench, calls: list[Call], own_float: str | None, names: Collection[str]) -> list[Call]:
    """The calls in datatypes that the model takes. numpy saves FP64 by default, and JSON writes 1.0 as 1."""

    def retyped(datatypes: Collection[str]) -> list[Call]:
        return [
            {
                name: Tensor(name, tensor, None, own_float if name in names and tensor.datatype in datatypes else None)
                for name, tensor in call.items()
            }
            for call in calls
        ]

    failures = []
    for candidate in (retyped({"FP64"}), calls, retyped({"FP64", "FP32"}), retyped({"FP64", "FP32", *INTEGER_RANGES})):
        try:
            bench.run(candidate[0])
        except SampleFailed as failure:
            failures.append(failure)
        else:
            return candidate
    raise failures[0]


def _with_more_rows(bench: Workbench, call: Call) -> Iterator[tuple[Call, Call]]:
    """Calls, and their answers, that show which inputs have a variable axis 0. A trace may have fixed it."""
    for length in sorted({tensor.shape[0] for tensor in call.values() if tensor.shape}):
        alike = [name for name, tensor in call.items() if tensor.shape[:1] == (length,)]
        # A vector may be of the batch's length by chance.
        for names in filter(None, (alike, [name for name in alike if len(call[name].shape) > 1])):
            doubled = {name: with_array(call[name], np.concatenate([call[name].numpy()] * 2)) for name in names}
            with contextlib.suppress(SampleFailed):
                yield {**call, **doubled}, bench.run({**call, **doubled})
                break
