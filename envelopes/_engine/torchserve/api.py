"""TorchServe's inference, management and metrics APIs, with its tokens."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote as percent_encoded

from envelopes._engine.errors import Refusal, error_text
from envelopes._engine.plan import SETTING_KEYS, ModelSettings
from envelopes._engine.servable import WorkerState
from envelopes._engine.torchserve.connections import Connections, Headers, Response
from envelopes._engine.torchserve.revival import RETRY_SECONDS
from envelopes._engine.torchserve.tokens import (
    INFERENCE,
    MANAGEMENT,
    RENEWAL,
    Tokens,
    looks_like_token_refusal,
    with_token,
)
from envelopes._protocols.call import Parts
from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import ConfigError

_MANAGEMENT_SECONDS = 10
_DESCRIBE_SECONDS = 60  # a describe call waits in the model's queue
_LOAD_SECONDS = 3600
_SOME_GPU = -1
_NO_HANDLER_RUNS = {INFERENCE: "/ping", MANAGEMENT: "/models?limit=1"}


class Addresses(NamedTuple):
    call: str
    management: str
    key_file: Path
    metrics: str | None = None


class ModelKey(NamedTuple):
    """How TorchServe knows a model."""

    name: str
    version: str

    @property
    def path(self) -> str:
        return f"/models/{segment(self.name)}/{segment(self.version)}"


class Registration(NamedTuple):
    """What TorchServe says about one version of a model."""

    name: str
    version: str
    url: str
    settings: ModelSettings
    workers: list[WorkerState]
    answers_describe: bool  # not under sequence or continuous batching
    retry_seconds: int

    @property
    def is_ready(self) -> bool:
        return any(worker.is_ready for worker in self.workers)

    @property
    def is_settled(self) -> bool:
        return all(worker.is_ready for worker in self.workers) and len(self.workers) >= self.settings.min_workers


class TokenRefused(Refusal):
    def __init__(self, had_token: bool) -> None:
        if had_token:  # each port refuses the other's token
            text = "refuses its token; check --key-file, and give --attach the inference address and then the other"
        else:
            text = "wants a token; give its key_file.json to envelopes serve with --key-file"
        super().__init__(503, f"TorchServe {text}")


def segment(text: str) -> str:
    """One path segment. TorchServe takes any management path that holds `/token` for a request to renew a token."""
    encoded = percent_encoded(text, safe="", errors="replace")
    return "%74" + encoded[1:] if encoded.startswith("token") else encoded


class TorchServeApi:
    def __init__(self, addresses: Addresses) -> None:
        self._ports = {INFERENCE: Connections(addresses.call), MANAGEMENT: Connections(addresses.management)}
        self._metrics = Connections(addresses.metrics) if addresses.metrics else None
        self._tokens = Tokens(addresses.key_file)
        self._renewing = asyncio.Lock()

    async def infer(self, target: str, headers: Headers, body: Parts, patience: float) -> Response:
        """`target` must come from the catalogue: TorchServe decodes a path before it splits it."""
        return await self._request(INFERENCE, "POST", target, headers, body, patience)

    async def is_healthy(self) -> bool:
        """Whether TorchServe has given up no default version. Raises unless the inference address is one."""
        answer = await self._request(INFERENCE, "GET", "/ping", [], (), _MANAGEMENT_SECONDS)
        if answer.status not in (200, 500):
            raise Refusal(502, f"/ping is answered with status {answer.status}")
        return answer.status == 200

    async def default_urls(self) -> dict[str, str]:
        """Each model's name, and the archive of its default version."""
        return await self._listed("models", "modelName", "modelUrl")

    async def workflow_names(self) -> list[str]:
        return list(await self._listed("workflows", "workflowName", "workflowUrl"))

    async def registrations(self, name: str, version: str = "all") -> list[Registration]:
        """No version means the default. There are none if the model has just been removed."""
        try:
            described = await self._manage("GET", ModelKey(name, version).path)
        except Refusal as refusal:
            if refusal.status == 404:
                return []
            raise
        return [_registration(name, entry) for entry in described]

    async def schema(self, key: ModelKey) -> Schema:
        """Asked for by a describe call, which TorchServe never batches: a bare handler may well fail on it."""
        answer = await self.describe(key, [(DIALECT_HEADER, SCHEMA_QUERY)])
        if answer.headers.get(DIALECT_HEADER) == SCHEMA_QUERY:
            return _schema(json.loads(answer.body)[0]["customizedMetadata"])
        if answer.status == 404 or b"has no worker to serve" in answer.body or b"Worker died" in answer.body:
            raise Refusal(answer.status, error_text(answer.status, answer.body))
        return Schema()  # no envelope there

    async def describe(self, key: ModelKey, headers: Headers) -> Response:
        return await self._request(MANAGEMENT, "GET", f"{key.path}?customized=true", headers, (), _DESCRIBE_SECONDS)

    async def register(self, folder_name: str, settings: ModelSettings) -> None:
        """Starts no worker. Returns when the model's requirements are installed."""
        query = f"batch_size={settings.batch_size}&max_batch_delay={settings.max_batch_delay}&initial_workers=0"
        await self._manage("POST", f"/models?url={segment(folder_name)}&{query}", _LOAD_SECONDS)

    async def unregister(self, key: ModelKey) -> None:
        await self._manage("DELETE", key.path, _LOAD_SECONDS)

    async def scale(self, key: ModelKey, least: int, most: int) -> None:
        """Returns when spare workers are gone, but before new ones are ready."""
        await self._manage("PUT", f"{key.path}?min_worker={least}&max_worker={most}", _LOAD_SECONDS)

    async def restart_workers(self, key: ModelKey, least: int, most: int) -> None:
        await self.scale(key, 0, 0)
        await self.scale(key, least, most)

    async def set_default(self, key: ModelKey) -> None:
        await self._manage("PUT", f"{key.path}/set-default")

    async def register_workflow(self, file_name: str, name: str) -> None:
        await self._manage("POST", f"/workflows?url={segment(file_name)}&workflow_name={segment(name)}", _LOAD_SECONDS)

    async def unregister_workflow(self, name: str) -> None:
        await self._manage("DELETE", f"/workflows/{segment(name)}", _LOAD_SECONDS)

    async def own_metrics(self) -> bytes:
        """TorchServe's and the handlers' Prometheus metrics, where they are on."""
        if self._metrics is None:
            return b""
        try:
            answer = await self._metrics.request("GET", "/metrics", [], (), _MANAGEMENT_SECONDS)
        except Refusal:
            return b""
        return answer.body if answer.status == 200 else b""

    async def close(self) -> None:
        for connections in filter(None, (*self._ports.values(), self._metrics)):
            await connections.close()

    async def _listed(self, collection: str, name_key: str, url_key: str) -> dict[str, str]:
        urls: dict[str, str] = {}
        token = "0"
        while token:
            page = await self._manage("GET", f"/{collection}?limit=100&next_page_token={segment(token)}")
            if not isinstance(page, dict) or collection not in page:
                raise Refusal(502, "the management address does not answer as TorchServe's does")
            urls |= {entry[name_key]: entry.get(url_key, "") for entry in page[collection]}
            token = page.get("nextPageToken", "")
        return {name: url for name, url in urls.items() if "/" not in name}  # no path can name the others

    async def _manage(self, method: str, target: str, patience: float = _MANAGEMENT_SECONDS) -> Any:
        answer = await self._request(MANAGEMENT, method, target, [], (), patience)
        if answer.status >= 400:
            raise Refusal(answer.status, error_text(answer.status, answer.body))
        try:
            return json.loads(answer.body)
        except ValueError:
            return None

    async def _request(
        self, kind: str, method: str, target: str, headers: Headers, body: Parts, patience: float
    ) -> Response:
        for _ in range(3):  # with the token in hand, then the file's, then a renewed one
            token = self._tokens.headers(kind)
            answer = await self._ports[kind].request(method, target, with_token(token, headers), body, patience)
            if not (looks_like_token_refusal(answer.status, answer.body) and await self._is_refused(kind, token)):
                return answer
            await self._replace_token(kind, token)
        raise TokenRefused(had_token=bool(token))

    async def _is_refused(self, kind: str, token: Headers) -> bool:
        """Tries the token where no handler can answer, since a request that has run must not be sent again."""
        answer = await self._ports[kind].request("GET", _NO_HANDLER_RUNS[kind], token, (), _MANAGEMENT_SECONDS)
        return looks_like_token_refusal(answer.status, answer.body)

    async def _replace_token(self, kind: str, refused: Headers) -> None:
        """Renewing revokes the token that other clients hold, so it is done only once the file's own has expired."""
        async with self._renewing:
            self._tokens.reload()
            if refused and self._tokens.headers(kind) == refused:
                renewal = self._tokens.headers(RENEWAL)
                await self._ports[MANAGEMENT].request("GET", f"/token?type={kind}", renewal, (), _MANAGEMENT_SECONDS)
                self._tokens.reload()


