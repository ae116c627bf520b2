"""Runs an ONNX graph on ONNX Runtime: a user's own file, or one that `pack` made of a torch model.

A recipe's `graph` names its `file`. If it stands in for a torch model, the recipe also says which inputs it is known to
be right for, and torch answers all others:

- `shapes`: each input's sizes, as numbers or as symbols; axes of one symbol have one size
- `ranges`: the least and the most of each symbol
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError

logger = logging.getLogger("envelopes.packed")

_GPU = "CUDAExecutionProvider"
_OWN_FAULTS = ("allocat", "CUDA", "CUDNN", "CUBLAS")  # words of errors that no request is to blame for
_LOG_NOTHING = 4  # what fails is raised as well


class Graph:
    def __init__(self, folder: Path, recipe: Mapping[str, Any], gpu_id: int | None = None) -> None:
        self._path, self._recipe = folder / recipe["file"], recipe
        self._gpu_id = gpu_id if torch.cuda.is_available() else None
        self._open()
        self.input_names = [one.name for one in self.session.get_inputs()]
        self.output_names = [one.name for one in self.session.get_outputs()]

    def takes(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        if "shapes" not in self._recipe:
            return True
        shapes, ranges = self._recipe["shapes"], self._recipe["ranges"]
        if inputs.keys() != shapes.keys():
            return False
        sizes: dict[str, int] = {}
        for name, tensor in inputs.items():
            if tensor.ndim != len(shapes[name]):
                return False
            for size, known in zip(tensor.shape, shapes[name]):
                least, most = ranges.get(known) or (known, known)
                if not least <= size <= most or sizes.setdefault(known, size) != size:
                    return False
            # Its kernels, such as that of relu, may turn a NaN into a number.
            if tensor.is_floating_point() and not np.isfinite(tensor.numpy()).all():
                return False
        return True

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if "token_type_ids" in self.input_names and "token_type_ids" not in inputs:  # transformers' default
            inputs = {**inputs, "token_type_ids": torch.zeros_like(inputs["input_ids"])}
        results = self.run({name: inputs[name].cpu().numpy() for name in self.input_names})
        return {name: torch.from_numpy(result) for name, result in results.items()}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        if self._threads != torch.get_num_threads() and self._gpu_id is None:  # workers have come or gone
            self._open()
        try:
            return dict(zip(self.output_names, self.session.run(self.output_names, inputs)))
        except self._misfits as error:
            if any(word in str(error) for word in _OWN_FAULTS):
                raise
            # The graph ran its sample when it was packed, so the complaint is about the request.
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in inputs.items())
            raise RequestError(f"the model cannot take {shapes}: {_complaint(error)}") from None

    def _open(self) -> None:
        try:
            import onnxruntime
            from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
        except ImportError as error:
            advice = "install torchserve-envelopes[onnx]"
            raise ConfigError(f"an ONNX model needs onnxruntime ({error}); {advice}") from None
        self._misfits = Fail, InvalidArgument, RuntimeException
        options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
        options.log_severity_level = _LOG_NOTHING
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the server needs the cores
        has_gpu = self._gpu_id is not None and _GPU in onnxruntime.get_available_providers()
        providers = [*[(_GPU, {"device_id": self._gpu_id})] * has_gpu, "CPUExecutionProvider"]
        slower = [] if has_gpu else ["SkipLayerNormFusion"]  # on a CPU, the fused kernel is slower than its parts
        self.session = onnxruntime.InferenceSession(self._path, options, providers, disabled_optimizers=slower)
        self._threads: int = threads
        if self._gpu_id is not None and _GPU not in self.session.get_providers():
            logger.warning("The ONNX model runs on the CPU; to use the GPU, install onnxruntime-gpu for onnxruntime")


def _complaint(error: Exception) -> str:
    """Without the place in onnxruntime's C++ source, and the signature there, that some errors start with."""
    text = " ".join(str(error).rpartition("Status Message: ")[2].split())
    return text.rpartition(" was false. ")[2].rpartition("[ONNXRuntimeError] : ")[2][:300]
