"""Loads the model file of a tensor handler's archive."""

from __future__ import annotations

import os
from typing import Any

import torch

from envelopes._worker.compiling import compile_in_place, compile_options
from envelopes._worker.exported import load_program

_SHARED_WITH_BASE_HANDLER = ("model", "device", "mapping", "map_location", "model_pt_path")


def load_into(handler: Any, context: Any) -> None:
    """Sets what BaseHandler's initialize sets. That one needs a model file, and cannot read a .pt2 file."""
    handler.manifest, handler.model_yaml_config = context.manifest, context.model_yaml_config
    described = (context.manifest or {}).get("model") or {}
    serialized = described.get("serializedFile", "")
    if described.get("modelFile") or serialized.endswith((".pt", ".onnx", ".so")):
        from ts.torch_handler.base_handler import BaseHandler

        loader = BaseHandler()
        loader.initialize(context)
        vars(handler).update({name: getattr(loader, name) for name in _SHARED_WITH_BASE_HANDLER})
        return
    handler.device = device_for(context.system_properties.get("gpu_id"))
    if serialized:
        handler.model_pt_path = os.path.join(context.system_properties["model_dir"], serialized)
    if serialized.endswith(".pt2"):
        handler.model = load_program(handler.model_pt_path, handler.device).module()
        if (options := compile_options(context.model_yaml_config)) is not None:
            compile_in_place(handler.model, options)


def device_for(gpu_id: int | None) -> torch.device:
    if gpu_id is not None and torch.cuda.is_available():
        return torch.device("cuda", gpu_id)
    return torch.device("mps" if gpu_id is not None and torch.backends.mps.is_available() else "cpu")
