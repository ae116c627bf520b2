"""`Envelope`, which wraps any handler, and the dialects that ship with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envelopes._protocols import detect
from envelopes._protocols.model import Model
from envelopes._tensors.messages import Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.calls import HandleFunction
from envelopes._worker.driving import entry_point
from envelopes._worker.loading import check_unpacked_archive, load_model
from envelopes._worker.predictor import Predictor, PredictsTensors, only_calls_envelope
from envelopes._worker.reader import Reader
from envelopes._worker.row_calls import RowCalls, is_vision_handler
from envelopes._worker.service import Service
from envelopes._worker.tensor_calls import TensorCalls
from envelopes._worker.warm_up import warm_up


class Wrapper(ABC):
    """An entry point that makes an envelope for a handler once it has a context."""

    @abstractmethod
    def envelope(self) -> Envelope | None: ...


class _Binding:
    """What an envelope knows of its handler. It is kept apart, so that a subclass may use any private name."""

    def __init__(self, handle_fn: HandleFunction, dialect: str) -> None:
        self.handle_fn = handle_fn
        self.dialect = dialect
        self.model = Model()
        self.entry_point: HandleFunction | None = None


class Envelope:
    """Wraps a handler's entry point, and owns batching and fault isolation.

    A dialect is a subclass with `parse_input` and `format_output`. Both see one request at a time and keep nothing;
    what the second must know from the first travels in `Request.reply_options`. As they stand here, they are `auto`.
    """

    def __init__(self, handle_fn: HandleFunction) -> None:
        check_unpacked_archive(Path.cwd())  # a worker runs in its model's folder
        dialect = next((name for name, cls in DIALECTS.items() if name != "auto" and isinstance(self, cls)), "")
        self._envelopes_binding = _Binding(handle_fn, dialect)

    def parse_input(self, message: Message) -> Request | None:
        """Raises `RequestError` for a faulty request. None sends it to a row handler as with no envelope."""
        binding = self._envelopes_binding
        return detect.parse(message, binding.model, binding.dialect)

    def format_output(self, outputs: Outputs[Tensor], request: Request) -> Reply:
        return detect.render(outputs, request, self._envelopes_binding.model)

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """TorchServe's entry point: one body for each row, or a coroutine that gives them if the worker is async."""
        binding = self._envelopes_binding
        if data is None:
            return binding.handle_fn(None, context)
        if binding.entry_point is None:
            binding.entry_point = _bound(self, context)
        return binding.entry_point(data, context)


def load(envelope: Envelope, context: Any) -> None:
    """For handlers that bring their envelope, and so have a context before the first request."""
    binding = envelope._envelopes_binding
    binding.entry_point = _bound(envelope, context)
    if binding.entry_point is not binding.handle_fn and type(envelope).parse_input is Envelope.parse_input:
        warm_up(binding.entry_point, binding.model, context)


def _bound(envelope: Envelope, context: Any) -> HandleFunction:
    binding = envelope._envelopes_binding
    handle = binding.handle_fn
    handler = getattr(handle, "__self__", handle)
    calls: RowCalls | TensorCalls
    if only_calls_envelope(handle):
        model = binding.model = load_model(context, handler, takes_rows=False)
        predictor = Predictor(handler)
        calls, handle = TensorCalls(predictor, model, envelope.format_output), predictor.describe
    elif brings_envelope(handler):
        return handle
    else:
        model = binding.model = load_model(context, handler, takes_rows=True)
        if not model.settings.enabled:
            return handle
        calls = RowCalls(handle, model, envelope.format_output, is_vision_handler(handler))
    has_built_in_parser = type(envelope).parse_input is Envelope.parse_input
    reader = Reader(model, envelope.parse_input, has_built_in_parser, has_built_in_parser and not binding.dialect)
    is_built_in = has_built_in_parser and type(envelope).format_output is Envelope.format_output
    return entry_point(Service(model, reader, calls, handle, context, is_built_in), binding.handle_fn, context)


def brings_envelope(handler: object) -> bool:
    """Such a handler must not be wrapped in a second one."""
    return isinstance(handler, (PredictsTensors, Wrapper))


def is_enveloped(entry_point: HandleFunction) -> bool:
    owner = getattr(entry_point, "__self__", entry_point)
    return isinstance(owner, Envelope) or brings_envelope(owner)


def reaches_envelope_directly(entry_point: HandleFunction) -> bool:
    """Whether the results of `entry_point` are an envelope's own, which no code of the user's gets to see first."""
    owner = getattr(entry_point, "__self__", entry_point)
    if isinstance(owner, Envelope):
        inner = owner._envelopes_binding.handle_fn
        passes_on = brings_envelope(getattr(inner, "__self__", inner))
        return type(owner).handle is Envelope.handle and (not passes_on or reaches_envelope_directly(inner))
    if isinstance(owner, Wrapper):
        envelope = owner.envelope()
        return envelope is not None and reaches_envelope_directly(envelope.handle)
    return only_calls_envelope(entry_point)


class OipEnvelope(Envelope):
    """KServe v2, the Open Inference Protocol."""


class TFServingEnvelope(Envelope):
    """TF-Serving's REST predict API, and KServe v1."""


class SageMakerEnvelope(Envelope):
    """Reads by Content-Type and writes by Accept."""


class AutoEnvelope(Envelope):
    """Picks a dialect for each request. One that is in none reaches a row handler as with no envelope."""


DIALECTS: dict[str, type[Envelope]] = {
    "oip": OipEnvelope,
    "tfserving": TFServingEnvelope,
    "sagemaker": SageMakerEnvelope,
    "auto": AutoEnvelope,
}
