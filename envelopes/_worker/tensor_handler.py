"""`TensorHandler`, the short way to write a handler."""

from __future__ import annotations

import functools
from abc import abstractmethod
from types import MethodType
from typing import Any

from envelopes._schema.schema import Schema
from envelopes._worker.envelope import AutoEnvelope, PredictsTensors, load, marked_as_enveloping
from envelopes._worker.tensor_calls import takes_parameters


class TensorHandler(PredictsTensors):
    """Subclass it and write `predict`. It speaks every dialect, with or without a `service_envelope`.

    `initialize(context)`, `self.device`, `self.model` and `self.context` are as in TorchServe's BaseHandler.
    Every name that starts with an underscore is free for a subclass to use.
    """

    schema: Schema | None = None
    model: Any = None
    device: Any = None
    context: Any = None
    manifest: Any = None
    mapping: Any = None
    initialized = False

    __envelope: AutoEnvelope | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        handler = super().__new__(cls)
        initialize = handler.initialize

        # Settings are checked, and the example is run, after the subclass's initialize, whether or not that calls ours.
        @functools.wraps(initialize)
        def initialize_and_warm_up(context: Any) -> None:
            handler.context = context
            initialize(context)
            load(handler._envelopes_own(), context)

        vars(handler)["initialize"] = initialize_and_warm_up
        return handler

    def initialize(self, context: Any) -> None:
        """Picks the device, and loads the archive's model if it has one."""
        from envelopes._worker.model_files import load_into

        load_into(self, context)
        self.initialized = True

    @abstractmethod
    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes `(inputs)` or `(inputs, parameters)`, dicts of arrays and of values. Returns or yields outputs."""

    def explain(self, inputs: dict[str, Any], parameters: dict[str, Any]) -> Any:
        """Answers the explain routes, with or without `parameters` as `predict` does. The default predicts."""
        return self.predict(inputs, parameters) if takes_parameters(self.predict) else self.predict(inputs)

    def describe_handle(self) -> dict[str, Any] | None:
        """What TorchServe's describe call returns. None gives the v2 metadata."""
        return None

    @marked_as_enveloping
    def handle(self, data: Any, context: Any) -> Any:
        return self._envelopes_own().handle(data, context)

    def _envelopes_own(self) -> AutoEnvelope:
        if self.__envelope is None:
            # Past any override of `handle`, which ends up here.
            self.__envelope = AutoEnvelope(MethodType(TensorHandler.handle, self))
        return self.__envelope
