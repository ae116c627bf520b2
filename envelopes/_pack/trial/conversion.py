"""Makes an ONNX graph of a torch model, if that can be done soundly.

A trace follows one path through a model, and is wrong for any input that takes another. `torch.export` with named axes
instead proves that one graph holds for all the sizes in their ranges, and fails on a branch that depends on values.
It is called here, since torch's ONNX exporter would go on to try less careful ways.

The proof leaves out the size 1. So a user's own code is proved again with each axis at 1. It then has one path there
too, and the comparison with torch shows whether the graph gives its answers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from envelopes._pack.errors import PackError
from envelopes._pack.stage import GRAPH_DATA_FILE, GRAPH_FILE
from envelopes._tensors.datatypes import Array
from envelopes.packed._model import PackedModel

Tensors = Mapping[str, torch.Tensor]

_OPSET = 23  # the first with attention as one operator
_MOST_ROWS = 1 << 16
_ATEN = torch.ops.aten
# On bad input torch raises an error in these, where a graph would go on and answer.
_CHECKING = re.compile(r"_assert_(scalar|async)|sym_constrain|one_hot|embedding_bag|scatter")
_DIVIDING = re.compile(r"\.(div|floor_divide|remainder|fmod)\b")
_INDEX_ARGUMENT = {_ATEN.embedding.default: 1, _ATEN.index_select.default: 2, _ATEN.gather.default: 2}
_LEAST_EXTERNAL_BYTES = 1024
_BLOCK = 128  # weights that share a scale


class _Network(torch.nn.Module):
    def __init__(self, handler: PackedModel) -> None:
        super().__init__()
        self.weights, self._call, self.training = handler.weights, handler.call, False
        self.requires_grad_(False)  # or attention with a learnt bias gets another layout midway, and the export fails

    def forward(self, inputs: Tensors) -> tuple[Any, ...]:
        return tuple(self._call(self.weights, inputs).values())


def converted(handler: PackedModel, passes: Sequence[Tensors], outputs: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """The graph and its recipe. An axis is variable if it varies among `passes`, the inputs that the model has run."""
    import onnxscript.optimizer

    shapes, ranges = _shapes(passes, handler.recipe.get("axes"))
    axes = {symbol: torch.export.Dim(symbol, min=least, max=most) for symbol, (least, most) in ranges.items()}
    variable = [(name, at) for name, shape in shapes.items() for at, size in enumerate(shape) if size in axes]
    general = [one for one in passes if all(one[name].shape[at] > 1 for name, at in variable)]
    if not general:
        raise PackError("it takes no input on which all its variable axes are longer than 1")
    example = min(general, key=lambda one: sum(map(torch.Tensor.numel, one.values())))

    def proved(symbol_of_one: str | None) -> Any:
        inputs, dynamic = {}, {}
        for name, shape in shapes.items():
            inputs[name] = example[name][tuple(slice(1 if size == symbol_of_one else None) for size in shape)].clone()
            dynamic[name] = {at: axes[size] for at, size in enumerate(shape) if size in axes.keys() - {symbol_of_one}}
        with torch.no_grad():
            return torch.export.export(_Network(handler), (inputs,), dynamic_shapes=(dynamic,), strict=False)

    program = proved(None)
    for symbol, (least, _) in ranges.items():
        if least == 1 and handler.recipe.get("axes") == []:  # a checkpoint
            proved(symbol)
    _keep_errors(program.graph_module)
    names: dict[str, Any] = {"input_names": list(shapes), "output_names": list(outputs)}
    exported: Any = torch.onnx.export(
        program, dynamo=True, opset_version=_OPSET, optimize=False, verbose=False, **names
    )
    # torch's own step would also fuse rotary positions, into an operator that then fails on a batch.
    onnxscript.optimizer.optimize(exported.model)
    _join_heads(exported.model)
    return exported.model_proto, {"file": GRAPH_FILE, "shapes": shapes, "ranges": ranges}


def _shapes(passes: Sequence[Tensors], rules: Any) -> tuple[dict[str, list[Any]], dict[str, list[int]]]:
    """Axes that always had one size get one symbol. `rules` are a recipe's `axes`, which a task has none of."""
    declared = {(rule["input"], rule["axis"]): rule for rule in rules or ()}
    symbols: dict[tuple[int, ...], str] = {}
    shapes: dict[str, list[Any]] = {name: [] for name in passes[0]}
    ranges = {}
    for name, shape in shapes.items():
        for axis, sizes in enumerate(zip(*(one[name].shape for one in passes))):
            if min(sizes) == max(sizes):
                shape.append(sizes[0])
                continue
            shape.append(symbol := symbols.setdefault(sizes, f"n{len(symbols)}"))
            rule = declared.get((name, axis), {})
            most = max(sizes) if axis else min(rule.get("max") or _MOST_ROWS, _MOST_ROWS)
            ranges[symbol] = [min(*sizes, 2) if rules is None else min(sizes), most]
    return shapes, ranges


