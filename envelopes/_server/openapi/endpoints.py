"""The routes `/openapi.json` and `/docs`."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import mimetypes
from pathlib import Path

from envelopes._engine.errors import Refusal
from envelopes._engine.servable import Servable
from envelopes._schema.schema import Schema
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest, path_of
from envelopes._server.http.routing import GET, Route, document
from envelopes._server.observe.record import RequestRecord
from envelopes._server.openapi.document import DocumentedModel, openapi_document
from envelopes._tensors.messages import Reply

_OWN_FILES = Path(__file__).parent / "page"
_SCHEMA_SECONDS = 2
# The page can reach no other server and run no script but its own, whatever a model's names and samples hold.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"


async def openapi(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    servables = plane.catalogue.servables()
    defaults = {one.name: one.version for one in servables if plane.catalogue.is_default(one)}
    schemas: dict[str, dict[str, Schema]] = {name: {} for name in defaults}
    for servable, schema in zip(servables, await asyncio.gather(*(_schema(plane, one) for one in servables))):
        schemas[servable.name][servable.version] = schema
    models = [DocumentedModel(name, schemas[name], version) for name, version in defaults.items()]
    return document(openapi_document(models, record.needs_key, plane.is_drop_in))


async def page(plane: DataPlane, request: HttpRequest, record: RequestRecord, file: str = "index.html") -> Reply:
    if path_of(request.target).endswith("/docs/"):  # the page's links are relative
        return Reply(b"", {"location": "../docs"}, 308)
    headers = {"content-type": f"{mimetypes.guess_type(file)[0]}; charset=utf-8", "content-security-policy": _POLICY}
    return Reply(_read(file), headers)


async def _schema(plane: DataPlane, servable: Servable) -> Schema:
    """A model that is loading, broken or busy must not take the others' documentation with it."""
    try:
        return await asyncio.wait_for(plane.engine.schema(servable), _SCHEMA_SECONDS)
    except (Refusal, asyncio.TimeoutError):
        return servable.plan.archive.schema if servable.plan else Schema()


@functools.cache
def _read(file: str) -> bytes:
    package = importlib.util.find_spec("swagger_ui")  # only its files are used
    if package is None or package.origin is None:
        raise Refusal(501, "/docs needs swagger-ui-py; install torchserve-envelopes with its [serve] extra")
    folder = Path(package.origin).with_name("static") if file.startswith("swagger-ui") else _OWN_FILES
    return (folder / file).read_bytes()


ROUTES = (
    Route(GET, r"/openapi\.json", openapi),
    Route(GET, r"/docs(?:/(?P<file>start\.js|swagger-ui\.css|swagger-ui-bundle\.js))?", page),
)
