"""TorchServe's inference, management and metrics APIs, with its tokens."""

from __future__ import annotations

import asyncio
import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote as percent_encoded

from envelopes._engine.errors import Refusal
from envelopes._engine.plan import SETTING_KEYS, ModelSettings
from envelopes._engine.servable import WorkerState
from envelopes._engine.torchserve.connections import Connections, Headers, Response
from envelopes._protocols.call import Parts
from envelopes._tensors.messages import error_text

INFERENCE, MANAGEMENT = "inference", "management"
LOAD_SECONDS = 3600
RETRY_SECONDS = 300  # TorchServe's default for maxRetryTimeoutInSec

_MANAGEMENT_SECONDS = 10
_SOME_GPU = -1  # a description says whether a worker has a GPU, but not which
_NO_HANDLER_RUNS = {INFERENCE: "/ping", MANAGEMENT: "/models?limit=1"}


class Addresses(NamedTuple):
    inference: str
    management: str
    key_file: Path
    metrics: str | None = None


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
        self.addresses = addresses
        self._ports = {INFERENCE: Connections(addresses.inference), MANAGEMENT: Connections(addresses.management)}
        self._metrics = Connections(addresses.metrics) if addresses.metrics else None
        self._tokens: dict[str, Headers] = {}  # none while there is no file, as when authorisation is off
        self._renewing = asyncio.Lock()
        self._read_tokens()

    async def request(
        self, port: str, method: str, target: str, headers: Headers, body: Parts, patience: float
    ) -> Response:
        """TorchServe checks the first Authorization header, and shows a handler the last of each spelling.

        So the token goes first, and is hidden by the caller's own header, or else by an empty one.
        """
        for _ in range(3):  # with the token in hand, then the file's, then a renewed one
            token, sent = self._tokens.get(port, []), headers
            if token:
                own = next((value for name, value in headers if name.lower() == "authorization"), "")
                sent = [*token, *headers, ("Authorization", own)]
            answer = await self._ports[port].request(method, target, sent, body, patience)
            # A handler can answer in just these bytes, and a request that has run must not be sent again.
            if not (_refuses_token(answer) and _refuses_token(await self._get(port, _NO_HANDLER_RUNS[port], token))):
                return answer
            await self._replace_token(port, token)
        raise TokenRefused(had_token=bool(token))

    async def manage(self, method: str, target: str, patience: float = _MANAGEMENT_SECONDS) -> Any:
        answer = await self.request(MANAGEMENT, method, target, [], (), patience)
        if answer.status >= 400:
            raise Refusal(answer.status, error_text(answer.status, answer.body))
        with contextlib.suppress(ValueError):
            return json.loads(answer.body)

    async def is_healthy(self) -> bool:
        """Whether TorchServe has given up no default version. Raises unless the inference address is one."""
        answer = await self.request(INFERENCE, "GET", "/ping", [], (), _MANAGEMENT_SECONDS)
        if answer.status not in (200, 500):
            raise Refusal(502, f"/ping is answered with status {answer.status}")
        return answer.status == 200

    async def listed(self, kind: str = "model") -> dict[str, str]:
        """The name of each model or workflow, and the archive of its default version."""
        urls: dict[str, str] = {}
        token = "0"
        while token:
            page = await self.manage("GET", f"/{kind}s?limit=100&next_page_token={segment(token)}")
            if not isinstance(page, dict) or f"{kind}s" not in page:
                raise Refusal(502, "the management address does not answer as TorchServe's does")
            urls |= {entry[f"{kind}Name"]: entry.get(f"{kind}Url", "") for entry in page[f"{kind}s"]}
            token = page.get("nextPageToken", "")
        return {name: url for name, url in urls.items() if "/" not in name}  # no path can name the others

    async def registrations(self, name: str, version: str = "all") -> list[Registration]:
        """No version means the default. There are none if the model has just been removed."""
        try:
            return [_registration(name, one) for one in await self.manage("GET", f"/models/{segment(name)}/{version}")]
        except Refusal as refusal:
            if refusal.status == 404:
                return []
            raise

    async def metrics(self) -> bytes:
        with contextlib.suppress(Refusal):
            answer = self._metrics and await self._metrics.request("GET", "/metrics", [], (), _MANAGEMENT_SECONDS)
            if answer and answer.status == 200:
                return answer.body
        return b""

    async def close(self) -> None:
        for connections in filter(None, (*self._ports.values(), self._metrics)):
            await connections.close()

    async def _get(self, port: str, target: str, token: Headers) -> Response:
        return await self._ports[port].request("GET", target, token, (), _MANAGEMENT_SECONDS)

    async def _replace_token(self, port: str, refused: Headers) -> None:
        """Renewing revokes the token that other clients hold, so it is done only once the file's own has expired."""
        async with self._renewing:
            self._read_tokens()
            if refused and self._tokens.get(port) == refused:
                await self._get(MANAGEMENT, f"/token?type={port}", self._tokens.get("API", []))
                self._read_tokens()

    def _read_tokens(self) -> None:
        """If the file is absent or half written, the next refusal reads it again."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            entries = json.loads(self.addresses.key_file.read_bytes())
            self._tokens = {kind: [("Authorization", f"Bearer {entry['key']}")] for kind, entry in entries.items()}


def _refuses_token(answer: Response) -> bool:
    return answer.status == 400 and b'"type": "InvalidKeyException"' in answer.body


def _registration(name: str, described: dict[str, Any]) -> Registration:
    settings = ModelSettings(**{field: described[key] for key, field in SETTING_KEYS.items() if key in described})
    workers = [_worker(worker) for worker in described.get("workers", [])]
    answers_describe = not (described.get("stateful") or described.get("continuousBatching"))
    url, retry_seconds = described.get("modelUrl", ""), described.get("maxRetryTimeoutInSec", RETRY_SECONDS)
    return Registration(name, described["modelVersion"], url, settings, workers, answers_describe, retry_seconds)


def _worker(described: dict[str, Any]) -> WorkerState:
    pid, gpu_id = described.get("pid", -1), _SOME_GPU if described.get("gpu") else None
    is_ready = described["status"] == "READY"
    return WorkerState(described["id"], described["startTime"], is_ready, pid if pid > 0 else None, gpu_id)
