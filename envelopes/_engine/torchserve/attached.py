"""The engine in front of a running TorchServe, which tells nobody of a change, and so must be asked.

Listing the models is cheap, and shows which have come, gone or got another default archive. Describing one runs
nvidia-smi for each of its GPU workers. So a model is described when the list has changed for it, while it is loading
or draining, when a request has found it otherwise than we thought, and else seldom.
"""

from __future__ import annotations

import asyncio
import json
import math
import time
from typing import NamedTuple

from envelopes._archive import WORKFLOW_VERSION
from envelopes._engine.console import say
from envelopes._engine.engine import Engine, Outcome
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import Registration, TokenRefused, TorchServeApi
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.remote_model import RemoteModel
from envelopes._protocols.call import Call
from envelopes._schema.schema import Schema
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import Reply, error_text

_FOLLOW_SECONDS = 0.5
_BETWEEN_LOOKS_SECONDS = 0.1  # however many callers ask, TorchServe is asked no more often
_STALE_SECONDS = 1.5
_SETTLED_SECONDS, _SETTLED_GPU_SECONDS = 5, 60
_MOST_MISSES = 8
_MOST_TRIES = 3


class _Described(NamedTuple):
    """What was last said about one name."""

    default_url: str = ""
    registrations: tuple[Registration, ...] = ()  # the default first
    at: float = -math.inf
    changed_at: float = -math.inf


