"""Reads names, datatypes and dynamic axes off a `torch.export` program, and tries it."""

from __future__ import annotations

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from envelopes._pack.errors import PackError
from envelopes._pack.trial import sharing
from envelopes._pack.trial.samples import conforming, sample_calls, wire_format
from envelopes._pack.trial.workbench import Call, Workbench
from envelopes._schema.schema import Schema, assemble
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import Tensor
from envelopes._worker.exported import load_program
from envelopes.packed._torch_model import named_outputs, register_types

_TRANSFORMERS_TYPE = re.compile(r'"(transformers(?:\.\w+)+)\.\w+\\*"')
_LEAST_ENFORCED = 3  # torch writes a minimum of 2 for any axis, and then lets 0 and 1 pass
_UNBOUNDED = 2**62


def try_out(bench: Workbench) -> Schema:
    file = bench.plan.details["file"]
    types = _types(file)
    register_types(types)
    if pickled := _pickled_names(file):
        bench.notes.append(f"Loading this export runs code that its pickles name: {', '.join(pickled):.300}.")
    program = _loaded(bench, file)
    inputs = _Inputs(program)
    sizes = {name: value.shape for name, value in _output_values(program).items() if isinstance(value, torch.Tensor)}
    takes = Signature(tuple(inputs.specs), wire_format(bench.plan.samples, inputs.specs))
    calls = conforming(sample_calls(bench.plan.samples, takes) or [inputs.example()], takes)
    if _is_training(program):
        bench.notes.append(
            "The model was exported in training mode, with dropout or batch statistics on; call eval() first."
        )
    recipe = {"kind": "torch", **types, **inputs.recipe}
    del program, inputs  # the handler loads the weights again

    bench.load_packed(recipe)
    outputs, *_ = [bench.run(call) for call in calls]
    gives = tuple(  # a scalar is sent as [1]
        TensorSpec(name, tensor.datatype, _shape(sizes.get(name) or tensor.shape)) for name, tensor in outputs.items()
    )
    _decide_sharing(bench, recipe["axes"], sizes, (*takes.specs, *gives), calls[0])
    return assemble(takes, Signature(gives), calls[0])


