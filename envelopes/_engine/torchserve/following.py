"""Keeps a catalogue like that of a TorchServe which others change, and which tells nobody.

Listing the models is cheap, and shows which have come, gone or got another default archive. Describing one runs
nvidia-smi for each of its GPU workers. So a model is described when the list has changed for it, while it is loading
or draining, when a request has found it otherwise than we thought, and else seldom.
"""

from __future__ import annotations

import asyncio
import math
import time

from envelopes._archive import WORKFLOW_VERSION
from envelopes._engine.catalogue import Catalogue
from envelopes._engine.console import say
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._engine.torchserve.api import ModelKey, Registration, TorchServeApi
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.revival import Revival
from envelopes._engine.torchserve.traffic import Traffic

_SETTLED_SECONDS = 5
_SETTLED_GPU_SECONDS = 60
_LONGEST_UNSETTLED_SECONDS = 5
_MOST_FAILURES = 3


class Followed:
    def __init__(self, api: TorchServeApi, servable: Servable) -> None:
        self.key = ModelKey(servable.name, servable.version)
        self.traffic = Traffic(api, servable, self.key)
        self.revival = Revival()
        self.answers_describe = True
        self.is_being_revived = False


class _Described:
    """What was last said about one name."""

    def __init__(self) -> None:
        self.default_url = ""
        self.registrations: list[Registration] = []  # the default first
        self.at = self.changed_at = -math.inf


class Follower:
    def __init__(self, api: TorchServeApi, catalogue: Catalogue) -> None:
        self.followed: dict[Servable, Followed] = {}
        self.is_unreachable = False
        self._api, self._catalogue = api, catalogue
        self._described: dict[str, _Described] = {}
        self._failures = 0

    async def look(self, doubted: set[str]) -> None:
        """`doubted` are names to describe in any case. One call at a time."""
        try:
            urls, workflows = await self._api.default_urls(), await self._api.workflow_names()
            described = {name: self._described.get(name) or _Described() for name in urls}
            for name, url in urls.items():
                if name in doubted or url != described[name].default_url or self._is_due(name, described[name]):
                    await self._describe(name, url, described[name])
            self._described = described
            self._catalogue.trouble, self.is_unreachable, self._failures = "", False, 0
            self._adopt(workflows)
            await self._revive_the_dead()
        except Refusal as refusal:
            self.is_unreachable, self._failures = isinstance(refusal, Unreachable), self._failures + 1
            # One look may fail in a rollout: a call that waits for workers holds up others on the same Java thread.
            if self.is_unreachable or self._failures >= _MOST_FAILURES or not self.followed:
                self._catalogue.trouble, self._described = str(refusal), {}

    def _is_due(self, name: str, described: _Described) -> bool:
        now, workers = time.monotonic(), [worker for one in described.registrations for worker in one.workers]
        others = [one for one in self._catalogue.versions(name) if not self._catalogue.is_default(one)]
        if not described.registrations or not all(one.is_settled for one in described.registrations):
            wait = min((now - described.changed_at) / 20, _LONGEST_UNSETTLED_SECONDS)
        elif now - described.changed_at < _SETTLED_SECONDS or any(self._is_stuck(one) for one in others):
            wait = 0  # one step of a rollout is soon followed by the next
        else:
            wait = _SETTLED_GPU_SECONDS if any(worker.gpu_id is not None for worker in workers) else _SETTLED_SECONDS
        return now - described.at >= wait

    def _is_stuck(self, servable: Servable) -> bool:
        return self.followed[servable].traffic.longest_wait > _SETTLED_SECONDS

    async def _describe(self, name: str, default_url: str, described: _Described) -> None:
        found = await self._api.registrations(name)
        defaults = [one for one in found if one.url == default_url]
        if len(found) > 1 and len(defaults) != 1:  # one file has held several versions in turn
            defaults = await self._api.registrations(name, "")
        found.sort(key=lambda one: one.version not in [default.version for default in defaults])
        described.at = time.monotonic()
        # A model that is first seen while it loads is in the middle of a change too.
        is_loading = not all(one.is_settled for one in found)
        if found != described.registrations and (described.registrations or is_loading):
            described.changed_at = described.at
        described.default_url, described.registrations = default_url, found

    def _adopt(self, workflows: list[str]) -> None:
        found = [one for described in self._described.values() for one in described.registrations]
        known = {(one.name, one.version, one.is_workflow): one for one in self.followed}
        node_prefixes = tuple(f"{workflow}__" for workflow in workflows)
        current: dict[Servable, Followed] = {}

        def keep(name: str, version: str, is_workflow: bool) -> Servable:
            servable = known.get((name, version, is_workflow)) or Servable(name, version, None, is_workflow)
            current[servable] = self.followed.get(servable) or Followed(self._api, servable)
            return servable

        for registration in (one for one in found if not one.name.startswith(node_prefixes)):
            key = registration.name, registration.version, False
            if key in known and self._has_lost_its_queue(known[key], registration):
                del known[key]
            servable = keep(*key)
            _update(servable, current[servable], registration)
        for name in workflows:
            nodes = [one for one in found if one.name.startswith(f"{name}__")]
            keep(name, WORKFLOW_VERSION, True).set_ready(all(node.is_ready for node in nodes))
        self._catalogue.replace_all(current)
        for servable, followed in self.followed.items():
            if servable not in current or servable.is_switched_off:
                followed.traffic.recall()
        self.followed = current

    def _has_lost_its_queue(self, servable: Servable, registration: Registration) -> bool:
        """A version may be removed and registered again between two looks, and TorchServe never answers its old queue.

        Only its new workers show that. It is then followed as another servable, so that those requests go to the
        default. The default's own requests stay, since they may well be in the new queue.
        """
        is_default = self._described[servable.name].registrations[0] is registration
        is_being_revived = self.followed[servable].is_being_revived
        return _has_new_workers(servable, registration) and not (is_default or is_being_revived)

    async def _revive_the_dead(self) -> None:
        """Scaling is the one way to get new workers for a model that TorchServe has given up."""
        for described in self._described.values():
            for registration in described.registrations:
                servable = self._catalogue.lookup(registration.name, registration.version)
                if servable is None or servable.version != registration.version:
                    continue  # a workflow's node
                followed = self.followed[servable]
                is_fresh = time.monotonic() - described.at < 1
                if is_fresh and followed.revival.is_due(servable, registration.retry_seconds):
                    say(f"{servable.title} has had no worker for its maxRetryTimeoutInSec, so it gets new ones.")
                    followed.is_being_revived, described.at = True, -math.inf
                    await asyncio.shield(self._api.restart_workers(followed.key, *servable.settings[:2]))


def _has_new_workers(servable: Servable, registration: Registration) -> bool:
    """Whether none of its workers is left. One that was restarted keeps its id and start time."""
    before = {worker[:2] for worker in servable.workers}
    return bool(before) and before.isdisjoint(worker[:2] for worker in registration.workers)


def _update(servable: Servable, followed: Followed, registration: Registration) -> None:
    if _has_new_workers(servable, registration):  # which may mean another archive under this name
        if not followed.is_being_revived:
            servable.schema, servable.has_loaded, servable.is_required = None, False, False
        followed.is_being_revived = False
    followed.answers_describe = registration.answers_describe
    servable.settings, servable.workers = registration.settings, registration.workers
    servable.set_ready(registration.is_ready)
