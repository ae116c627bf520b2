"""The routes of text and speech models. They only find the model; its worker reads the request, and answers it."""

from __future__ import annotations

import contextlib
import time
from functools import partial
from typing import Any

from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._engine.row_fields import fields_of
from envelopes._protocols.call import Call
from envelopes._protocols.text import names
from envelopes._schema.schema import Schema
from envelopes._server.data_plane import SERVER_METADATA, DataPlane
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._server.http.routing import GET, POST, V2_MODEL, Route, document, plain_error, read_call
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.compression import decompressed
from envelopes._tensors.errors import LimitError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.messages import JSON, Body, Reply

_STARTED = int(time.time())
_MOST_JSON_BYTES = 16 << 20  # the gateway has to parse it to find the model, while every other request waits


async def generate(
    plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str, verb: str, version: str = ""
) -> Outcome:
    call = await read_call(plane, request, record, name, version, verb)
    return await _infer(plane, record, name, version, call)


async def named_in_body(
    dialect: str, plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str = ""
) -> Outcome:
    call = await read_call(plane, request, record, name, "", dialect)
    sent = _model_field(call, request.headers.get("content-encoding"), plane.max_bytes)
    if sent is not None and type(sent) is not str:
        raise Refusal(400, "model must be a string")
    if name and sent and sent != name:
        raise Refusal(400, f"the path names the model {quote(name)}, and the body {quote(sent)}")
    return await _infer_by_name(plane, record, name or sent or dict(query_of(request)).get("model"), call)


async def info(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str = "") -> Outcome:
    """The worker knows the model, and the server how it is run."""
    call = Call(record.id, {"content-type": JSON}, JSON, [b"{}"], 2)
    call.dialect = names.TEI_INFO
    reply = await _infer_by_name(plane, record, name or dict(query_of(request)).get("model"), call)
    if not isinstance(reply, Reply) or reply.status != 200 or record.servable is None:
        return reply
    queue_size, workers = record.servable.settings.queue_size, len(record.servable.workers)
    own = {"max_concurrent_requests": queue_size, "tokenization_workers": workers}
    return document({**reply.json(), **own, "version": SERVER_METADATA["version"]})


async def _infer_by_name(plane: DataPlane, record: RequestRecord, name: str | None, call: Call) -> Outcome:
    try:
        return await _infer(plane, record, name or await _only_fitting_model(plane, call.dialect), "", call)
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        # These clients are used to sending a hub's id, which is not the name that the model is served under.
        raise Refusal(404, f"{refusal}; the models are {quote(plane.catalogue.names())}") from None


async def model_list(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    """KServe v1's list and OpenAI's share a path, so the answer has the fields of both."""
    found = plane.catalogue.names()
    return document({"models": found, "object": "list", "data": [_described(name) for name in found]})


async def one_model(plane: DataPlane, request: HttpRequest, record: RequestRecord, name: str) -> Reply:
    return document(_described((await plane.find(record, name, "")).name))


async def unserved(plane: DataPlane, request: HttpRequest, record: RequestRecord, path: str) -> Reply:
    """OpenAI's client shows an error's message only if the error has OpenAI's form."""
    served = "embeddings, completions, chat/completions and audio/transcriptions"
    raise Refusal(404, f"there is no route /v1/{path}; of OpenAI's API, this server has {served}")


def _described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "torchserve-envelopes"}


async def _infer(plane: DataPlane, record: RequestRecord, name: str, version: str, call: Call) -> Outcome:
    if (await plane.admit(record, name, version)).is_workflow:
        raise Refusal(400, f"{quote(name)} is a workflow, and those have no text routes")
    return await plane.infer(record, name, version, call)


def _model_field(call: Call, encoding: str | None, max_bytes: int) -> Any:
    body = bytearray().join(call.body)
    if call.dialect == names.OPENAI_TRANSCRIPTIONS:
        if not call.content_type.lower().startswith("multipart/form-data"):
            raise Refusal(400, "send a multipart form, with the recording in the field named file")
        fields = fields_of(call.content_type, (), body)
        return next((value.decode(errors="replace") for name, _, value in fields if name == "model"), None)
    text = _json_text(body, encoding, min(max_bytes, _MOST_JSON_BYTES))
    with contextlib.suppress(ImportError, ValueError, RuntimeError, AttributeError):
        import simdjson

        return simdjson.Parser().parse(text).get("model")  # type: ignore[union-attr]  # makes no object of the rest
    sent = read_json(text)
    if type(sent) is not dict:
        raise Refusal(400, "the body must be a JSON object")
    return sent.get("model")