class _Inputs:
    """The leaves of the program's arguments, under the names that `forward` gave them."""

    def __init__(self, program: Any) -> None:
        self._program = program
        in_spec = program.call_spec.in_spec
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        kinds = [spec.kind.name for spec in program.graph_signature.input_specs]
        self._nodes = [node for node, kind in zip(placeholders, kinds) if kind == "USER_INPUT"]
        self._indices: dict[str, int] = {}  # of each input among the leaves
        self.specs: list[TensorSpec] = []
        args, kwargs = pytree.tree_unflatten(list(range(in_spec.num_leaves)), in_spec)
        named = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ()
        names = [named[index] if index < len(named) else f"input-{index}" for index in range(len(args))]
        self._is_lone = len(args) + len(kwargs) == 1
        self.recipe: dict[str, Any] = {"axes": [], "table_sizes": {}}
        self.recipe["args"] = [self._tree(value, (name,)) for name, value in zip(names, args)]
        self.recipe["kwargs"] = {name: self._tree(value, (name,)) for name, value in kwargs.items()}
        if not self.specs:
            raise PackError("the program takes no tensors, so a request could give it nothing")

    def example(self) -> Call:
        """What the model was exported with; ones, if that was not saved."""
        if self._program.example_inputs:
            args, kwargs = self._program.example_inputs
            order = self.recipe["kwargs"]
            leaves = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
            return {name: _example_tensor(name, leaves[index]) for name, index in self._indices.items()}
        least = {(rule["input"], rule["axis"]): max(rule["min"], 2) for rule in self.recipe["axes"]}
        shapes = {
            spec: [least.get((spec.name, axis), size) for axis, size in enumerate(spec.shape)] for spec in self.specs
        }
        return {spec.name: Tensor(spec.name, torch.ones(shape), None, spec.datatype) for spec, shape in shapes.items()}

    def _tree(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        if isinstance(value, Mapping):
            # The keys of a model's only argument are names enough.
            prefix = () if self._is_lone and len(path) == 1 and type(path[0]) is str else path
            self._is_lone = False
            return {"dict": [[key, self._tree(item, (*prefix, key))] for key, item in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self._tree(item, (*path, index)) for index, item in enumerate(value)]}
        name = ".".join(map(str, path))
        if type(value) is not int:
            raise PackError(f"the argument {name} is a {type(value).__name__}; export with tensors, lists and dicts")
        return self._leaf(name, value)

    def _leaf(self, name: str, index: int) -> dict[str, Any]:
        node = self._nodes[index]
        traced = node.meta.get("val")
        if not isinstance(traced, (torch.Tensor, torch.SymInt)):
            return {"constant": traced}  # export has baked it in, and refuses any other value
        self._indices[name] = index
        if isinstance(traced, torch.SymInt):
            self.specs.append(TensorSpec(name, "INT64", ()))
            return {"value": name}
        datatype = _example_tensor(name, torch.empty(0, dtype=traced.dtype)).datatype
        self.specs.append(TensorSpec(name, datatype, _shape(traced.shape)))
        sizes: Sequence[Any] = traced.shape
        for axis, size in enumerate(sizes):
            if _fixed(size) is None:
                self.recipe["axes"].append({"input": name, "axis": axis, **self._range(size.node.expr)})
        for user in node.users:
            if user.target == torch.ops.aten.embedding.default and user.args[1] is node:
                if length := _fixed(user.args[0].meta["val"].shape[0]):
                    self.recipe["table_sizes"][name] = min(length, self.recipe["table_sizes"].get(name, length))
        return {"tensor": name}

    def _range(self, expression: Any) -> dict[str, Any]:
        bounds = self._program.range_constraints.get(expression)
        least, most = (bounds.lower, bounds.upper) if bounds else (0, _UNBOUNDED)
        return {
            "min": int(least) if least >= _LEAST_ENFORCED else 0,
            "max": int(most) if most < _UNBOUNDED else None,
            "symbol": str(expression),
        }


def _types(file: str) -> dict[str, Any]:
    """What `register_types` needs, read before torch can load the program."""
    with zipfile.ZipFile(file) as archive:
        member = next(name for name in archive.namelist() if name.endswith(("/model.json", "exported_program.json")))
        graph = json.loads(archive.read(member))["graph_module"]
    named_tuples = graph.get("treespec_namedtuple_fields") or {}
    return {
        "imports": sorted(set(_TRANSFORMERS_TYPE.findall(json.dumps(graph["module_call_graph"])))),
        "named_tuples": {name: one["field_names"] for name, one in named_tuples.items()},
    }


def _pickled_names(file: str) -> list[str]:
    """What the program's pickles call, beyond plain tensors. `torch.export.load` runs it, with no way to refuse."""
    names: set[str] = set()
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            # Raw weights are no saved file, and torch before 2.6 cannot list the names.
            with archive.open(member) as saved, contextlib.suppress(AttributeError, ValueError, RuntimeError):
                if saved.read(4) == b"PK\x03\x04":
                    content: Any = io.BytesIO(archive.read(member))
                    names.update(torch.serialization.get_unsafe_globals_in_checkpoint(content))
    return sorted(names)


def _loaded(bench: Workbench, file: str) -> Any:
    try:
        return load_program(file, torch.device("cpu"))
    except Exception as error:
        raise PackError(
            f"torch {torch.__version__} cannot load the program ({bench.why_not_loaded(error)}); "
            "export it with this version, and have it take and return tensors, tuples or dicts"
        ) from None


def _example_tensor(name: str, value: Any) -> Tensor:
    try:
        return Tensor(name, Tensor(name, value).numpy())
    except TypeError as error:
        raise PackError(f"input {name!r} cannot be served: {error}") from None


def _output_values(program: Any) -> dict[str, Any]:
    """Tensors without data, whose sizes may be symbols, under the names that the handler will give them."""
    results = next(node for node in program.graph.nodes if node.op == "output").args[0]
    kinds = [spec.kind.name for spec in program.graph_signature.output_specs]
    leaves = [
        result.meta.get("val") if isinstance(result, torch.fx.Node) else result
        for result, kind in zip(results, kinds)
        if kind == "USER_OUTPUT"
    ]
    return named_outputs(pytree.tree_unflatten(leaves, program.call_spec.out_spec))


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) else int(size.node.expr) if size.node.expr.is_number else None


def _shape(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(-1 if (fixed := _fixed(size)) is None else fixed for size in sizes)


def _is_training(program: Any) -> bool:
    for node in program.graph.nodes:
        if re.search(r"dropout|batch_norm", str(node.target)) and hasattr(node.target, "_schema"):
            given = dict(zip((argument.name for argument in node.target._schema.arguments), node.args))
            keeps_statistics = given.get("training") and given.get("running_mean") is not None
            if keeps_statistics or (given.get("train") and given.get("p")):
                return True
    return False


def _decide_sharing(
    bench: Workbench, axes: Sequence[Any], sizes: Mapping[str, Any], specs: Sequence[TensorSpec], call: Call
) -> None:
    leading = [rule for rule in axes if rule["axis"] == 0]
    most = min((rule["max"] for rule in leading if rule["max"] is not None), default=0)
    symbols = {rule["symbol"] for rule in leading}
    obstacle = ""
    if any(str(shape[0]) not in symbols for shape in sizes.values() if shape):
        obstacle = "axis 0 of an output is not that of the inputs"
    elif any(rule["min"] or not rule["symbol"].isidentifier() for rule in leading):
        obstacle = "a request that is too small for the model would pass in company"
    sharing.decide(bench, specs, call, obstacle, most)
    if 0 < most < Settings.max_call_rows:
        bench.settings["max_call_rows"] = most
