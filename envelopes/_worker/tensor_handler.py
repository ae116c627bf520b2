"""`TensorHandler`, the short way to write a handler."""

from __future__ import annotations

import functools
import inspect
from abc import abstractmethod
from types import MethodType
from typing import Any, Callable

from envelopes._schema.schema import Schema
from envelopes._worker.calls import HandleFunction
from envelopes._worker.envelope import AutoEnvelope, PredictsTensors


class TensorHandler(PredictsTensors):
    """Subclass it and write `predict`. It speaks every dialect, with or without a `service_envelope`.

    `initialize(context)`, `self.device`, `self.model` and `self.context` are as in TorchServe's BaseHandler.
    """

    schema: Schema | None = None
    model: Any = None
    device: Any = None
    context: Any = None
    manifest: Any = None
    mapping: Any = None
    initialized = False

    __envelope: AutoEnvelope | None = None
    __takes_parameters: dict[bool, bool]  # by whether the method is explain

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        handler = super().__new__(cls)
        handler.__takes_parameters = {}
        initialize = handler.initialize

        # Settings are checked, and the example is run, after the subclass's initialize, whether or not that calls ours.
        @functools.wraps(initialize)
        def initialize_and_warm_up(context: Any) -> None:
            handler.context = context
            initialize(context)
            handler.__own_envelope()._load(context)

        vars(handler)["initialize"] = initialize_and_warm_up
        return handler

    def initialize(self, context: Any) -> None:
        """Picks the device, and loads the archive's model if it has one."""
        from envelopes._worker.model_files import load_into

        load_into(self, context)
        self.initialized = True

    @abstractmethod
    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes `(inputs)` or `(inputs, parameters)`: dicts of arrays and of plain values. Returns the outputs."""

    def explain(self, inputs: dict[str, Any], parameters: dict[str, Any]) -> Any:
        """Answers the explain routes, with or without `parameters` as `predict` does. The default predicts."""
        return self._call(inputs, parameters, False, self.context)

    def describe_handle(self) -> dict[str, Any] | None:
        """What TorchServe's describe call returns. None gives the v2 metadata."""
        return None

    def handle(self, data: Any, context: Any) -> Any:
        return self.__own_envelope().handle(data, context)

    def _call(self, inputs: dict[str, Any], parameters: dict[str, Any], explain: bool, context: Any) -> Any:
        self.context = context
        method: Callable[..., Any] = self.explain if explain else self.predict
        if explain not in self.__takes_parameters:
            self.__takes_parameters[explain] = _takes_parameters(method)
        return method(inputs, parameters) if self.__takes_parameters[explain] else method(inputs)

    def _describe(self, rows: Any, context: Any) -> list[Any]:
        return [self.describe_handle()]

    def _only_calls_envelope(self, handle_fn: HandleFunction) -> bool:
        return getattr(handle_fn, "__func__", None) is TensorHandler.handle

    def __own_envelope(self) -> AutoEnvelope:
        if self.__envelope is None:
            # Past any override of `handle`, which ends up here.
            self.__envelope = AutoEnvelope(MethodType(TensorHandler.handle, self))
        return self.__envelope


def _takes_parameters(method: Callable[..., Any]) -> bool:
    """A second argument with a default and another name, as in `predict(self, inputs, scale=2)`, is not for them."""
    for position, argument in enumerate(inspect.signature(method).parameters.values()):
        if argument.kind is argument.VAR_POSITIONAL:
            return True
        if position == 1 and argument.kind < argument.VAR_POSITIONAL:
            return argument.default is argument.empty or argument.name.startswith("param")
    return False
