"""TorchServe's management API, and the traffic calls. Scripts read its messages, so they are kept to the letter."""

from __future__ import annotations

import asyncio
import re
from typing import Any

from envelopes._archive import Archive
from envelopes._engine.console import say
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.servable import Servable
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import GET, POST, Route
from envelopes._server.management.calls import (
    LEAST,
    Parameters,
    bad_request,
    conflict,
    not_allowed,
    not_found,
    page_of,
    status_reply,
    torchserves_routes,
)
from envelopes._server.management.descriptions import customized_metadata, description
from envelopes._server.management.manager import Manager, archive_of
from envelopes._server.management.state import REGISTERED, WORKER_KEYS, SavedVersion, are_weights
from envelopes._server.observe.record import RequestRecord
from envelopes._server.traffic import Tally
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_json

_MODEL = "/models/(?P<name>[^/]+)"
_VERSION = _MODEL + "(?:/(?P<version>[^/]+))?"
_ACCEPTED = "Processing worker updates..."
_MOST_WORKERS = 256
# Each with its key in model-config.yaml, and its bounds. Below the lower one, it asks for the default.
_SETTINGS = {
    "batch_size": ("batchSize", 1, 10_000),
    "max_batch_delay": ("maxBatchDelay", 0, 3_600_000),
    "response_timeout": ("responseTimeout", 1, 2_000_000),
    "startup_timeout": ("startupTimeout", 1, 2_000_000),
}
_REGISTER = ("url", "model_name", "handler", "runtime", *_SETTINGS, "initial_workers", "synchronous", "s3_sse_kms")
# TorchServe documents these two, and reads neither.
_WITHOUT_EFFECT = {
    "number_gpu": "each worker takes one GPU, where there is one",
    "timeout": "a worker always finishes the requests that it has taken",
}
_NAME = re.compile(r"(?!\.\.?$)[^\x00-\x20\x7f-\x9f/]{1,200}")
_RUNTIMES = ("python", "python3", "LSP")


