"""What every packed model shares: its recipe, its runtime, and refusing what it would otherwise ignore."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.compiling import compile_in_place, compile_options
from envelopes._worker.context import pause
from envelopes._worker.cores import share_cores
from envelopes._worker.model_files import device_for
from envelopes._worker.tensor_handler import TensorHandler
from envelopes.packed._graph import Graph, logger

_Item = TypeVar("_Item")


class PackedModel(TensorHandler):
    """From format 2, any recipe may hold:

    - `independent_rows`: whether `pack` saw that no row affects another
    - `slice_rows`: how many such rows to run at a time
    - `optimize`: the level, if that is not `off`
    - `graph`: what `Graph` needs to run in the place of torch
    """

    _rows_are_independent = False
    _most_shared_rows: int | None = None
    graph: Graph | None = None
    weights: Any = None  # the torch model, once it has been needed

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self.recipe = recipe
        self._rows_are_independent = recipe.get("independent_rows", self._rows_are_independent)
        self._most_shared_rows = recipe.get("slice_rows", self._most_shared_rows)
        self._is_bf16 = False

    def initialize(self, context: Any) -> None:
        share_cores()
        config, properties = dict(context.model_yaml_config or {}), context.system_properties
        options, section = compile_options(config), config.pop("pt2", None)
        self._loading = copy.copy(context)  # TorchServe's loader would compile too, and pass over what fails
        self._loading.model_yaml_config = config
        self.folder, self.device = Path(properties["model_dir"]), device_for(properties.get("gpu_id"))
        if self._most_shared_rows:  # many cores, or a GPU, need more rows to be busy
            most = self._most_shared_rows * (max(torch.get_num_threads() // 2, 1) if self.device.type == "cpu" else 16)
            self._most_shared_rows = max(most, properties.get("batch_size") or 1)
        if "graph" in self.recipe:
            self._open_graph(self.recipe["graph"], properties.get("gpu_id"))
        self.load(self._loading)
        if self.recipe.get("optimize") == "bf16":  # only now, since a task's checks need every digit
            self._use_bf16()
        if isinstance(section, Mapping) and "export" in section:
            self.refuse("pt2.export is for an AOTInductor library, which needs a handler of your own")
        if options is None:
            return
        if isinstance(self.weights, torch.nn.Module) and not isinstance(self.weights, torch.jit.ScriptModule):
            compile_in_place(self.weights, options)
        else:
            self.refuse("torch.compile can compile neither TorchScript nor ONNX; take pt2 out of the config file")

    def load(self, context: Any) -> None:
        if not self.graph:
            self.weights = self.load_weights(context)

    def load_weights(self, context: Any) -> Any:
        super().initialize(context)
        return self.model

    def call(self, weights: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """One pass of the torch model. This is what `pack` makes a graph of."""
        raise NotImplementedError

    def network(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """One pass of the model, on whichever runtime it has."""
        if self.graph and self.graph.takes(inputs):
            return self.graph(inputs)
        if self.weights is None:
            logger.warning("Loading the model on torch too, for an input that its ONNX graph was not checked on")
            self.weights = self.load_weights(self._loading)
        if not self._is_bf16:
            return self.call(self.weights, inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            outputs = self.call(self.weights, inputs)
        return {name: one.float() if _is_bf16(one) else one for name, one in outputs.items()}

    def _open_graph(self, recipe: Mapping[str, Any], gpu_id: int | None) -> None:
        if "shapes" not in recipe:  # there are no weights but the graph's
            self.graph, self.device = Graph(self.folder, recipe, gpu_id), torch.device("cpu")
        elif self.device.type != "cpu":
            logger.info("The model runs on torch, at full precision: its ONNX graph is for a CPU")
        else:
            try:
                self.graph = Graph(self.folder, recipe)
            except Exception as error:  # onnxruntime is missing, or older than the graph
                logger.warning("The model runs on torch, at full precision and more slowly: %s", error)

    def _use_bf16(self) -> None:
        """autocast would convert these weights again at each call."""
        self._is_bf16 = True
        for module in self.weights.modules():
            if type(module) in (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
                module.weight = torch.nn.Parameter(module.weight.detach().bfloat16(), requires_grad=False)

    def refuse(self, reason: str) -> None:
        """Stops `pack`. Format 1 was packed without such checks, and its archives must still load."""
        if self.recipe["format_version"] > 1:
            raise ConfigError(reason)
        logger.warning("This archive could not be packed today: %s", reason)

    def in_slices(self, items: Sequence[_Item], size: int) -> Iterator[Sequence[_Item]]:
        for start in range(0, len(items), size):
            if start:
                self._pause()
            yield items[start : start + size]

    def by_rows(self, answer: Callable[[dict[str, Array]], Outputs[Any]], inputs: dict[str, Array]) -> Outputs[Any]:
        """What `answer` gives for the inputs, a slice of their rows at a time if `pack` found that to be the same."""
        size = self.recipe.get("slice_rows") and self._most_shared_rows
        lengths = {array.shape[:1] for array in inputs.values()} if size else set()
        if not size or len(lengths) > 1 or (length := lengths.pop()[0]) <= size:
            return answer(inputs)
        parts = []
        for (start,) in self.in_slices(range(0, length, size), 1):
            outputs = answer({name: array[start : start + size] for name, array in inputs.items()})
            parts.append({name: Tensor(name, one).numpy() for name, one in outputs.items()})
            if any(
                one.shape != (min(size, length - start), *parts[0][key].shape[1:]) for key, one in parts[-1].items()
            ):
                return answer(inputs)
        return Outputs({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def _pause(self) -> None:
        """Between the slices of a long call. The worker may end the call here, or run small ones on this handler."""
        pause(self.context)


def _is_bf16(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


def decoded(name: str, elements: Array) -> list[str]:
    """The elements of a BYTES input, as text."""
    texts = []
    for index, element in enumerate(elements.flat):
        try:
            texts.append(element.decode())
        except UnicodeDecodeError:
            raise RequestError(f"input {name!r}: element {index} is not UTF-8 text") from None
    return texts
