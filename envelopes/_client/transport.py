"""HTTP to one server, with every failure turned into a `ClientError`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

import requests

from envelopes._client.errors import ClientError
from envelopes._core.errors import quote as quoted
from envelopes._core.messages import EMPTY

_MAX_FOREIGN_MESSAGE = 300


class Transport:
    def __init__(self, url: str, timeout: float | None, headers: Mapping[str, str]) -> None:
        self._base, self.url = _base_urls(url)
        self._timeout = timeout
        self._session = requests.Session()
        self._session.headers.update(headers)
        # Triton would gzip every answer, which takes far longer than sending it.
        self._session.headers["accept-encoding"] = "identity"

    def send(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = EMPTY) -> requests.Response:
        """A GET, or a POST of `body`. Raises only if no answer comes."""
        try:
            # A redirect would turn a POST into a GET, and send the caller's headers elsewhere.
            response = self._session.request(
                "GET" if body is None else "POST",
                self._base + path,
                data=body,
                headers=dict(headers),
                timeout=self._timeout,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            cause = _first_cause(error)
            if isinstance(error, requests.Timeout) or isinstance(cause, TimeoutError):
                raise ClientError(None, f"{self.url} did not answer within the timeout of {self._timeout} s") from error
            reason = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {quoted(str(cause))}"
            advice = "check that the server runs, and that this is its HTTP port"
            raise ClientError(None, f"no answer from {self.url} ({reason}); {advice}") from error
        if response.status_code >= 500:
            # uvicorn, under MLServer and KServe, drops the connection unannounced, which fails the next call.
            self._session.close()
        return response

    def close(self) -> None:
        self._session.close()


def path_of(*segments: str) -> str:
    for segment in segments:
        if segment in ("", ".", ".."):
            raise ValueError(f"{segment!r} is not a model's name or version")
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


def document_of(response: requests.Response) -> Any:
    """The body as JSON; None if it is something else."""
    try:
        return json.loads(response.content)
    except (ValueError, RecursionError):
        return None


def checked(response: requests.Response) -> requests.Response:
    if response.status_code >= 300:
        raise ClientError(response.status_code, _message(response))
    return response


def _message(response: requests.Response) -> str:
    if response.is_redirect:
        return f"it has moved to {response.headers['location']}; use that address"
    document = document_of(response)
    for key in ("error", "message", "detail") if isinstance(document, dict) else ():  # v2, TorchServe, FastAPI
        if document.get(key):
            return str(document[key])
    return " ".join(response.content[:_MAX_FOREIGN_MESSAGE].decode(errors="replace").split()) or response.reason


def _base_urls(url: str) -> tuple[str, str]:
    """The URL to call, and the same without a password, for messages."""
    text = str(url).strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        is_usable = False
    if not is_usable or parts.query or text.isdigit():  # a bare port would be read as a host's number
        raise ValueError(f"{text.rpartition('@')[2]!r} is not a server's address, such as http://localhost:8080")
    # People paste the address of a route. What stands before /v2 is a proxy's prefix, and is kept.
    path = f"{parts.path.rstrip('/')}/"
    for route in ("/v2/models/", "/v2/health/", "/predictions/"):
        path = path.partition(route)[0]
    path = path.rstrip("/").removesuffix("/v2")
    with_password, without = (
        urlunsplit((parts.scheme, host, path, "", "")) for host in (parts.netloc, parts.netloc.rpartition("@")[2])
    )
    return with_password, without


def _first_cause(error: BaseException) -> BaseException:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return error
