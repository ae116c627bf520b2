"""HTTP to one server, with every failure turned into a `ClientError`."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult

import requests

from envelopes._client.addresses import without_secrets
from envelopes._client.errors import CertificateError, ClientError, TimedOut
from envelopes._client.tls import Tls, certificate_fault, tls_advice
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import EMPTY, Message

_MAX_FOREIGN_MESSAGE = 300


class Transport:
    def __init__(
        self, address: SplitResult, timeout: float | None, headers: Mapping[str, str], api_key: str | None, tls: Tls
    ) -> None:
        self.url = without_secrets(address)
        if tls.is_set and address.scheme != "https":
            raise ValueError(f"{self.url} does not use TLS, so no certificate would be checked or sent; write https://")
        self._address, self._timeout, self._tls = address, timeout, tls
        self._session = requests.Session()
        self._session.headers.update(headers)
        # Triton would gzip every answer, which takes far longer than sending it.
        self._session.headers["accept-encoding"] = "identity"
        if api_key is not None:
            if "authorization" in self._session.headers or address.username:
                raise ValueError("give only one of an API key, an Authorization header and a password in the address")
            self._session.headers["authorization"] = f"Bearer {_checked_key(api_key)}"
        if "authorization" in self._session.headers and not address.username:
            self._session.auth = lambda request: request  # or else an entry in ~/.netrc would replace that header

    def send(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] = EMPTY, *, stream: bool = False
    ) -> requests.Response:
        """A GET, or a POST of `body`. Raises only if no answer comes. With `stream`, `chunks` reads a good answer."""
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                self._address._replace(path=self._address.path + path).geturl(),
                data=body,
                headers=dict(headers),
                timeout=self._timeout,
                allow_redirects=False,  # one would turn a POST into a GET, and send the caller's headers elsewhere
                stream=stream,
                verify=self._tls.verify,  # set on the session, it would lose to REQUESTS_CA_BUNDLE
                cert=self._tls.cert,
            )
            if response.status_code >= 300:
                response.content  # noqa: B018, which reads it
        except requests.RequestException as error:
            raise self._no_answer(error) from error
        if response.status_code >= 500:
            # uvicorn, under MLServer and KServe, drops the connection unannounced, which fails the next call.
            self._session.close()
        return response

    def chunks(self, response: requests.Response) -> Iterator[bytes]:
        """The body as it arrives."""
        try:
            yield from response.iter_content(None)
        except requests.RequestException as error:
            is_late = _is_timeout(error)
            raise self._timed_out() if is_late else ClientError(None, f"{self.url} broke off its answer") from error

    def close(self) -> None:
        self._session.close()

    def _no_answer(self, error: requests.RequestException) -> ClientError:
        if _is_timeout(error):
            return self._timed_out()
        cause = _first_cause(error)
        if fault := certificate_fault(cause, self.url):
            return CertificateError(None, fault)
        reason = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {quote(str(cause))}"
        advice = [
            "check that the server runs, and that this is its HTTP port",
            tls_advice(cause, self._address.scheme == "https"),
        ]
        return ClientError(None, f"no answer from {self.url} ({reason}); {'; '.join(filter(None, advice))}")

    def _timed_out(self) -> ClientError:
        return TimedOut(None, f"{self.url} did not answer within the timeout of {self._timeout} s")


def message_of(response: requests.Response, body: bytes) -> Message:
    """The copy of the body is what makes the arrays that are read from it writable."""
    return Message(bytearray(body), {name.lower(): value for name, value in response.headers.items()})


def document_of(response: requests.Response) -> Any:
    """The body as JSON; None if it is something else."""
    try:
        return json.loads(response.content)
    except (ValueError, RecursionError):
        return None


def checked(response: requests.Response) -> requests.Response:
    if response.status_code >= 300:
        raise ClientError(response.status_code, error_text(response))
    return response


def error_text(response: requests.Response) -> str:
    if response.is_redirect:
        return f"it has moved to {response.headers['location']}; use that address"
    document = document_of(response)
    for key in ("error", "message", "detail") if isinstance(document, dict) else ():  # v2, TorchServe, FastAPI
        if said := document.get(key):
            return str(said.get("message", said) if isinstance(said, dict) else said)  # OpenAI's is an object
    return " ".join(response.content[:_MAX_FOREIGN_MESSAGE].decode(errors="replace").split()) or response.reason


def _checked_key(api_key: str) -> str:
    key = api_key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("an API key is one line of ASCII, and is not empty")
    return key


def _is_timeout(error: requests.RequestException) -> bool:
    return isinstance(error, requests.Timeout) or isinstance(_first_cause(error), (TimeoutError, socket.timeout))


def _first_cause(error: BaseException) -> BaseException:
    """urllib3 keeps some causes only among an exception's arguments."""
    causes = (error.__cause__, error.__context__, *error.args)
    return next((_first_cause(one) for one in causes if isinstance(one, BaseException)), error)