def _registration(name: str, described: dict[str, Any]) -> Registration:
    settings = ModelSettings(**{field: described[key] for key, field in SETTING_KEYS.items() if key in described})
    workers = [_worker(worker) for worker in described.get("workers", [])]
    answers_describe = not (described.get("stateful") or described.get("continuousBatching"))
    url, retry_seconds = described.get("modelUrl", ""), described.get("maxRetryTimeoutInSec", RETRY_SECONDS)
    return Registration(name, described["modelVersion"], url, settings, workers, answers_describe, retry_seconds)


def _worker(described: dict[str, Any]) -> WorkerState:
    """A description says whether a worker has a GPU, but not which."""
    pid, gpu_id = described.get("pid", -1), _SOME_GPU if described.get("gpu") else None
    is_ready = described["status"] == "READY"
    return WorkerState(described["id"], described["startTime"], is_ready, pid if pid > 0 else None, gpu_id)


def _schema(described: dict[str, Any]) -> Schema:
    """The frontend drops every null from a description, so they are put back from an empty schema."""
    empty = json.loads(Schema().to_json())
    sides = {key: {**side, **described.get(key, {})} for key, side in empty.items() if isinstance(side, dict)}
    try:
        return Schema.from_json(json.dumps({**described, **sides}))
    except ConfigError as error:
        raise Refusal(502, str(error)) from None
