"""What every packed model shares: its recipe, and refusing what it would otherwise ignore."""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError, quote
from envelopes._worker.compiling import compile_in_place, compile_options
from envelopes._worker.tensor_handler import TensorHandler

_Item = TypeVar("_Item")

logger = logging.getLogger("envelopes.packed")

# What v2's clients say to the server, and not to the model.
_PROTOCOL_PARAMETERS = frozenset(
    {"priority", "timeout", "binary_data_output", "content_type", "triton_enable_empty_final_response"}
    | {"sequence_id", "sequence_start", "sequence_end"}
)


class PackedModel(TensorHandler):
    """From format 2, any recipe may hold `independent_rows`: whether `pack` saw that no row affects another."""

    _refuses_unknown_parameters = True
    _rows_are_independent = False

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self.recipe = recipe
        self._rows_are_independent = recipe.get("independent_rows", self._rows_are_independent)

    def initialize(self, context: Any) -> None:
        config = dict(context.model_yaml_config or {})
        options, section = compile_options(config), config.pop("pt2", None)
        without_pt2 = copy.copy(context)  # TorchServe's loader would compile too, and pass over what fails
        without_pt2.model_yaml_config = config
        self.load(without_pt2)
        if isinstance(section, Mapping) and "export" in section:
            self.refuse("pt2.export is for an AOTInductor library, which needs a handler of your own")
        if options is None:
            return
        if isinstance(self.model, torch.nn.Module) and not isinstance(self.model, torch.jit.ScriptModule):
            compile_in_place(self.model, options)
        else:
            self.refuse("torch.compile can compile neither TorchScript nor ONNX; take pt2 out of the config file")

    def load(self, context: Any) -> None:
        """Sets `self.device` and `self.model`."""
        super().initialize(context)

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

    def _pause(self) -> None:
        """Called between the slices of a long call. The worker may end the call here, or let small ones pass."""


def check_parameter_names(parameters: Mapping[str, Any], taken: Collection[str] = ()) -> None:
    for name, value in parameters.items():
        if value is not None and name not in taken and name not in _PROTOCOL_PARAMETERS:
            takes = ", ".join(taken) or "none"
            raise RequestError(f"parameter {quote(name)} is not supported by this model; it takes {takes}")


def decoded(name: str, elements: Array) -> list[str]:
    """The elements of a BYTES input, as text."""
    texts = []
    for index, element in enumerate(elements.flat):
        try:
            texts.append(element.decode())
        except UnicodeDecodeError:
            raise RequestError(f"input {name!r}: element {index} is not UTF-8 text") from None
    return texts