class AttachedEngine(Engine):
    def __init__(self, api: TorchServeApi) -> None:
        super().__init__()
        self.api = api
        self.models: dict[Servable, RemoteModel] = {}
        self._described: dict[str, _Described] = {}
        self._doubted: set[str] = set()
        self._next_look: asyncio.Future[None] | None = None
        self._next_look_time = 0.0
        self._listed_at = math.inf  # when the last look that came through began
        self._looking = asyncio.Lock()
        self._failures = self._misses = 0  # looks in a row that failed, and that found nobody there

    async def attach(self) -> None:
        address, advice = "", "start TorchServe, and give its inference address and then its management address"
        try:
            address = self.api.addresses.inference
            is_healthy = await self.api.is_healthy()
            address = self.api.addresses.management
            await self.api.listed()
        except TokenRefused as refusal:
            raise LaunchError(str(refusal)) from None
        except Refusal as refusal:
            raise LaunchError(f"cannot attach to {address} ({refusal}); {advice}") from None
        await self.refresh()
        for servable, model in self.models.items():
            servable.is_required = True
            if not (is_healthy or servable.is_ready):  # so it has not just begun to load
                model.note_failure()

    async def start(self) -> None:
        pass  # its models are loaded already

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self.api.close()

    def infer(self, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        if call.fields and not self.catalogue.is_default(servable):
            raise Refusal(501, "TorchServe gives a request with a query only to the default version; end the split")
        return asyncio.ensure_future(self._infer(self.models[servable], call))

    async def describe(self, servable: Servable) -> Reply:
        if not (servable.takes_requests and servable in self.models):
            raise servable.unavailable()
        response = await self.models[servable].describe([])
        if not response.body.startswith(b"["):
            raise Refusal(response.status, error_text(response.status, response.body))
        metadata = json.loads(response.body)[0].get("customizedMetadata")
        return Reply(b"" if metadata is None else write_json(metadata), status=response.status)

    async def schema(self, servable: Servable) -> Schema:
        model = self.models.get(servable)
        if servable.schema is None and model and servable.is_ready:
            stored = servable.plan.archive.schema if servable.plan else Schema()
            servable.schema = await model.schema() if model.answers_describe else stored
        if servable.schema is None or not servable.has_loaded:
            raise servable.unavailable()
        return servable.schema

    async def own_metrics(self) -> bytes:
        return await self.api.metrics()

    async def refresh(self, name: str = "") -> None:
        await self.look(name)

    async def lost(self) -> str:
        while self._misses < _MOST_MISSES:
            await asyncio.sleep(_FOLLOW_SECONDS)
            await self.look()
        return "TorchServe no longer answers; start it again, and then this command"

    async def look(self, *doubted: str) -> None:
        """Returns with what TorchServe has said since this was called. `doubted` are names to describe in any case."""
        self._doubted.update(doubted)
        if self._next_look is None:
            self._next_look = self.in_background(self._look_in_turn())
        await asyncio.shield(self._next_look)  # other callers wait for it too

    def adopt(self, found: list[Registration], workflows: list[str]) -> None:
        """Makes the catalogue like TorchServe's."""
        known = {(one.name, one.version, one.is_workflow): model for one, model in self.models.items()}
        current: dict[Servable, RemoteModel] = {}

        def keep(name: str, version: str, is_workflow: bool) -> RemoteModel:
            servable = Servable(name, version, None, is_workflow)
            model = known.get((name, version, is_workflow)) or RemoteModel(self.api, servable, name, version)
            current[model.servable] = model
            return model

        for one in (one for one in found if not one.name.startswith(tuple(f"{name}__" for name in workflows))):
            old = known.get(key := (one.name, one.version, False))
            if old and old.has_new_workers([one]) and not old.is_being_revived:
                # It may have been removed and registered again, with another archive, and its old queue dropped. Those
                # requests go to the default. The default's own stay, since they may well be in the new queue.
                old.servable.schema, old.servable.has_loaded, old.servable.is_required = None, False, False
                if self._described[one.name].registrations[0] is not one:
                    del known[key]
            model = keep(*key)
            model.servable.settings = one.settings
            model.answers_describe, model.retry_seconds = one.answers_describe, one.retry_seconds
            model.update([one])
        for name in workflows:
            keep(name, WORKFLOW_VERSION, True).update([one for one in found if one.name.startswith(f"{name}__")])
        self.catalogue.replace_all(current)
        self.catalogue.trouble = ""
        for servable, model in self.models.items():
            if servable not in current or servable.is_switched_off:
                model.recall()
        self.models = current

    def knows_defaults(self) -> bool:
        """A call that waits for workers blocks a Java thread, and any look that shares it, for as long as they load.

        Until a look comes through, TorchServe chooses the default, so that a rollback is not held up too.
        """
        return time.monotonic() - self._listed_at < _STALE_SECONDS

    def note_failed_look(self, refusal: Refusal) -> None:
        """One look may fail in a rollout: a call that waits for workers holds up others on the same Java thread."""
        self._failures, self._misses = self._failures + 1, self._misses + 1 if isinstance(refusal, Unreachable) else 0
        if self._misses or self._failures >= _MOST_TRIES or not self.models:
            self.catalogue.trouble, self._described = str(refusal), {}

    async def _infer(self, model: RemoteModel, call: Call, tries: int = 1) -> Outcome:
        """A request is sent to the default version as we know it. If that is taken away under it, it goes to the next.

        It is sent again only once TorchServe has confirmed that, and has thus ended any worker that had begun on it.
        """
        servable = model.servable
        try:
            return await model.infer(call, call.names_version or self.knows_defaults())
        except Refusal as refusal:
            if isinstance(refusal, Unreachable) or not refusal.kind or tries == _MOST_TRIES:
                raise
            await self.refresh(servable.name)
            if servable in self.models and not servable.is_switched_off:
                raise
        servable = self.catalogue.find(servable.name, servable.version if call.names_version else "")
        if not servable.takes_requests:
            raise servable.unavailable()
        return await self._infer(self.models[servable], call, tries + 1)

    async def _look_in_turn(self) -> None:
        async with self._looking:
            await asyncio.sleep(max(self._next_look_time - time.monotonic(), 0))
            doubted, self._doubted, self._next_look = self._doubted, set(), None
            started = time.monotonic()
            try:
                await self._look(doubted, started)
                self._failures = self._misses = 0
            except Refusal as refusal:
                self.note_failed_look(refusal)
            # Slow looks get as long a rest, so that callers cannot keep nvidia-smi running.
            now = time.monotonic()
            self._next_look_time = now + min(max(_BETWEEN_LOOKS_SECONDS, now - started), 1)

    async def _look(self, doubted: set[str], started: float) -> None:
        urls, workflows = await self.api.listed(), await self.api.listed("workflow")
        described = {name: self._described.get(name, _Described()) for name in urls}
        for name, last in described.items():
            if name in doubted or urls[name] != last.default_url or self._is_due(name, last):
                described[name] = await self._describe(name, urls[name], last)
        self._described, self._listed_at = described, started
        self.adopt([one for last in described.values() for one in last.registrations], list(workflows))
        for model in list(self.models.values()):
            if model.is_given_up() and described.get(model.name, _Described()).at >= started:
                say(f"{model.servable.title} has had no worker for its maxRetryTimeoutInSec, so it gets new ones.")
                model.is_being_revived = True
                self._doubted.add(model.name)
                await asyncio.shield(self._revive(model))

    async def _revive(self, model: RemoteModel) -> None:
        await model.scale(0, 0)
        await model.scale(*model.servable.settings[:2])

    def _is_due(self, name: str, last: _Described) -> bool:
        now, found = time.monotonic(), last.registrations
        others = [self.models[one] for one in self.catalogue.versions(name) if not self.catalogue.is_default(one)]
        if not found or not all(one.is_settled for one in found):
            wait = min((now - last.changed_at) / 20, _SETTLED_SECONDS)
        elif now - last.changed_at < _SETTLED_SECONDS or any(one.longest_wait > _SETTLED_SECONDS for one in others):
            wait = 0  # one step of a rollout is soon followed by the next
        else:
            has_gpu = any(worker.gpu_id is not None for one in found for worker in one.workers)
            wait = _SETTLED_GPU_SECONDS if has_gpu else _SETTLED_SECONDS
        return now - last.at >= wait

    async def _describe(self, name: str, default_url: str, last: _Described) -> _Described:
        found = await self.api.registrations(name)
        defaults = [one for one in found if one.url == default_url]
        if len(found) > 1 and len(defaults) != 1:  # one file has held several versions in turn
            defaults = await self.api.registrations(name, "")
        found.sort(key=lambda one: one.version not in [default.version for default in defaults])
        # A model that is first seen while it loads is in the middle of a change too.
        is_loading, now = not all(one.is_settled for one in found), time.monotonic()
        has_changed = tuple(found) != last.registrations and (last.registrations or is_loading)
        return _Described(default_url, tuple(found), now, now if has_changed else last.changed_at)
