"""A TorchServe that somebody else runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Callable, NoReturn, TypeVar

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.plan import ModelPlan
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import Addresses, ModelKey, TokenRefused, TorchServeApi
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.following import Follower
from envelopes._engine.torchserve.frontend_engine import FrontendEngine
from envelopes._protocols.call import Call

_Answer = TypeVar("_Answer")

_FOLLOW_SECONDS = 0.5
_BETWEEN_LOOKS_SECONDS = 0.1  # however many callers ask, TorchServe is asked no more often
_MOST_MISSES = 8
_MOST_TRIES = 3


class AttachedEngine(FrontendEngine):
    def __init__(self, addresses: Addresses) -> None:
        super().__init__()
        self.api = TorchServeApi(addresses)
        self._addresses = addresses
        self._follower = Follower(self.api, self.catalogue)
        self._doubted: set[str] = set()
        self._next_look: asyncio.Future[None] | None = None
        self._looking = asyncio.Lock()
        self._next_look_time = 0.0

    async def check_addresses(self) -> None:
        is_healthy = await _check_address(self._addresses.call, self.api.is_healthy)
        await _check_address(self._addresses.management, self.api.default_urls)
        await self.refresh()
        for servable, followed in self._follower.followed.items():
            servable.is_required = True
            if not is_healthy:  # so a model with no worker has not just begun to load
                followed.revival.note_failure()

    async def start(self) -> None:
        pass  # its models are loaded already

    async def close(self) -> None:
        await self.cancel_background()
        await self.api.close()

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        return asyncio.ensure_future(self._relay(servable, call))

    async def _relay(self, servable: Servable, call: Call) -> Outcome:
        """A request is sent to the default version as we know it. If that is taken away under it, it goes to the next.

        It is sent again only once TorchServe has confirmed that, and has thus ended any worker that had begun on it.
        """
        tries = 0
        while True:
            try:
                return await self._follower.followed[servable].traffic.relay(call)
            except Refusal as refusal:
                tries += 1
                if isinstance(refusal, Unreachable) or not refusal.kind or tries == _MOST_TRIES:
                    raise
                await self.refresh(servable.name)
                if servable in self._follower.followed and not servable.is_switched_off:
                    raise
            servable = self.catalogue.find(servable.name, servable.version if call.names_version else "")
            if not servable.takes_requests:
                raise servable.unavailable()

    def key_of(self, servable: Servable) -> ModelKey:
        return ModelKey(servable.name, servable.version)

    def answers_describe(self, servable: Servable) -> bool:
        return servable in self._follower.followed and self._follower.followed[servable].answers_describe

    async def refresh(self, name: str = "") -> None:
        """Returns with what TorchServe has said since this was called."""
        self._doubted.add(name)
        if self._next_look is None:
            self._next_look = self.in_background(self._look())
        await asyncio.shield(self._next_look)  # other callers wait for it too

    async def load(self, plan: ModelPlan) -> Servable:
        _refuse_change()

    async def unload(self, servable: Servable) -> None:
        _refuse_change()

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        _refuse_change()

    async def lost(self) -> str:
        misses = 0
        while misses < _MOST_MISSES:
            await asyncio.sleep(_FOLLOW_SECONDS)
            await self.refresh()
            misses = misses + 1 if self._follower.is_unreachable else 0
        return "TorchServe no longer answers; start it again, and then this command"

    async def _look(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._looking:
            await asyncio.sleep(self._next_look_time - loop.time())
            doubted, self._doubted, self._next_look = self._doubted, set(), None
            started = loop.time()
            await self._follower.look(doubted)
            # Slow looks get as long a rest, so that callers cannot keep nvidia-smi running.
            self._next_look_time = loop.time() + min(max(_BETWEEN_LOOKS_SECONDS, loop.time() - started), 1)


def _refuse_change() -> NoReturn:
    raise Refusal(400, "behind --attach, models are changed through that TorchServe's own management API")


async def _check_address(address: str, ask: Callable[[], Awaitable[_Answer]]) -> _Answer:
    try:
        return await ask()
    except TokenRefused as refusal:
        raise LaunchError(str(refusal)) from None
    except Refusal as refusal:
        advice = "start TorchServe, and give its inference address and then its management address"
        raise LaunchError(f"cannot attach to {address} ({refusal}); {advice}") from None