def _keep_errors(module: Any) -> None:
    """ONNX counts a negative index from the end, where torch refuses it. So it becomes one that both refuse."""
    graph = module.graph
    for node in list(graph.nodes):
        operator = str(node.target) if node.op == "call_function" else ""
        divides = _DIVIDING.search(operator) and isinstance(node.args[1], torch.fx.Node)
        if _CHECKING.search(operator) or (divides and not node.meta["val"].is_floating_point()):
            raise PackError(f"{operator} checks its input, and a graph would not")
        if (position := _INDEX_ARGUMENT.get(node.target)) is not None:
            index = node.args[position]
            with graph.inserting_before(node), index.meta["val"].fake_mode:
                is_negative = graph.call_function(_ATEN.lt.Scalar, (index, 0))
                refused = graph.call_function(_ATEN.masked_fill.Scalar, (index, is_negative, 2**31 - 1))
                is_negative.meta["val"], refused.meta["val"] = index.meta["val"] < 0, index.meta["val"]
            node.update_arg(position, refused)
    module.recompile()


def _join_heads(model: Any) -> None:
    """Attention can read its heads where they lie, side by side. That saves four copies in each layer."""
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    def sole_step(nodes: Sequence[Any], operator: str) -> Any:
        is_it = len(nodes) == 1 and nodes[0] is not None and nodes[0].op_type == operator
        swaps_heads = operator != "Transpose" or (is_it and list(nodes[0].attributes.get_ints("perm")) == [0, 2, 1, 3])
        return nodes[0] if is_it and swaps_heads else None

    def heads_in(joined: Any, split: Any) -> int:
        """Their number, or 0 unless the shapes are [rows, length, heads * width] and [rows, length, heads, width]."""
        one, other = list(joined.shape or ()), list(split.shape or ())
        is_known = len(one) == 3 and len(other) == 4 and all(getattr(size, "value", size) for size in one)
        return other[2] if is_known and one[:2] == other[:2] and type(other[2]) is int else 0

    for node in [node for node in model.graph if node.op_type == "Attention" and len(node.outputs) == 1]:
        turns = [sole_step([value.producer()], "Transpose") for value in node.inputs[:3]]
        splits = [turn and sole_step([turn.inputs[0].producer()], "Reshape") for turn in turns]
        back = sole_step(node.outputs[0].consumers(), "Transpose")
        join = back and sole_step(back.outputs[0].consumers(), "Reshape")
        if not (all(splits) and join) or any(one.outputs[0].is_graph_output() for one in (node, back, join)):
            continue
        heads = [heads_in(split.inputs[0], split.outputs[0]) for split in splits]
        if all(heads) and heads_in(join.outputs[0], join.inputs[0]):
            for place, split in enumerate(splits):
                node.replace_input_with(place, split.inputs[0])
            for name, count in zip(("q_num_heads", "kv_num_heads"), filter(None, heads)):
                node.attributes[name] = onnx_ir.AttrInt64(name, count)
            node.outputs[0].shape = join.outputs[0].shape
            join.outputs[0].replace_all_uses_with(node.outputs[0])
    RemoveUnusedNodesPass()(model)


