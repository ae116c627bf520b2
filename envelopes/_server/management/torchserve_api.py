"""TorchServe's management API. Scripts read its statuses and messages, so they are TorchServe's to the letter."""

from __future__ import annotations

from typing import Any

from envelopes._engine.console import say
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.plan import ModelPlan
from envelopes._engine.servable import Servable
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import GET, POST, Route
from envelopes._server.management import registering
from envelopes._server.management.descriptions import customized_metadata, description, url_of
from envelopes._server.management.errors import not_allowed, not_found, torchserves_form
from envelopes._server.management.inventory import Fingerprint
from envelopes._server.management.manager import Manager, until_loaded
from envelopes._server.management.parameters import Parameters, bad_request
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_json

_MODEL = "/models/(?P<name>[^/]+)(?:/(?P<version>[^/]+))?"
_PAGE = 100
_ACCEPTED = "Processing worker updates..."


class ManagementApi:
    """`default_workers` is for a model that is registered with no number of its own."""

    def __init__(self, manager: Manager, default_workers: int) -> None:
        self._manager, self._catalogue = manager, manager.catalogue
        self._default_workers = default_workers
        first = [servable for servable in self._catalogue.servables() if servable.plan]
        self._first_names = {servable.name for servable in first}
        self._first_paths = {servable.plan.archive.path for servable in first if servable.plan}

    def routes(self, may_change_models: bool) -> list[Route]:
        """Without TorchServe's `enable_model_api`, a model can still be scaled, and its default version set."""
        table: list[tuple[tuple[str, ...], str, Any]] = [
            (GET, "/models", self._list),
            (GET, _MODEL, self._describe),
            (("PUT",), _MODEL, self._scale),
            (("PUT",), "/models/(?P<name>[^/]+)/(?P<version>[^/]+)/set-default", self._set_default),
            (POST, "/models", self._register if may_change_models else not_allowed),
            (("DELETE",), _MODEL, self._unregister if may_change_models else not_allowed),
            (("POST", "PUT", "DELETE", "PATCH", "OPTIONS"), f"/models|{_MODEL}", not_allowed),
        ]
        return [Route(verbs, pattern, endpoint, error_form=torchserves_form) for verbs, pattern, endpoint in table]

    async def _list(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        given = await Parameters.of(request, "limit", "next_page_token")
        limit, first = given.whole("limit", 0), given.whole("next_page_token", 0) or 0
        last = first + min(_PAGE if limit is None else limit, _PAGE)
        defaults = [one for one in self._catalogue.servables() if self._catalogue.is_default(one)]
        store = self._manager.store.folder
        models = [{"modelName": one.name, "modelUrl": url_of(one, store)} for one in defaults if not one.is_workflow]
        more = {"nextPageToken": str(last)} if last <= len(models) else {}
        return Reply(torchserve_json({**more, "models": models[first:last]}))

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
        given = await Parameters.of(request, *registering.PARAMETERS)
        waits = given.flag("synchronous", True)
        plan, fingerprint = await registering.read_registration(
            self._manager, given, self._default_workers, self._first_paths
        )
        await self._manager.start(self._add(plan, fingerprint, waits))
        registered, count = f'Model "{plan.name}" Version: {plan.version} registered with', plan.settings.min_workers
        if not count:
            return _status(f"{registered} 0 initial workers. Use scale workers API to add workers for the model.")
        return _status(f"{registered} {count} initial workers") if waits else _status(_ACCEPTED, 202)

    async def _add(self, plan: ModelPlan, fingerprint: Fingerprint | None, waits: bool) -> None:
        """If nobody waits, the model is listed at once, so that a script can follow its workers."""
        manager = self._manager
        async with manager.lock(plan.name):
            if manager.exactly(plan.name, plan.version):
                message = f"Model version {plan.version} is already registered for model {plan.name}"
                raise Refusal(409, message, "ConflictStatusException")
            listed = plan if waits else plan._replace(settings=plan.settings._replace(min_workers=0, max_workers=0))
            try:
                servable = await manager.load(listed, fingerprint)
            except Refusal as refusal:
                raise _failed_to_start(plan.name, plan.version, refusal) from None
            if not waits and plan.settings.min_workers:
                manager.start_unawaited(manager.engine.scale(servable, *plan.settings[:2]))

    async def _scale(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
    ) -> Reply:
        given = await Parameters.of(request, "min_worker", "max_worker", "synchronous", "model_version", "timeout")
        least, most = (given.whole(key, 0, registering.MOST_WORKERS) for key in ("min_worker", "max_worker"))
        least = 1 if least is None else least
        most = least if most is None else most
        waits = given.flag("synchronous", False)
        _check_timeout(given)
        if most < least:
            raise bad_request("max_worker cannot be less than min_worker.")
        if version and given.text("model_version") not in ("", version):
            raise bad_request("model_version differs from the version in the path; give one of them")
        version = version or given.text("model_version")
        servable = self._find(name, version)
        say(f"Scaling {servable.title} to {least} worker{'' if least == 1 else 's'}")
        scaling = self._manager.engine.scale(servable, least, most)
        if not waits:
            self._manager.start_unawaited(scaling)
            return _status(_ACCEPTED, 202)
        try:
            await self._manager.start(scaling)
        except Refusal as refusal:
            raise _failed_to_start(name, servable.version, refusal) from None
        return _status(f"Workers scaled to {least} for model: {name}" + (f", version: {version}" if version else ""))

    async def _set_default(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str
    ) -> Reply:
        await Parameters.of(request)
        if self._catalogue.lookup(name) and not self._manager.exactly(name, version):
            message = f"Model version {version} does not exist for model {name}"
            raise Refusal(404, message, "ModelVersionNotFoundException")
        await self._manager.start(self._make_default(name, version))
        return _status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def _make_default(self, name: str, version: str) -> None:
        """While the default serves, another version gets no traffic until it is ready, and none if it fails."""
        servable, default = self._find(name, version), self._find(name, "")
        if default.is_ready:
            try:
                await self._make_ready(servable, default)
            except Refusal as refusal:
                raise Refusal(409, f"the default stays, since {refusal}", "ConflictStatusException") from None
        await self._manager.set_default(self._find(name, version))

    async def _make_ready(self, servable: Servable, default: Servable) -> None:
        """A register call gives no workers unless it asks for some, and TorchServe would then refuse every request."""
        if servable.is_switched_off:
            say(f"{servable.title} has no workers, so it gets as many as {default.title} before it becomes the default")
            try:
                await self._manager.engine.scale(servable, *default.settings[:2])
            except Refusal:
                await self._manager.engine.scale(servable, 0, 0)
                raise
        await until_loaded(servable)
        if not servable.is_ready:
            raise servable.unavailable()

    async def _unregister(
        self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, version: str = ""
    ) -> Reply:
        given = await Parameters.of(request, "synchronous", "timeout")
        _check_timeout(given)
        await self._manager.start(self._remove(name, version, given.flag("synchronous", True)))
        return _status(f'Model "{name}" unregistered')

    async def _remove(self, name: str, version: str, waits: bool) -> None:
        async with self._manager.lock(name):
            servable = self._find(name, version)
            if self._catalogue.is_default(servable) and len(self._catalogue.versions(name)) > 1:
                raise Refusal(403, f"Cannot remove default version for model {name}", "InvalidModelVersionException")
            self._first_names.discard(name)
            if waits:
                await self._manager.unload(servable)
            else:
                self._manager.start_unawaited(self._manager.unload(servable))

    def _find(self, name: str, version: str) -> Servable:
        default = self._catalogue.lookup(name)
        servable = self._manager.exactly(name, version) if version else default
        if servable is None or servable.is_workflow:
            raise not_found(name, version, default is not None and not default.is_workflow)
        return servable

    def _description(self, servable: Servable) -> dict[str, Any]:
        depth = self._manager.engine.queue_depth(servable)
        return description(servable, self._manager.store.folder, servable.name in self._first_names, depth)


def _status(message: str, status: int = 200) -> Reply:
    return Reply(torchserve_json({"status": message}), status=status)


def _check_timeout(given: Parameters) -> None:
    if given.whole("timeout", -1) not in (None, -1):
        raise bad_request("timeout can only be -1: a worker always finishes the requests that it has taken")


def _failed_to_start(name: str, version: str, refusal: Refusal) -> Refusal:
    if refusal.status != 500:
        return Refusal(refusal.status, str(refusal), refusal.kind or "BadRequestException")
    cause = str(refusal).partition("failed to load: ")[2] or str(refusal)
    return Refusal(500, f"Failed to start workers for model {name} version: {version}: {cause}", refusal.kind)
