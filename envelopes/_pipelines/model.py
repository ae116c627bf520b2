"""`Model`, by which a handler calls another model of its server."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from envelopes._pipelines.link import Link, Order, Part
from envelopes._pipelines.torchserve import TorchServeLink
from envelopes._tensors.datatypes import Array
from envelopes._tensors.tensor import NO_PARAMETERS, Outputs, Parameters
from envelopes._worker.call import CallerLeft
from envelopes._worker.context import current_context


class Model:
    """A part of a pipeline. With no `version`, each call goes where any other caller's would.

    Its methods take and give what `Client`'s do. A `ClientError` that the handler lets through reaches the caller,
    with the part's status and name.
    """

    _link: Link = TorchServeLink()  # until the native engine, `LocalModel` or `pack` puts its own here

    def __init__(self, name: str, version: str | int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a Model takes the name of a model that is served, not {name!r}")
        self._part = Part(name, "" if version is None else str(version))

    def infer(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str | None = None,
    ) -> Outputs[Array]:
        return Model._link.infer(self._order(inputs, outputs, parameters, request_id))

    async def infer_async(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str | None = None,
    ) -> Outputs[Array]:
        return await Model._link.infer_async(self._order(inputs, outputs, parameters, request_id))

    def stream(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str | None = None,
    ) -> _Pieces:
        """For `for` or `async for`. The request is sent when the loop begins, and leaving the loop hangs up."""
        return _Pieces(Model._link, self._order(inputs, outputs, parameters, request_id))

    def __repr__(self) -> str:
        return f"Model({self._part})"

    def _order(self, inputs: Any, outputs: Any, parameters: Parameters | None, request_id: str | None) -> Order:
        context = current_context()
        if context is not None and context.cl_socket.frontend.is_warm_up:
            raise CallerLeft  # the parts may not have loaded, and they warm themselves
        wanted = [outputs] if isinstance(outputs, str) else outputs or ()
        callers, pipeline = (context.cl_socket.calls, context.model_name) if context else ((), "")
        return Order(self._part, inputs, wanted, parameters or NO_PARAMETERS, request_id, callers, pipeline)


class _Pieces:
    def __init__(self, link: Link, order: Order) -> None:
        self._link, self._order = link, order
        self._pieces = link.stream(order)

    def __iter__(self) -> Iterator[Any]:
        return self._pieces

    def __next__(self) -> Any:
        return next(self._pieces)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._link.stream_async(self._order)

    def close(self) -> None:
        self._pieces.close()


def parts_of(handler: Any) -> list[tuple[str, str]]:
    """The models among a handler's attributes, or the globals that a `handle` function names, even in a collection."""
    values: Iterable[Any]
    if inspect.isfunction(handler):
        values = [handler.__globals__.get(name) for name in handler.__code__.co_names]
    else:
        owners = (*type(handler).__mro__[::-1], handler)
        values = {name: value for one in owners for name, value in getattr(one, "__dict__", {}).items()}.values()
    found = []
    for value in values:
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found += [(one._part.name, one._part.version) for one in members if type(one) is Model]
    return sorted(set(found))
