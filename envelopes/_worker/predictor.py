"""Calls a `TensorHandler` from outside, so that none of our private names is on a user's class."""

from __future__ import annotations

import inspect
from abc import ABC
from typing import Any, Callable, TypeVar

from envelopes._worker.unread_parameters import UnreadParameters

_Method = TypeVar("_Method", bound=Callable[..., Any])
_enveloping_methods: list[Any] = []


class PredictsTensors(ABC):  # noqa: B024
    """Lets an envelope recognise a `TensorHandler`, which itself depends on the envelope."""


def marked_as_enveloping(method: _Method) -> _Method:
    _enveloping_methods.append(method)
    return method


def only_calls_envelope(handle: Any) -> bool:
    """Whether this is a `TensorHandler`'s `handle`, and no override of it."""
    return getattr(handle, "__func__", None) in _enveloping_methods


class Predictor:
    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._takes_parameters: dict[str, bool] = {}  # by the method's name; filled late, as initialize may set one
        self.unread_parameters = UnreadParameters()

    def call(self, method_name: str, inputs: dict[str, Any], parameters: dict[str, Any], context: Any) -> Any:
        handler = self._handler
        handler.context = context
        method = getattr(handler, method_name)
        if method_name not in self._takes_parameters:
            self._takes_parameters[method_name] = takes_parameters(method)
        if self._takes_parameters[method_name]:
            return method(inputs, parameters)
        if parameters:
            self.unread_parameters.log(parameters, f"{method_name} has no argument named parameters")
        return method(inputs)

    def describe(self, rows: Any, context: Any) -> list[Any]:
        return [self._handler.describe_handle()]


def takes_parameters(method: Callable[..., Any]) -> bool:
    """A second argument with a default and another name, as in `predict(self, inputs, scale=2)`, is not for them."""
    for position, argument in enumerate(inspect.signature(method).parameters.values()):
        if argument.kind is argument.VAR_POSITIONAL:
            return True
        if position == 1 and argument.kind < argument.VAR_POSITIONAL:
            return argument.default is argument.empty or argument.name.startswith("param")
    return False
