"""`Envelope`, which wraps any handler, and the dialects that ship with it."""

from __future__ import annotations

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

from envelopes._protocols import detect
from envelopes._protocols.model import Model
from envelopes._tensors.messages import Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.batcher import Batcher
from envelopes._worker.context import OverlappingContexts
from envelopes._worker.handler_calls import HandleFunction, HandlerCalls
from envelopes._worker.host import Host, warm_up
from envelopes._worker.loading import check_unpacked_archive, load_model
from envelopes._worker.reading import Reader
from envelopes._worker.row_calls import PlainCalls, RowCalls, is_vision_handler
from envelopes._worker.tensor_calls import TensorCalls
from envelopes._worker.torchserve import EntryPoint

_Method = TypeVar("_Method", bound=Callable[..., Any])
_enveloping_methods: list[Any] = []


class Wrapper(ABC):
    """An entry point that makes an envelope for a handler once it has a context."""

    @abstractmethod
    def envelope(self) -> Envelope | None: ...


class PredictsTensors(ABC):  # noqa: B024
    """Lets an envelope recognise a `TensorHandler`, which itself depends on the envelope."""


class _Binding:
    """What an envelope knows of its handler. It is kept apart, so that a subclass may use any private name."""

    def __init__(self, handle_fn: HandleFunction, dialect: str) -> None:
        self.handle_fn = handle_fn
        self.dialect = dialect
        self.model = Model()
        self.batcher: Batcher | None = None  # none if the envelope is off, or the handler brings its own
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
        return (binding.entry_point or _bind(self, context))(data, context)


def load(envelope: Envelope, context: Any) -> None:
    """For handlers that bring their envelope, and so have a context before the first request."""
    binding, entry_point = envelope._envelopes_binding, _bind(envelope, context)
    if binding.batcher is not None and type(envelope).parse_input is Envelope.parse_input:
        warm_up(Host(entry_point, context, binding.batcher), binding.model)


def _bind(envelope: Envelope, context: Any) -> HandleFunction:
    binding = envelope._envelopes_binding
    binding.batcher = _batcher(envelope, context)
    entry_point = binding.entry_point = EntryPoint(binding.batcher, context) if binding.batcher else binding.handle_fn
    return entry_point


def _batcher(envelope: Envelope, context: Any) -> Batcher | None:
    binding = envelope._envelopes_binding
    handle = binding.handle_fn
    handler, takes_rows = getattr(handle, "__self__", handle), not _only_calls_envelope(handle)
    if takes_rows and brings_envelope(handler):
        return None
    model = binding.model = load_model(context, handler, takes_rows)
    if takes_rows and not model.settings.enabled:
        return None
    plain = PlainCalls(handle, model, envelope.format_output, False)
    calls: HandlerCalls
    if takes_rows:
        calls, describe = RowCalls(handle, model, envelope.format_output, is_vision_handler(handler)), handle
        plain.sharing = calls.sharing
    else:
        calls = TensorCalls(handler, model, envelope.format_output)
        describe = calls.describe
    own_parser = None if type(envelope).parse_input is Envelope.parse_input else envelope.parse_input
    is_built_in = own_parser is None and type(envelope).format_output is Envelope.format_output
    reader = Reader(model, context, binding.dialect, own_parser, keeps_layouts=is_built_in and not takes_rows)
    is_awaited = inspect.iscoroutinefunction(handle) and asyncio._get_running_loop() is not None
    is_async = is_awaited or (context.model_yaml_config or {}).get("asyncCommunication")
    contexts = OverlappingContexts(getattr(handle, "__self__", None)) if is_async else None
    max_rows = min(model.settings.max_call_rows, getattr(handler, "_most_shared_rows", None) or 2**62)
    return Batcher(model, reader, calls, plain, describe, max_rows, contexts, is_built_in)


def marked_as_enveloping(method: _Method) -> _Method:
    _enveloping_methods.append(method)
    return method


def _only_calls_envelope(handle: Any) -> bool:
    """Whether this is a `TensorHandler`'s `handle`, and no override of it."""
    return getattr(handle, "__func__", None) in _enveloping_methods


def brings_envelope(handler: object) -> bool:
    """Such a handler must not be wrapped in a second one."""
    return isinstance(handler, (PredictsTensors, Wrapper))


def handler_of(entry_point: HandleFunction) -> object:
    """The user's own object, behind any envelopes."""
    owner = getattr(entry_point, "__self__", entry_point)
    envelope = owner.envelope() if isinstance(owner, Wrapper) else owner
    return handler_of(envelope._envelopes_binding.handle_fn) if isinstance(envelope, Envelope) else owner


def is_enveloped(entry_point: HandleFunction) -> bool:
    owner = getattr(entry_point, "__self__", entry_point)
    return isinstance(owner, Envelope) or brings_envelope(owner)


def batcher_behind(entry_point: HandleFunction, context: Any) -> Batcher | None:
    """The batcher that `entry_point` leads to, unless the user's code stands between, and may see rows or results."""
    owner: Any = getattr(entry_point, "__self__", entry_point)
    if isinstance(owner, Envelope):
        binding = owner._envelopes_binding
        if type(owner).handle is not Envelope.handle:
            return None
        if binding.entry_point is None:
            _bind(owner, context)
        return binding.batcher or batcher_behind(binding.handle_fn, context)
    if isinstance(owner, Wrapper):
        envelope = owner.envelope()
    else:
        envelope = owner._envelopes_own() if _only_calls_envelope(entry_point) else None
    return None if envelope is None else batcher_behind(envelope.handle, context)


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