def quantize(model: Any) -> None:
    """Rounds the weights of linear layers to 8 bits. As the graph runs, it rounds each row of input by itself."""
    from onnx import helper, numpy_helper

    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    all_bytes, rounded_bytes = sum(len(one.raw_data) for name, one in weights.items() if name not in tables), 0
    for place, node in enumerate(graph.node):
        settings = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        is_linear = node.op_type in ("MatMul", "Gemm") and node.input[1] in weights and not settings.get("transA")
        if not is_linear or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
            continue
        matrix = numpy_helper.to_array(weights[node.input[1]])
        bias = node.input[2:]
        if matrix.ndim != 2 or matrix.dtype != np.float32 or not all(name in weights for name in bias):
            continue
        rows = matrix if settings.get("transB") else matrix.T
        if any(list(weights[name].dims) != [len(rows)] for name in bias):
            continue
        blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % _BLOCK)]).reshape(len(rows), -1, _BLOCK)
        scales = np.abs(blocks).max(2).clip(min=1e-30) / np.float32(127)
        levels = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
        added = [numpy_helper.from_array(one, f"int8.{place}.{n}") for n, one in enumerate([levels, scales])]
        graph.initializer.extend(added)
        inputs = [node.input[0], *(one.name for one in added), *(["", "", *bias] if bias else [])]
        sizes: dict[str, Any] = {"N": len(rows), "K": rows.shape[1], "bits": 8, "block_size": _BLOCK}
        node.CopyFrom(
            helper.make_node("MatMulNBits", inputs, node.output, domain="com.microsoft", accuracy_level=4, **sizes)
        )
        rounded_bytes += matrix.nbytes
    if rounded_bytes <= all_bytes / 4:
        raise PackError("only linear layers can be rounded, and it has few; try --optimize bf16")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    used = {name for node in graph.node for name in node.input}
    if not any(one.HasField("g") for node in graph.node for one in node.attribute):  # a subgraph may use them too
        for place in reversed(range(len(graph.initializer))):
            if graph.initializer[place].name not in used:
                del graph.initializer[place]


def save(model: Any, folder: Path) -> None:
    """The graph points to weights that the archive's safetensors files hold already, which halves the archive."""
    import onnx

    stored, graph = _stored_weights(folder), onnx.ModelProto()
    graph.CopyFrom(model)

    def place_of(array: Array) -> tuple[str, int] | None:
        alike = stored.get((array.shape, array.flat[:16].tobytes()), ())
        return next(((file, offset) for file, offset, content in alike if np.array_equal(content, array)), None)

    with (folder / GRAPH_DATA_FILE).open("wb") as data:
        for tensor in graph.graph.initializer:
            if (length := len(tensor.raw_data)) < _LEAST_EXTERNAL_BYTES:
                continue
            array = onnx.numpy_helper.to_array(tensor)
            place = place_of(array)
            if not place and array.ndim == 2 and (place := place_of(array.T)):  # the runtime turns it once, on loading
                graph.graph.node.insert(0, onnx.helper.make_node("Transpose", [f"{tensor.name}.T"], [tensor.name]))
                tensor.name, tensor.dims[:] = f"{tensor.name}.T", array.T.shape
            if not place:
                place = GRAPH_DATA_FILE, data.tell()
                data.write(tensor.raw_data + bytes(-length % 64))
            onnx.external_data_helper.set_external_data(tensor, *place, length)
            tensor.ClearField("raw_data")
    for node in graph.graph.node:  # the packing machine's paths and source lines
        node.ClearField("metadata_props")
    (folder / GRAPH_FILE).write_bytes(graph.SerializeToString())


def _stored_weights(folder: Path) -> dict[Any, list[tuple[str, int, Array]]]:
    """The file, offset and content of each FP32 tensor, by its shape and its first numbers."""
    stored: dict[Any, list[tuple[str, int, Array]]] = {}
    for path in folder.glob("model*.safetensors"):
        content = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name, entry in json.loads(content[8:start].tobytes()).items():
            if name != "__metadata__" and entry["dtype"] == "F32":
                begin, end = (start + offset for offset in entry["data_offsets"])
                array = content[begin:end].view("<f4").reshape(entry["shape"])
                stored.setdefault((array.shape, array.flat[:16].tobytes()), []).append((path.name, begin, array))
    return stored
