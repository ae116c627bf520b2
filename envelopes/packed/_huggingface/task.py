"""What every task shares: loading the model, and checking a request before the task sees it."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError, quote
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.saved import Saved
from envelopes.packed._model import PackedModel

OFFLINE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

_EXTRA_OF_LIBRARY = {
    **dict.fromkeys(("timm", "torchvision"), "timm"),
    "av": "speech",
    **dict.fromkeys(("transformers", "PIL"), "huggingface"),
}


class Task(PackedModel):
    auto_class = ""  # the name of the class in transformers that loads the model
    input_names: tuple[str, ...] = ("text",)
    parameter_names: tuple[str, ...] = ()
    gains_from_sharing = True  # if not, a request in a shared call would only wait for the others
    # Those of the model's outputs that the task reads through `network`. Only then can `pack` optimize it.
    network_outputs: tuple[str, ...] = ()
    # Weights that no answer depends on: an encoder's pooler, and the vector with which speech models are trained.
    unused_weights = re.compile(r"^pooler\.|\.masked_spec_embed$")

    def load(self, context: Any) -> None:
        self.saved = Saved(self.folder, self.refuse)
        self.saved.refuse_own_code()
        try:
            super().load(context)
            self.model = self._without_weights() if self.graph else self.weights
            self.prepare(self.folder)
        except ImportError as error:
            raise _naming_the_extra(error) from None

    @property
    def rounds_by_pass(self) -> bool:
        """Rounding to 8 bits magnifies the last digit, which moves with a pass's size. So each row needs its own."""
        return bool(self.graph) and self.recipe.get("optimize") == "int8"

    def call(self, weights: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        result = weights(**inputs)
        return {name: getattr(result, name) for name in self.network_outputs}

    def model_class(self, folder: Path) -> Any:
        import transformers

        return getattr(transformers, self.auto_class)

    def model_config(self, folder: Path) -> Any:
        import transformers

        return transformers.AutoConfig.from_pretrained(str(folder), **OFFLINE)

    @abstractmethod
    def prepare(self, folder: Path) -> None:
        """Loads what the task needs beside `self.model`."""

    @abstractmethod
    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> Any:
        """The outputs, for inputs that are flat and not empty."""

    def predict(self, inputs: dict[str, Array], parameters: dict[str, Any]) -> Any:
        for name, elements in inputs.items():
            if not elements.size:
                raise RequestError(f"input {name!r} has no elements")
        checked = TaskParameters(parameters, self.parameter_names)
        with torch.inference_mode():
            return self.answer({name: elements.ravel() for name, elements in inputs.items()}, checked)

    def _without_weights(self) -> Any:
        """The model's layers and configuration, for a task to read its settings off. It cannot be run."""
        loader, config = self.model_class(self.folder), self.model_config(self.folder)
        with torch.device("meta"):
            model = (getattr(loader, "from_config", None) or loader._from_config)(config, dtype=torch.float32)
        return model._apply(lambda tensor: torch.empty(0, dtype=tensor.dtype)).eval()

    def load_weights(self, context: Any) -> Any:
        import transformers

        folder = self.folder
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call,unused-ignore]
        # 16 bits round so coarsely that the size of a batch shows in the answers, and most CPUs are slow at them.
        dtype = torch.float32 if self.device.type == "cpu" else "auto"
        loader = self.model_class(folder)
        model, report = loader.from_pretrained(
            str(folder), config=self.model_config(folder), dtype=dtype, output_loading_info=True, **OFFLINE
        )
        # transformers fills these with random numbers, so each worker would give answers of its own.
        if missing := sorted(key for key in report["missing_keys"] if not self.unused_weights.search(key)):
            raise ConfigError(f"the checkpoint has no weights for {quote(missing)}; train the model before packing it")
        return model.to(self.device).eval()


def _naming_the_extra(error: ImportError) -> Exception:
    """Python names a missing module in `error.name`. transformers, which checks first, names it only in a sentence."""
    said = re.search(r"requires the (\w+) library", str(error))
    for library, extra in _EXTRA_OF_LIBRARY.items():
        if library.lower() == (said[1] if said else error.name or "").lower():
            return ConfigError(
                f"this model needs {library}; install torchserve-envelopes with its [{extra}] extra, "
                f'as in: pip install ".[{extra}]"'
            )
    return error
