"""What the two engines on a Java frontend share."""

from __future__ import annotations

import asyncio
import json
from abc import abstractmethod
from collections.abc import Coroutine
from typing import Any, TypeVar

from envelopes._engine.engine import Engine
from envelopes._engine.errors import Refusal, error_text
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import ModelKey, TorchServeApi
from envelopes._schema.schema import Schema
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import Reply

_Result = TypeVar("_Result")


class FrontendEngine(Engine):
    api: TorchServeApi

    def __init__(self) -> None:
        super().__init__()
        self._background: set[asyncio.Future[Any]] = set()

    @abstractmethod
    def key_of(self, servable: Servable) -> ModelKey: ...

    @abstractmethod
    def answers_describe(self, servable: Servable) -> bool:
        """Under sequence or continuous batching, a worker takes no describe call."""

    async def describe(self, servable: Servable) -> Reply:
        if not servable.takes_requests:
            raise servable.unavailable()
        response = await self.api.describe(self.key_of(servable), [])
        if not response.body.startswith(b"["):
            raise Refusal(response.status, error_text(response.status, response.body))
        metadata = json.loads(response.body)[0].get("customizedMetadata")
        return Reply(b"" if metadata is None else write_json(metadata), status=response.status)

    async def schema(self, servable: Servable) -> Schema:
        if not (servable.has_loaded and (servable.is_ready or servable.schema is not None)):
            raise servable.unavailable()
        if servable.schema is None:
            if self.answers_describe(servable):
                servable.schema = await self.api.schema(self.key_of(servable))
            else:
                servable.schema = servable.plan.archive.schema if servable.plan else Schema()
        return servable.schema

    async def own_metrics(self) -> bytes:
        return await self.api.own_metrics()

    def in_background(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def cancel_background(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
