"""KServe v2, TF-Serving and SageMaker protocols for TorchServe handlers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envelopes._client.client import Client as Client
    from envelopes._client.errors import ClientError as ClientError
    from envelopes._pipelines.model import Model as Model
    from envelopes._schema.schema import Schema as Schema
    from envelopes._schema.spec import TensorSpec as TensorSpec
    from envelopes._schema.translator import Translator as Translator
    from envelopes._tensors.errors import RequestError as RequestError
    from envelopes._tensors.messages import Message as Message
    from envelopes._tensors.messages import Reply as Reply
    from envelopes._tensors.messages import Request as Request
    from envelopes._tensors.tensor import Outputs as Outputs
    from envelopes._tensors.tensor import Tensor as Tensor
    from envelopes._worker.envelope import AutoEnvelope as AutoEnvelope
    from envelopes._worker.envelope import Envelope as Envelope
    from envelopes._worker.envelope import OipEnvelope as OipEnvelope
    from envelopes._worker.envelope import SageMakerEnvelope as SageMakerEnvelope
    from envelopes._worker.envelope import TFServingEnvelope as TFServingEnvelope
    from envelopes._worker.tensor_handler import TensorHandler as TensorHandler
    from envelopes._worker.wrapping import wrap as wrap

__version__ = "0.2.0"

# Imported on first use, so that the command line starts without numpy.
_HOMES = {
    "AutoEnvelope": "_worker.envelope",
    "Client": "_client.client",
    "ClientError": "_client.errors",
    "Envelope": "_worker.envelope",
    "Message": "_tensors.messages",
    "Model": "_pipelines.model",
    "OipEnvelope": "_worker.envelope",
    "Outputs": "_tensors.tensor",
    "Reply": "_tensors.messages",
    "Request": "_tensors.messages",
    "RequestError": "_tensors.errors",
    "SageMakerEnvelope": "_worker.envelope",
    "Schema": "_schema.schema",
    "TFServingEnvelope": "_worker.envelope",
    "Tensor": "_tensors.tensor",
    "TensorHandler": "_worker.tensor_handler",
    "TensorSpec": "_schema.spec",
    "Translator": "_schema.translator",
    "wrap": "_worker.wrapping",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
