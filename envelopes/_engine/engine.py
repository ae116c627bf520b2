"""All that the gateway knows of whatever runs the models."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Callable, Protocol, TypeVar, Union

from envelopes._engine.catalogue import Catalogue
from envelopes._engine.console import say
from envelopes._engine.plan import ModelPlan
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_Result = TypeVar("_Result")


def log_failure(call: Call, message: str) -> None:
    """For a fault that the worker did not live to log."""
    callers_ids = [text for name, text in call.headers.items() if name.lower() == "x-request-id"]
    also = f" (x-request-id {quote(callers_ids[0])})" if callers_ids else ""
    say(f"Request {call.id}{also} failed: {message}")


class Stream(ABC):
    """An answer that comes in chunks. Whoever is given one must close it."""

    last = Reply(b"", {})  # once `read` has given None: what the handler returned in the end, or its error

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.headers = headers

    @abstractmethod
    async def read(self) -> bytes | None:
        """The next chunk, or None at the end. Raises `Refusal` if the stream breaks off."""

    @abstractmethod
    def close(self) -> None:
        """Stops the handler, if it is still at work and the engine can."""


Outcome = Union[Reply, Stream]


class InnerCall(Protocol):
    """A call that a pipeline or a workflow makes on behalf of its callers. Whoever is given one must end it."""

    status: int

    def to(self, name: str, version: str) -> asyncio.Future[Outcome]:
        """As `Engine.infer`, to the version that any other caller would get."""

    def to_node(self, node: Servable) -> asyncio.Future[Outcome]:
        """To a model that the catalogue does not list."""

    def end(self) -> None: ...


class Engine(ABC):
    """What a model answers is a `Reply` or a `Stream`, whatever its status. A failure to get one is a `Refusal`."""

    inner_call: Callable[[Sequence[Call], Call], InnerCall]  # the data plane's; it takes the outer calls first

    def __init__(self) -> None:
        self.catalogue = Catalogue()
        self._background: set[asyncio.Future[Any]] = set()  # which `close` cancels

    @abstractmethod
    async def start(self) -> None:
        """Sets the first models loading. The catalogue shows how they fare."""

    @abstractmethod
    async def close(self) -> None:
        """Ends at once, and leaves no process or file. Requests in flight are refused."""

    @abstractmethod
    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        """Cancelling the future says that the caller has gone. A `Refusal` may be raised at once, or be set on it."""

    @abstractmethod
    async def describe(self, servable: Servable) -> Reply:
        """What the handler answers to TorchServe's describe call."""

    @abstractmethod
    async def schema(self, servable: Servable) -> Schema: ...

    async def load(self, plan: ModelPlan) -> Servable:
        """Lists the model once its workers are ready, in place of any with its name and version, which drains.

        If it fails to load, nothing has changed. This and the next two are not for an attached TorchServe.
        """
        raise NotImplementedError

    async def unload(self, servable: Servable) -> None:
        """Returns when the requests that it had taken are answered, and its workers are gone."""
        raise NotImplementedError

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        """Returns when the new workers are ready, or the spare ones have drained."""
        raise NotImplementedError

    async def set_default(self, servable: Servable) -> None:
        self.catalogue.set_default(servable)

    async def refresh(self, name: str = "") -> None:  # noqa: B027
        """Called before a request is refused, for an engine whose catalogue may lag. `name` is the model's."""

    def queue_depth(self, servable: Servable) -> int | None:
        return None

    @abstractmethod
    async def own_metrics(self) -> bytes:
        """TorchServe's and the handlers' Prometheus metrics, where they are on."""

    async def lost(self) -> str:
        """Returns, with the cause, only if the engine can serve no more."""
        never: asyncio.Future[str] = asyncio.Future()
        return await never

    def in_background(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task
