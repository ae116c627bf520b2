"""Triton's model repository calls, which name a model and leave it to the server to find its files."""

from __future__ import annotations

import asyncio
from pathlib import Path

from envelopes._archive import Archive, version_order
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import POST, Route, document
from envelopes._server.management.calls import Parameters, bad_request
from envelopes._server.management.manager import Manager, archive_of, is_from
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply

_MODEL = "/v2/repository/models/(?P<name>[^/]+)"


class RepositoryApi:
    def __init__(self, manager: Manager) -> None:
        self._manager, self._catalogue = manager, manager.catalogue

    def routes(self, may_change_models: bool) -> list[Route]:
        return [
            Route(POST, "/v2/repository/index", self._index),
            Route(POST, _MODEL + "/load", self._load if may_change_models else _not_allowed),
            Route(POST, _MODEL + "/unload", self._unload if may_change_models else _not_allowed),
        ]

    async def _index(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        only_ready = (await Parameters.of(request, "ready")).flag("ready", False)
        states = {
            (archive.name, archive.version): {"state": "UNAVAILABLE", "reason": "unloaded"}
            for archive in (await self._archives()).values()
            if not isinstance(archive, str)
        }
        states |= {(one.name, one.version): _state(one) for one in self._catalogue.servables()}
        listed = [
            {"name": name, "version": version, **states[name, version]}
            for name, version in sorted(states, key=lambda key: (key[0], version_order(key[1])))
        ]
        return document([one for one in listed if one["state"] == "READY" or not only_ready])

    async def _load(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        if (await Parameters.of(request, "parameters")).raw("parameters"):
            raise bad_request("a load takes no parameters, config or files; put the archive in the model store")
        await self._manager.start(self._match_store(name))
        return self._done()

    async def _match_store(self, name: str) -> None:
        """Loads the versions that are new or changed, and only then unloads those that the store no longer holds."""
        manager = self._manager
        async with manager.lock(name):
            for archive in (found := await self._versions_in_store(name)):
                same = manager.exactly(name, archive.version)
                if same is None or same.load_error or not is_from(same, archive):
                    same = await manager.roll_out(archive, name, same, is_asked=True)
                await manager.make_ready(same, same.settings)
            for servable in self._catalogue.versions(name):
                if servable.version not in [archive.version for archive in found]:
                    await manager.unregister(servable)

    async def _versions_in_store(self, name: str) -> list[Archive]:
        """The highest first, so that a model which was not loaded starts with that as its default."""
        in_use = {archive_of(one).path for one in self._catalogue.versions(name)}
        found: dict[str, Archive] = {}
        for path, archive in (await self._archives()).items():
            if isinstance(archive, str):
                if path in in_use or path.name.partition(".")[0] == name:
                    raise bad_request(archive)
            elif archive.name == name and (twin := found.setdefault(archive.version, archive)) is not archive:
                raise bad_request(f"{twin.path} and {path} are both version {archive.version}; remove one")
        if not found:
            raise bad_request(f"failed to load {quote(name)}: the model store has no archive of that model")
        return [found[version] for version in sorted(found, key=version_order, reverse=True)]

    async def _unload(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        own = (await Parameters.of(request, "parameters")).raw("parameters") or {}
        if not isinstance(own, dict):
            raise bad_request(f"parameters must be a JSON object, not {quote(own)}")
        Parameters(own.items(), ["unload_dependents"]).flag("unload_dependents", False)  # no model has dependents
        if self._catalogue.lookup(name) is None:
            if not any(isinstance(one, Archive) and one.name == name for one in (await self._archives()).values()):
                raise Refusal(404, f"model {quote(name)} is not found")
        await self._manager.start(self._unload_all(name))
        return self._done()

    async def _unload_all(self, name: str) -> None:
        """The default goes last, so that no request meets another version on the way."""
        async with self._manager.lock(name):
            for servable in sorted(self._catalogue.versions(name), key=self._catalogue.is_default):
                await self._manager.unregister(servable)

    def _done(self) -> Reply:
        return document(self._manager.state.warning) if self._manager.state.warning else Reply(b"")

    async def _archives(self) -> dict[Path, Archive | str]:
        store = self._manager.store
        try:
            return await asyncio.to_thread(lambda: {path: store.read(path) for path in store.fingerprints()})
        except OSError as error:
            raise Refusal(500, f"cannot read the model store: {error.strerror}") from None


async def _not_allowed(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
    raise Refusal(405, "models cannot be loaded or unloaded without enable_model_api=true")


def _state(servable: Servable) -> dict[str, str]:
    if servable.is_ready:
        return {"state": "READY"}
    is_loading = not (servable.load_error or servable.is_switched_off)
    return {"state": "LOADING" if is_loading else "UNAVAILABLE", "reason": str(servable.unavailable())}
