"""`Envelope`, which wraps any handler, and the dialects that ship with it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envelopes._core.messages import Message, Reply, Request
from envelopes._core.tensor import Outputs, Tensor
from envelopes._dialects import auto
from envelopes._dialects.model import Model
from envelopes._worker.calls import HandleFunction
from envelopes._worker.driving import entry_point
from envelopes._worker.loading import check_unpacked_archive, load_model
from envelopes._worker.row_calls import RowCalls, is_vision_handler
from envelopes._worker.service import Service
from envelopes._worker.tensor_calls import TensorCalls
from envelopes._worker.warm_up import warm_up


class SelfEnveloped(ABC):
    """A handler that brings its own envelope, and so must not be wrapped in a second one."""

    @abstractmethod
    def _only_calls_envelope(self, handle_fn: HandleFunction) -> bool: ...


class PredictsTensors(SelfEnveloped):
    """What an envelope needs of a `TensorHandler`, to call it in place of the handler's own envelope."""

    @abstractmethod
    def _call(self, inputs: dict[str, Any], parameters: dict[str, Any], explain: bool, context: Any) -> Any: ...

    @abstractmethod
    def _describe(self, rows: Any, context: Any) -> list[Any]: ...


class Envelope:
    """Wraps a handler's entry point, and owns batching and fault isolation.

    A dialect is a subclass with `parse_input` and `format_output`. Both see one request at a time and keep nothing;
    what the second must know from the first travels in `Request.reply_options`. As they stand here, they are `auto`.
    """

    _dialect = ""

    def __init__(self, handle_fn: HandleFunction) -> None:
        check_unpacked_archive(Path.cwd())  # a worker runs in its model's folder
        self._handle_fn = handle_fn
        self._model = Model()
        self._entry_point: HandleFunction | None = None

    def parse_input(self, message: Message) -> Request | None:
        """Raises `RequestError` for a faulty request. None sends it to a row handler as with no envelope."""
        model = self._model
        if model.takes_rows and self._dialect and message.headers.get(auto.DIALECT_HEADER) not in auto.PARSERS:
            return auto.PARSERS[self._dialect](message, model)
        return auto.parse(message, model, self._dialect)

    def format_output(self, outputs: Outputs[Tensor], request: Request) -> Reply:
        return auto.render(outputs, request, self._model)

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """TorchServe's entry point: one body for each row, or a coroutine that gives them if the worker is async."""
        if data is None:
            return self._handle_fn(None, context)
        if self._entry_point is None:
            self._entry_point = self._bound(context)
        return self._entry_point(data, context)

    def _load(self, context: Any) -> None:
        """For handlers that bring their envelope, and so have a context before the first request."""
        self._entry_point = self._bound(context)
        if self._entry_point is not self._handle_fn and self._has_built_in_parser():
            warm_up(self._entry_point, self._model, context)

    def _bound(self, context: Any) -> HandleFunction:
        handle = self._handle_fn
        handler = getattr(handle, "__self__", handle)
        calls: RowCalls | TensorCalls
        if isinstance(handler, PredictsTensors) and handler._only_calls_envelope(handle):
            self._model = load_model(context, handler, takes_rows=False)
            calls, handle = TensorCalls(handler._call, self._model, self.format_output), handler._describe
        elif isinstance(handler, SelfEnveloped):
            return handle
        else:
            self._model = load_model(context, handler, takes_rows=True)
            if not self._model.settings.enabled:
                return handle
            calls = RowCalls(handle, self._model, self.format_output, is_vision_handler(handler))
        is_auto = self._has_built_in_parser() and not self._dialect
        return entry_point(Service(self._model, self.parse_input, calls, handle, is_auto), self._handle_fn, context)

    def _has_built_in_parser(self) -> bool:
        return type(self).parse_input is Envelope.parse_input


def is_enveloped(entry_point: HandleFunction) -> bool:
    return isinstance(getattr(entry_point, "__self__", entry_point), (Envelope, SelfEnveloped))


def reaches_envelope_directly(entry_point: HandleFunction) -> bool:
    """Whether the results of `entry_point` are an envelope's own, which no code of the user's gets to see first."""
    owner = getattr(entry_point, "__self__", entry_point)
    if isinstance(owner, Envelope):
        inner = owner._handle_fn
        passes_on = isinstance(getattr(inner, "__self__", inner), SelfEnveloped)
        return type(owner).handle is Envelope.handle and (not passes_on or reaches_envelope_directly(inner))
    return isinstance(owner, SelfEnveloped) and owner._only_calls_envelope(entry_point)


class OipEnvelope(Envelope):
    """KServe v2, the Open Inference Protocol."""

    _dialect = "oip"


class TFServingEnvelope(Envelope):
    """TF-Serving's REST predict API, and KServe v1."""

    _dialect = "tfserving"


class SageMakerEnvelope(Envelope):
    """Reads by Content-Type and writes by Accept."""

    _dialect = "sagemaker"


class AutoEnvelope(Envelope):
    """Picks a dialect for each request. One that is in none reaches a row handler as with no envelope."""


DIALECTS: dict[str, type[Envelope]] = {
    "oip": OipEnvelope,
    "tfserving": TFServingEnvelope,
    "sagemaker": SageMakerEnvelope,
    "auto": AutoEnvelope,
}