def _json_text(body: bytearray, encoding: str | None, limit: int) -> Body:
    with contextlib.suppress(LimitError):
        if len(body) <= limit:
            return decompressed(body, encoding, limit)
    raise Refusal(413, f"the JSON is past this route's limit of {limit:,} bytes; send fewer texts at a time")


async def _only_fitting_model(plane: DataPlane, dialect: str) -> str:
    """TEI's requests never name a model, and it is optional in some others."""
    fitting: dict[str, Schema] = {}
    for name in plane.catalogue.names():
        servable = plane.catalogue.serving(name)
        if servable is None or servable.is_switched_off:
            continue
        packed = servable.plan.archive.schema if servable.plan and servable.schema is None else None
        if servable.schema is None and not servable.is_ready and not packed:
            if servable.load_error:
                continue
            raise Refusal(
                503, f"{servable} may be the one that is meant, and is not ready; name one in the field model"
            )
        schema = packed if packed and not servable.is_ready else await plane.engine.schema(servable)
        if names.fits(schema, dialect):
            fitting[name] = schema
    if not fitting:
        inputs, output = next(iter(names.TENSORS[dialect].items()))
        raise Refusal(404, f"the field model is missing, and no model takes {' and '.join(inputs)} and gives {output}")
    # A request that names no model is for a text embedder, if there is one beside those of pictures.
    of_text = [name for name, schema in fitting.items() if [spec.name for spec in schema.inputs] != ["image"]]
    if len(likely := of_text or list(fitting)) > 1:
        where = "the field model" + ", or put /tei/NAME before the path" * dialect.startswith("tei")
        raise Refusal(400, f"name one of the models {quote(likely)} in {where}")
    return likely[0]


def _error_form(dialect: str, refusal: Refusal) -> Reply:
    return names.in_protocol(plain_error(refusal), dialect)


def _route(pattern: str, dialect: str) -> Route:
    return Route(POST, pattern, partial(named_in_body, dialect), dialect, partial(_error_form, dialect))


_OPENAI = "(?:/openai)?/v1"
_TEI = "(?:/tei/(?P<name>[^/]+))?"  # its clients name no model, but take any base URL
_OPENAI_ERROR = partial(_error_form, names.OPENAI_CHAT)

ROUTES = (
    Route(
        POST,
        V2_MODEL + "/(?P<verb>generate|generate_stream)",
        generate,
        "v2.{verb}",
        rewords_errors=True,
    ),
    _route(_OPENAI + "/embeddings", names.OPENAI_EMBEDDINGS),
    _route(_OPENAI + "/completions", names.OPENAI_COMPLETIONS),
    _route(_OPENAI + "/chat/completions", names.OPENAI_CHAT),
    _route(_OPENAI + "/audio/transcriptions", names.OPENAI_TRANSCRIPTIONS),
    _route(_OPENAI + "/rerank|/v2/rerank", names.COHERE_RERANK),
    _route("/v2/embed", names.COHERE_EMBED),
    _route(_TEI + "/rerank", names.TEI_RERANK),
    _route(_TEI + "(?:/embed)?", names.TEI_EMBED),  # huggingface_hub's client posts to the base URL itself
    _route(_TEI + "/tokenize", names.TEI_TOKENIZE),
    Route(GET, _TEI + "/info", info, names.TEI_INFO, partial(_error_form, names.TEI_INFO)),
    Route(POST, _OPENAI + "/(?P<path>responses|audio/(?:translations|speech))", unserved, error_form=_OPENAI_ERROR),
    Route(GET, _OPENAI + "/models", model_list, error_form=_OPENAI_ERROR),
    Route(GET, "/openai/v1/models/(?P<name>[^/]+)", one_model, error_form=_OPENAI_ERROR),
)
