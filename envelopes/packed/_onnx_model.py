"""Serves an ONNX file through onnxruntime. Its recipe holds nothing more, since the graph names its own tensors."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Outputs
from envelopes.packed._model import PackedModel, check_parameter_names, decoded, logger

_GPU = "CUDAExecutionProvider"
_OWN_FAULTS = ("allocat", "CUDA", "CUDNN", "CUBLAS")  # words of errors that no request is to blame for
_LOG_NOTHING = 4  # what fails is raised as well


class OnnxModel(PackedModel):
    def load(self, context: Any) -> None:
        properties = context.system_properties
        path = os.path.join(properties["model_dir"], context.manifest["model"]["serializedFile"])
        self.model = open_session(path, properties.get("gpu_id"))
        self._output_names = [output.name for output in self.model.get_outputs()]

    def predict(self, inputs: dict[str, Array], parameters: dict[str, Any]) -> Outputs[Any]:
        check_parameter_names(parameters)
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

        # onnxruntime would take bytes for the text of their repr.
        texts = {name: array for name, array in inputs.items() if array.dtype == object}
        feed = {name: np.array(decoded(name, array), object).reshape(array.shape) for name, array in texts.items()}
        try:
            results = self.model.run(None, {**inputs, **feed})
        except (Fail, InvalidArgument, RuntimeException) as error:
            if any(word in str(error) for word in _OWN_FAULTS):
                raise
            # The graph ran its sample when it was packed, so the complaint is about the request.
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in inputs.items())
            raise RequestError(f"the model cannot take {shapes}: {_complaint(error)}") from None
        outputs: Outputs[Any] = Outputs({})
        for name, result in zip(self._output_names, results):
            if type(result) is list and all(type(row) is dict for row in result):  # a classifier's ZipMap
                outputs[name] = json_tensor(name, result, (len(result),))
            elif result is not None:
                outputs[name] = result
        return outputs


def open_session(path: str, gpu_id: int | None) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ConfigError(f"an ONNX model needs onnxruntime ({error}); install torchserve-envelopes[onnx]") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_NOTHING
    options.intra_op_num_threads = torch.get_num_threads()  # so that OMP_NUM_THREADS holds for every kind of model
    wants_gpu = gpu_id is not None and torch.cuda.is_available()
    gpu = [(_GPU, {"device_id": gpu_id})] if wants_gpu and _GPU in onnxruntime.get_available_providers() else []
    session = onnxruntime.InferenceSession(path, options, providers=[*gpu, "CPUExecutionProvider"])
    if wants_gpu and _GPU not in session.get_providers():
        logger.warning("The ONNX model runs on the CPU; to use the GPU, install onnxruntime-gpu instead of onnxruntime")
    return session


def _complaint(error: Exception) -> str:
    """Without the place in onnxruntime's C++ source, and the signature there, that some errors start with."""
    text = " ".join(str(error).rpartition("Status Message: ")[2].split())
    return text.rpartition(" was false. ")[2].rpartition("[ONNXRuntimeError] : ")[2][:300]
