"""`Envelope`, which wraps any handler, and the dialects that ship with it."""

from __future__ import annotations

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

from envelopes._core.messages import Message, Reply, Request
from envelopes._core.tensor import Outputs, Tensor
from envelopes._dialects import auto
from envelopes._dialects.model import Model
from envelopes._worker.loading import check_unpacked_archive, load_model
from envelopes._worker.row_calls import HandleFunction, RowCalls, is_vision_handler
from envelopes._worker.service import Service
from envelopes._worker.tensor_calls import TensorCalls


class SelfEnveloped:
    """A handler that brings its own envelope, and so must not be wrapped in a second one."""


class PredictsTensors(SelfEnveloped, ABC):
    """What an envelope needs of a `TensorHandler`."""

    @abstractmethod
    def handle(self, data: Any, context: Any) -> Any: ...

    @abstractmethod
    def _call(self, inputs: dict[str, Any], parameters: dict[str, Any], explain: bool, context: Any) -> Any: ...

    @abstractmethod
    def _describe(self, rows: Any, context: Any) -> list[Any]: ...

    @abstractmethod
    def _overrides_handle(self) -> bool: ...


class Envelope(ABC):
    """Wraps a handler's entry point, and owns batching and fault isolation.

    A dialect is a subclass with `parse_input` and `format_output`. Both see one request at a time and keep nothing;
    what the second must know from the first travels in `Request.reply_options`.
    """

    _passes_the_unreadable = False

    def __init__(self, handle_fn: HandleFunction) -> None:
        check_unpacked_archive(Path.cwd())  # a worker runs in its model's folder
        self._handle_fn = handle_fn
        self._handler = getattr(handle_fn, "__self__", handle_fn)
        self._model = Model()
        self._service: Service | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_awaited = False
        handler = self._handler
        is_direct = isinstance(handler, PredictsTensors) and not handler._overrides_handle()
        self._steps_aside = isinstance(handler, SelfEnveloped) and not is_direct

    @abstractmethod
    def parse_input(self, message: Message) -> Request | None:
        """Raises `RequestError` for a faulty request. None sends it to a row handler as with no envelope."""

    @abstractmethod
    def format_output(self, outputs: Outputs[Tensor], request: Request) -> Reply: ...

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """TorchServe's entry point: one body for each row, or a coroutine that gives them if the worker is async."""
        if data is None or self._steps_aside:
            return self._handle_fn(data, context)
        service = self._service or self._bind(context)
        if self._steps_aside:
            return self._handle_fn(data, context)
        if self._is_awaited:
            return service.serve(data, context, None)
        # With `_run_to_end` nothing suspends, so one step runs the coroutine through, with no event loop.
        try:
            service.serve(data, context, self._run_to_end).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a synchronous batch was suspended")

    def _bind(self, context: Any) -> Service:
        handler = self._handler
        is_tensor_handler = isinstance(handler, PredictsTensors)
        model = self._model = load_model(context, handler, takes_rows=not is_tensor_handler)
        calls: RowCalls | TensorCalls
        handle: HandleFunction
        if isinstance(handler, PredictsTensors):
            calls, handle = TensorCalls(handler._call, model, self.format_output), handler._describe
        else:
            handle = self._handle_fn
            calls = RowCalls(handle, model, self.format_output, is_vision_handler(handler))
        self._steps_aside = model.takes_rows and not model.settings.enabled
        self._is_awaited = bool((context.model_yaml_config or {}).get("asyncCommunication")) or (
            inspect.iscoroutinefunction(self._handle_fn) and asyncio._get_running_loop() is not None
        )
        self._service = Service(model, self.parse_input, calls, handle, self._passes_the_unreadable)
        return self._service

    def _run_to_end(self, awaitable: Awaitable[Any]) -> Any:
        # One loop for the worker's life, since a handler's clients and locks stay bound to the first that they see.
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(awaitable)


class _BuiltInEnvelope(Envelope):
    _dialect = ""

    def parse_input(self, message: Message) -> Request | None:
        model = self._model
        if model.takes_rows and self._dialect and message.headers.get(auto.DIALECT_HEADER) not in auto.PARSERS:
            return auto.PARSERS[self._dialect](message, model)
        return auto.parse(message, model, self._dialect)

    def format_output(self, outputs: Outputs[Tensor], request: Request) -> Reply:
        return auto.render(outputs, request, self._model)


class OipEnvelope(_BuiltInEnvelope):
    """KServe v2, the Open Inference Protocol."""

    _dialect = "oip"


class TFServingEnvelope(_BuiltInEnvelope):
    """TF-Serving's REST predict API, and KServe v1."""

    _dialect = "tfserving"


class SageMakerEnvelope(_BuiltInEnvelope):
    """Reads by Content-Type and writes by Accept."""

    _dialect = "sagemaker"


class AutoEnvelope(_BuiltInEnvelope):
    """Picks a dialect for each request. One that is in none reaches a row handler as with no envelope."""

    _passes_the_unreadable = True


DIALECTS: dict[str, type[Envelope]] = {
    "oip": OipEnvelope,
    "tfserving": TFServingEnvelope,
    "sagemaker": SageMakerEnvelope,
    "auto": AutoEnvelope,
}
