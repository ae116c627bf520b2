"""TorchServe's routes for workflows, with its statuses and messages."""

from __future__ import annotations

import asyncio

from envelopes._archive import WORKFLOW_VERSION, Archive, read_archive
from envelopes._engine.catalogue import Catalogue
from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._engine.workflow_spec import read_spec
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import GET, POST, Route
from envelopes._server.management.calls import (
    Parameters,
    bad_request,
    conflict,
    page_of,
    status_reply,
    torchserves_routes,
)
from envelopes._server.management.manager import Manager, archive_of
from envelopes._server.management.state import REGISTERED, SavedVersion
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.errors import ConfigError, quote
from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_json

_WORKFLOW = "/workflows/(?P<name>[^/]+)"
_NOT_FOUND = "WorkflowNotFoundException"
_TIMEOUTS = {"response_timeout": "responseTimeout", "startup_timeout": "startupTimeout"}


class WorkflowApi:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    def routes(self) -> list[Route]:
        return torchserves_routes(
            (GET, "/workflows", self._list),
            (POST, "/workflows", self._register),
            (GET, _WORKFLOW, self._describe),
            (("DELETE",), _WORKFLOW, self._unregister),
        )

    async def _list(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        listed = [_heading(one) for one in plane.catalogue.servables() if one.is_workflow]
        return await page_of(request, "workflows", listed)

    async def _describe(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        servable = _find(plane.catalogue, name)
        settings, _, dag, _ = read_spec(archive_of(servable))
        edges = ", ".join(f"{node}=[{', '.join(children)}]" for node, children in dag.items())
        description = {
            **_heading(servable),
            "minWorkers": settings["min-workers"],
            "maxWorkers": settings["max-workers"],
            "batchSize": settings["batch-size"],
            "maxBatchDelay": settings["max-batch-delay"],
            "workflowDag": f"{{{edges}}}",
        }
        return Reply(torchserve_json([description]))

    async def _register(self, plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
        given = await Parameters.of(request, "url", "workflow_name", *_TIMEOUTS, "s3_sse_kms")
        if given.raw("url") is None:
            raise bad_request("Parameter url is required.")
        timeouts = {key: seconds for name, key in _TIMEOUTS.items() if (seconds := given.whole(name) or 0) > 0}
        archive = await asyncio.to_thread(self._read, given.text("url"))
        name = given.text("workflow_name") or archive.name
        if "/" in name or " " in name or not name.isprintable():
            raise bad_request(f"{quote(name)} cannot be a workflow_name; use no slash or space")
        saved = self._manager.saved_version(archive, REGISTERED)
        saved.choose(archive, timeouts)
        await self._manager.start(self._add(archive, name, saved))
        return status_reply(self._manager.state, f"Workflow {name} has been registered and scaled successfully.")

    async def _add(self, archive: Archive, name: str, saved: SavedVersion) -> None:
        manager = self._manager
        async with manager.lock(name):
            if (other := manager.exactly(name, WORKFLOW_VERSION)) and other.is_workflow:
                raise conflict(f"Workflow {name} is already registered.")
            try:
                await manager.register(archive, name, saved)
            except Refusal as refusal:
                if refusal.status != 500:
                    raise
                message = f"Workflow {name} has failed to register. Failures: [{refusal}]"
                raise Refusal(500, message, "WorkflowException") from None

    async def _unregister(self, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
        async def remove() -> None:
            async with self._manager.lock(name):
                await self._manager.unregister(_find(plane.catalogue, name))

        await self._manager.start(remove())
        return status_reply(self._manager.state, f'Workflow "{name}" unregistered')

    def _read(self, url: str) -> Archive:
        """As under TorchServe, a folder before the file's name is passed over."""
        path = self._manager.store.workflows / url.rpartition("/")[2]
        if "://" in url:
            raise bad_request(f"{quote(url)} is a URL; copy the archive into the workflow store, and give its name")
        if ".." in url:
            raise Refusal(404, f"Relative path is not allowed in url: {url}", _NOT_FOUND)
        if not (url.isprintable() and len(path.name) < 256 and path.is_file()):
            raise Refusal(404, f"Workflow not found in workflow store: {url}", _NOT_FOUND)
        try:
            archive = read_archive(path)
            if not archive.is_workflow:
                raise ConfigError(f"{quote(url)} is a model; register it with POST /models")
            read_spec(archive)
        except ConfigError as error:
            raise Refusal(400, str(error), "InvalidWorkflowException") from None
        return archive


def _find(catalogue: Catalogue, name: str) -> Servable:
    servable = catalogue.lookup(name)
    if servable is None or not servable.is_workflow:
        raise no_workflow(name)
    return servable


def no_workflow(name: str) -> Refusal:
    return Refusal(404, f"Workflow not found: {name}", _NOT_FOUND)


def _heading(servable: Servable) -> dict[str, str]:
    return {"workflowName": servable.name, "workflowUrl": servable.plan.archive.path.name if servable.plan else ""}
