"""A TorchServe that somebody else runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Callable

from envelopes._engines.errors import LaunchError, Refusal
from envelopes._engines.plan import ModelPlan
from envelopes._engines.servable import Servable
from envelopes._engines.torchserve.api import Addresses, TokenRefused, TorchServeApi
from envelopes._engines.torchserve.frontend_engine import FrontendEngine

_FOLLOW_SECONDS = 1
_MOST_MISSES = 4


class AttachedEngine(FrontendEngine):
    def __init__(self, addresses: Addresses) -> None:
        super().__init__()
        self.api = TorchServeApi(addresses)
        self._addresses = addresses

    async def check_addresses(self) -> None:
        await _check_address(self._addresses.inference, self.api.ping)
        await _check_address(self._addresses.management, self.api.model_names)
        self.is_following = True
        await self.refresh()
        for servable in self.catalogue.servables():
            servable.is_required = True

    async def start(self) -> None:
        await self.refresh()

    async def close(self) -> None:
        await self.api.close()

    async def load(self, plan: ModelPlan) -> Servable:
        raise Refusal(400, "behind --attach, models are registered with that TorchServe's own management API")

    async def lost(self) -> str:
        """Others may change a TorchServe that is not our child, or stop it, and it tells nobody."""
        misses = 0
        while misses < _MOST_MISSES:
            await asyncio.sleep(_FOLLOW_SECONDS)
            await self.refresh()
            misses = misses + 1 if self.is_unreachable else 0
        return "TorchServe no longer answers; start it again, and then this command"


async def _check_address(address: str, ask: Callable[[], Awaitable[object]]) -> None:
    try:
        await ask()
    except TokenRefused as refusal:
        raise LaunchError(str(refusal)) from None
    except Refusal as refusal:
        advice = "start TorchServe, and give its inference address and then its management address"
        raise LaunchError(f"cannot attach to {address} ({refusal}); {advice}") from None
