"""In the plugin, a pipeline calls its parts as any client would, through the TorchServe that started its worker."""

from __future__ import annotations

import json
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote as escaped

from envelopes._client.client import Client
from envelopes._client.errors import ClientError
from envelopes._pipelines.link import Link, Order, PartError
from envelopes._tensors.datatypes import Array
from envelopes._tensors.tensor import Outputs
from envelopes._worker import java_limits

_PARTS_HEADER = "envelopes-parts"  # those that the request has come through
_OPENING_SECONDS = 30  # TorchServe starts its workers before it opens its port


class _Client(Client):
    more_headers: Mapping[str, str]

    def _request(self, *arguments: Any) -> tuple[str, bytes, Mapping[str, str]]:
        path, body, headers = super()._request(*arguments)
        return path, body, {**self.more_headers, **headers}


class TorchServeLink(Link):
    def __init__(self) -> None:
        self._idle: list[tuple[str | None, _Client]] = []  # each with the key that it has

    def infer(self, order: Order) -> Outputs[Array]:
        with self._client(order) as client:
            return client.infer(order.part.name, order.inputs, **_options(order))

    def stream(self, order: Order) -> Generator[Any, None, None]:
        with self._client(order) as client:
            yield from client.stream(order.part.name, order.inputs, **_options(order))

    @contextmanager
    def _client(self, order: Order) -> Iterator[_Client]:
        url, key_file = java_limits.inference_port()
        if url is None:
            raise PartError(order.part, 503, "no server is here to call; in a test, use LocalModel(models={...})")
        step = escaped(f"{order.part.name} {order.part.version}")
        passed = {one for call in order.callers for one in call.lowered.get(_PARTS_HEADER, "").split()}
        passed.add(escaped(f"{order.pipeline} "))
        if step in passed:
            raise PartError(order.part, 500, "the request has been through it already, and models must form no cycle")
        key = json.loads(key_file.read_bytes())["inference"]["key"] if key_file else None  # TorchServe renews it
        try:
            own_key, client = self._idle.pop()
        except IndexError:
            own_key, client = "", None
        if client is None or own_key != key:
            # The address is our own parent's, whose certificate is for the name that outsiders know it by.
            client = _Client(url, timeout=None, api_key=key, verify=not url.startswith("https"))
            give_up = time.monotonic() + _OPENING_SECONDS
            while not (order.callers or client.is_live()) and time.monotonic() < give_up:
                time.sleep(0.1)
        client.more_headers = {**order.headers, _PARTS_HEADER: " ".join([*sorted(passed), step])}
        try:
            yield client
        except ClientError as error:
            raise PartError(order.part, error.status, error.message) from None
        finally:
            self._idle.append((key, client))


def _options(order: Order) -> dict[str, Any]:
    version = order.part.version or None
    return {
        "version": version,
        "outputs": order.outputs,
        "parameters": order.parameters,
        "request_id": order.request_id,
    }
