"""Serves a `torch.export` program or a TorchScript module.

Its recipe holds:

- `args` and `kwargs`: the call, as trees of `{"tensor": input}`, `{"value": input}` (a Python number, string or list),
  `{"constant": json}`, `{"list": [...]}`, `{"tuple": [...]}` and `{"dict": [[key, tree], ...]}`
- `axes`: `{"input", "axis", "min", "max", "symbol"}` for each variable axis; axes of one symbol have one size
- `table_sizes`: for each input that indexes an embedding table, that table's length
- `imports`: modules that register the types of the program's outputs
- `named_tuples`, if there are any: the fields of each, by the name that it was exported under
"""

from __future__ import annotations

import importlib
import re
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from envelopes._tensors.datatypes import Array, python_values
from envelopes._tensors.errors import RequestError
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes.packed._model import PackedModel, decoded

# The model ran its sample when it was packed, so these complaints of torch's are about the request.
_MISFITS = re.compile(
    r"^(?:\w+Error: )?("
    r"Guard failed: .*|Expected input at .*|index out of range in self|index -?\d+ is out of bounds .*"
    r"|The size of tensor a .* must match .*|Sizes of tensors must match .*|mat1 and mat2 shapes cannot .*"
    r"|shape '.*' is invalid for input of size .*|cannot reshape tensor of 0 elements .*"
    r"|Calculated padded input size .*|Given input size: .* too small)",
    re.MULTILINE,
)


class TorchModel(PackedModel):
    def load_weights(self, context: Any) -> Any:
        register_types(self.recipe)
        return super().load_weights(context)

    def predict(self, inputs: dict[str, Array]) -> Outputs[Any]:
        self._check_axes(inputs)
        self._check_indices(inputs)
        return self.by_rows(self._answer, inputs)

    def call(self, weights: Any, inputs: Mapping[str, Any]) -> Outputs[Any]:
        args = [_built(tree, inputs) for tree in self.recipe["args"]]
        return named_outputs(weights(*args, **{key: _built(one, inputs) for key, one in self.recipe["kwargs"].items()}))

    @cached_property
    def _leaves(self) -> list[tuple[str, str]]:
        """Each input, and whether the model takes it as a "tensor" or a "value"."""
        return [leaf for tree in (*self.recipe["args"], *self.recipe["kwargs"].values()) for leaf in _inputs_of(tree)]

    def _answer(self, inputs: dict[str, Array]) -> Outputs[Any]:
        given = {
            name: Tensor(name, inputs[name]).torch().to(self.device) if kind == "tensor" else _value(name, inputs[name])
            for name, kind in self._leaves
        }
        try:
            with torch.inference_mode():
                return Outputs(self.network(given))
        except (AssertionError, IndexError, RuntimeError) as error:
            if misfit := _MISFITS.search(str(error)):
                shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in inputs.items())
                raise RequestError(f"the model cannot take {shapes}: {misfit[1]}") from error
            raise

    def _check_axes(self, inputs: Mapping[str, Array]) -> None:
        first_of_symbol: dict[str, tuple[str, int, int]] = {}
        for rule in self.recipe["axes"]:
            name, axis, least, most = rule["input"], rule["axis"], rule["min"], rule["max"]
            size = inputs[name].shape[axis]
            other, other_axis, other_size = first_of_symbol.setdefault(rule["symbol"], (name, axis, size))
            if size < least:
                problem = f"the model was exported for at least {least}"
            elif most is not None and size > most:
                problem = f"the model was exported for at most {most}"
            elif size != other_size:
                problem = f"it must equal the {other_size} of {other!r} on axis {other_axis}"
            else:
                continue
            raise RequestError(f"input {name!r} has size {size} on axis {axis}; {problem}")

    def _check_indices(self, inputs: Mapping[str, Array]) -> None:
        """On a GPU an index past its table would leave the device unusable for every later request."""
        for name, length in self.recipe["table_sizes"].items():
            ids = inputs[name]
            for id in (int(ids.min()), int(ids.max())) if ids.size else ():
                if not 0 <= id < length:
                    raise RequestError(
                        f"input {name!r} holds {id}, which is out of the range of ids, 0 to {length - 1}"
                    )


def _inputs_of(tree: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    ((kind, content),) = tree.items()
    if kind in ("tensor", "value"):
        yield content, kind
    elif kind != "constant":
        for item in content:
            yield from _inputs_of(item[1] if kind == "dict" else item)


def _value(name: str, array: Array) -> Any:
    if array.dtype == object:
        return np.array(decoded(name, array), object).reshape(array.shape).tolist()
    return python_values(array)


def _built(tree: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
    ((kind, content),) = tree.items()
    if kind in ("tensor", "value"):
        return inputs[content]
    if kind == "dict":
        return {key: _built(item, inputs) for key, item in content}
    if kind == "constant":
        return content
    items = [_built(item, inputs) for item in content]
    return tuple(items) if kind == "tuple" else items


def register_types(recipe: Mapping[str, Any]) -> None:
    """torch loads a program only if it knows the types of its outputs. A named tuple's own class is not at hand."""
    for module in recipe["imports"]:
        importlib.import_module(module)
    for name, fields in recipe.get("named_tuples", {}).items():
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            pytree._register_namedtuple(namedtuple("Outputs", fields), serialized_type_name=name)


def named_outputs(result: Any) -> Outputs[Any]:
    """Keys and fields name outputs, joined by dots where they nest. A position with no name is `output-<i>`."""
    outputs: Outputs[Any] = Outputs({})
    for path, value in _leaves(result, ()):
        first, *rest = path or (0,)
        outputs[".".join([first if isinstance(first, str) else f"output-{first}", *map(str, rest)])] = value
    return outputs


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, tuple) or (isinstance(value, list) and any(map(_holds_tensors, value))):
        children = list(zip(getattr(value, "_fields", range(len(value))), value))
    else:
        children = []
        if value is not None:
            yield path, value
    for key, child in children:
        yield from _leaves(child, (*path, key))


def _holds_tensors(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return isinstance(value, torch.Tensor) or any(map(_holds_tensors, items))