class ManagementApi:
    """`default_workers` is for a model that is registered with no number of its own."""

    def __init__(self, manager: Manager, default_workers: int) -> None:
        self._manager, self._catalogue, self._state = manager, manager.catalogue, manager.state
        self._default_workers = default_workers
        self._first_names = set(self._catalogue.names())
        self._first_paths = {archive_of(servable).path for servable in self._catalogue.servables()}

    def routes(self, may_change_models: bool) -> list[Route]:
        """Without TorchServe's `enable_model_api`, a model can still be scaled, and its default version set."""
        return torchserves_routes(
            (GET, "/models", self._list),
            (GET, _MODEL + "/traffic", self._traffic),
            (("PUT",), _MODEL + "/traffic", self._set_traffic),
            (GET, _VERSION, self._describe),
            (("PUT",), _VERSION, self._scale),
            (("PUT",), _MODEL + "/(?P<version>[^/]+)/set-default", self._set_default),
            (POST, "/models", self._register if may_change_models else not_allowed),
            (("DELETE",), _VERSION, self._unregister if may_change_models else not_allowed),
        )

    async def _list(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        defaults = [one for one in map(self._catalogue.lookup, self._catalogue.names()) if one and not one.is_workflow]
        models = [{"modelName": one.name, "modelUrl": self._url(one)} for one in defaults]
        return await page_of(request, "models", models)

    async def _describe(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
    ) -> Reply:
        is_customized = (await Parameters.of(request, "customized")).flag("customized", False)
        servable = self._find(name, "" if version == "all" else version)
        if version == "all" and is_customized:
            raise bad_request("customized=true describes one version; name it in place of all")
        if not is_customized:
            servables = self._catalogue.versions(name) if version == "all" else [servable]
            return Reply(torchserve_json(list(map(self._description, servables))))
        if not servable.takes_requests:
            message = f'Model "{name}" has no worker to serve describe request. Please use scale workers API to add'
            raise Refusal(503, f"{message} workers.", UNAVAILABLE)
        reply = await self._manager.engine.describe(servable)
        if reply.status >= 400:
            return reply
        own = {"customizedMetadata": customized_metadata(reply.body)} if reply.body else {}
        return Reply(torchserve_json([{**self._description(servable), **own}]))

    async def _register(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        given = await Parameters.of(request, *_REGISTER, "number_gpu")
        waits, url = given.flag("synchronous", True), given.text("url")
        _pass_over(given)
        if given.raw("url") is None:
            raise bad_request("Parameter url is required.")
        if given.flag("s3_sse_kms", False):
            raise bad_request("s3_sse_kms is for downloads, and only files in the model store can be registered")
        archive = await asyncio.to_thread(self._manager.store.asked_for, url, self._first_paths)
        if archive.is_workflow:
            raise bad_request(f"{quote(url)} is a workflow; load it with POST /v2/repository/models/NAME/load")
        name = given.text("model_name") or archive.name
        if not _NAME.fullmatch(name):
            raise bad_request(f"{quote(name)} cannot be a model_name; use no slash or space")
        saved = self._as_asked(archive, given)
        await self._manager.start(self._add(archive, name, saved, waits))
        registered, count = f'Model "{name}" Version: {archive.version} registered with', saved.settings["minWorkers"]
        if not count:
            return status_reply(
                self._state, f"{registered} 0 initial workers. Use scale workers API to add workers for the model."
            )
        return (
            status_reply(self._state, f"{registered} {count} initial workers")
            if waits
            else status_reply(self._state, _ACCEPTED, 202)
        )

    def _as_asked(self, archive: Archive, given: Parameters) -> SavedVersion:
        saved = self._manager.saved_version(archive, REGISTERED)
        saved.handler, saved.runtime = given.text("handler"), given.text("runtime")
        if saved.handler.startswith(("/", "\\")) or ".." in saved.handler or not saved.handler.isprintable():
            raise bad_request(f"handler must be a file in the archive or a built-in one, not {quote(saved.handler)}")
        if saved.runtime not in ("", *_RUNTIMES):
            raise bad_request(f"runtime must be one of {', '.join(_RUNTIMES)}, not {quote(saved.runtime)}")
        if given.whole("batch_size") == 0:
            raise bad_request("batch_size cannot be 0")
        for parameter, (key, least, most) in _SETTINGS.items():
            if (value := given.whole(parameter, LEAST, most)) is not None and value >= least:
                saved.choose(archive, {key: value})
        asked = given.whole("initial_workers", LEAST, _MOST_WORKERS)
        workers: list[Any] = [archive.config.get(key) for key in WORKER_KEYS]
        if not (type(workers[0]) is type(workers[1]) is int and 0 < workers[0] <= workers[1]):
            workers = [self._default_workers if asked is None else max(asked, 0)] * 2
        elif asked not in (None, workers[0]):
            say(f"{archive.path}: initial_workers={asked} has no effect, since its own minWorkers is {workers[0]}.")
        saved.choose(archive, dict(zip(WORKER_KEYS, workers)))
        return saved

    async def _add(self, archive: Archive, name: str, saved: SavedVersion, waits: bool) -> None:
        async with self._manager.lock(name):
            if self._manager.exactly(name, archive.version):
                raise conflict(f"Model version {archive.version} is already registered for model {name}")
            try:
                await self._manager.register(archive, name, saved, waits)
            except Refusal as refusal:
                raise _failed_to_start(name, archive.version, refusal) from None

    async def _scale(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
    ) -> Reply:
        known = "min_worker", "max_worker", "synchronous", "model_version", *_WITHOUT_EFFECT
        given = await Parameters.of(request, *known)
        least, most = (given.whole(key, 0, _MOST_WORKERS) for key in ("min_worker", "max_worker"))
        least = 1 if least is None else least
        most = least if most is None else most
        waits = given.flag("synchronous", False)
        _pass_over(given)
        if most < least:
            raise bad_request("max_worker cannot be less than min_worker.")
        if version and given.text("model_version") not in ("", version):
            raise bad_request("model_version differs from the version in the path; give one of them")
        version = version or given.text("model_version")
        servable = self._find(name, version)
        try:
            await self._manager.start(self._resize(servable, least, most, waits))
        except Refusal as refusal:
            raise _failed_to_start(name, servable.version, refusal) from None
        scaled = f"Workers scaled to {least} for model: {name}" + (f", version: {version}" if version else "")
        return status_reply(self._state, scaled) if waits else status_reply(self._state, _ACCEPTED, 202)

    async def _resize(self, servable: Servable, least: int, most: int, waits: bool) -> None:
        say(f"Scaling {servable.title} to {least} worker{'' if least == 1 else 's'}")
        await self._manager.save_workers(servable, least, most)
        if waits:
            await self._manager.scale(servable, least, most)
        else:
            self._manager.start_unawaited(self._manager.scale(servable, least, most))

    async def _set_default(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str
    ) -> Reply:
        await Parameters.of(request)
        if self._catalogue.lookup(name) and not self._manager.exactly(name, version):
            message = f"Model version {version} does not exist for model {name}"
            raise Refusal(404, message, "ModelVersionNotFoundException")
        await self._manager.start(self._choose(name, version, {}, ""))
        return status_reply(self._state, f'Default version successfully updated for model "{name}" to "{version}"')

    async def _traffic(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        await Parameters.of(request)
        return Reply(torchserve_json(self._split(name)))

    async def _set_traffic(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        """It also takes what a GET gave, counts and all."""
        given = await Parameters.of(request, "weights", "shadow", *vars(Tally()))
        weights, shadow, now = given.raw("weights"), given.text("shadow"), self._split(name)["weights"]
        if weights is None and "shadow" not in given:
            raise bad_request('send JSON such as {"weights": {"1.0": 90, "2.0": 10}, "shadow": "3.0"}')
        if weights is None:
            # A split that only a shadow has needed must not outlast it, and keep the next version from its traffic.
            weights = now if shadow or [*now] != [self._find(name, "").version] else {}
        elif not (are_weights(weights) and (not weights or any(weights.values()))):
            raise bad_request(f"weights must give each version a number from 0, and not 0 to all: {quote(weights)}")
        if shadow and not weights:
            weights = {self._find(name, "").version: 100}
        if weights.get(shadow):
            raise bad_request(f"version {quote(shadow)} answers requests, so it cannot be the shadow; give weights")
        if absent := [version for version in weights if not self._manager.exactly(name, version)]:
            raise not_found(name, absent[0], True)
        await self._manager.start(self._choose(name, "", weights, shadow))
        if split := self._manager.splits.get(name):
            split.restart_count()
        return Reply(torchserve_json({**self._split(name), **self._state.warning}))

    async def _choose(self, name: str, default: str, weights: dict[str, float], shadow: str) -> None:
        """While the model serves, another version gets no traffic until it is ready, and none if it fails."""
        wanted = [default] if default else [version for version in [*weights, shadow] if weights.get(version, version)]
        servables = [self._find(name, version) for version in wanted]
        serving = self._find(name, "")
        try:
            if serving.is_ready or not default or name in self._manager.splits:
                await asyncio.gather(*(self._manager.make_ready(one, serving.settings) for one in servables))
        except Refusal as refusal:
            raise conflict(f"the {'default' if default else 'traffic'} stays, since {refusal}") from None
        for version in wanted:
            self._find(name, version)
        await self._manager.choose(name, default, weights, shadow)

    def _split(self, name: str) -> dict[str, Any]:
        default, split = self._find(name, ""), self._manager.splits.get(name)
        if split is None:
            return {"weights": {default.version: 100}, "shadow": None, **vars(Tally())}
        weights = {version: weight for version, weight in split.weights.items() if self._manager.exactly(name, version)}
        return {"weights": weights, "shadow": split.shadow and split.shadow.version, **vars(split.tally)}

    async def _unregister(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
    ) -> Reply:
        given = await Parameters.of(request, "synchronous", "timeout")
        _pass_over(given)
        await self._manager.start(self._remove(name, version, given.flag("synchronous", True)))
        return status_reply(self._state, f'Model "{name}" unregistered')

    async def _remove(self, name: str, version: str, waits: bool) -> None:
        async with self._manager.lock(name):
            servable = self._find(name, version)
            if self._is_needed(servable):
                raise Refusal(403, f"Cannot remove default version for model {name}", "InvalidModelVersionException")
            self._first_names.discard(name)
            await self._manager.unregister(servable, waits)

    def _is_needed(self, servable: Servable) -> bool:
        """Whether removing it would hand its callers to a version that nobody chose for them."""
        default, others = self._find(servable.name, ""), set(self._catalogue.versions(servable.name)) - {servable}
        weights = self._split(servable.name)["weights"]
        if not others or any(weights.get(one.version) for one in others):
            return False
        return servable is default or default.is_shadow

    def _find(self, name: str, version: str) -> Servable:
        default = self._catalogue.lookup(name)
        servable = self._manager.exactly(name, version) if version else default
        if servable is None or servable.is_workflow:
            raise not_found(name, version, default is not None and not default.is_workflow)
        return servable

    def _url(self, servable: Servable) -> str:
        return self._manager.store.url_of(archive_of(servable))

    def _description(self, servable: Servable) -> dict[str, Any]:
        depth = self._manager.engine.queue_depth(servable)
        return description(servable, self._url(servable), servable.name in self._first_names, depth)


def _pass_over(given: Parameters) -> None:
    for name, why in _WITHOUT_EFFECT.items():
        if (value := given.whole(name)) is not None and value >= 0:
            say(f"{name}={value} has no effect, here or under TorchServe: {why}.")


def _failed_to_start(name: str, version: str, refusal: Refusal) -> Refusal:
    if refusal.status != 500:
        return Refusal(refusal.status, str(refusal), refusal.kind or "BadRequestException")
    cause = str(refusal).partition("failed to load: ")[2] or str(refusal)
    return Refusal(500, f"Failed to start workers for model {name} version: {version}: {cause}", refusal.kind)
