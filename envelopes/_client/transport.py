"""HTTP to one server: its address as people type it, the caller's TLS files, and every failure as a `ClientError`."""

from __future__ import annotations

import json
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, Union
from urllib.parse import SplitResult, urlsplit
from urllib.parse import quote as percent_encoded

import requests

from envelopes._client.errors import CertificateError, ClientError, TimedOut
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import EMPTY, Message

FilePath = Union[str, os.PathLike[str]]

_REFUSALS_OF_OUR_CERTIFICATE = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "DECRYPT_ERROR", "ACCESS_DENIED")
_GIVE_CERTIFICATE = "give a client certificate that it trusts (cert=, or --tls-cert and --tls-key)"
_MAX_FOREIGN_MESSAGE = 300


def parse_address(url: str, default_scheme: str, may_have_query: bool = False) -> SplitResult:
    text = str(url).strip()
    try:
        parts = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        is_usable = False
    # A bare port would be read as a host's number.
    if not is_usable or (parts.query and not may_have_query) or text.isdigit():
        raise ValueError(f"{text.rpartition('@')[2]!r} is not a server's address, such as http://localhost:8080")
    return parts._replace(fragment="")


def server_root(address: SplitResult) -> SplitResult:
    """People paste the address of a route. What stands before /v2 is a proxy's prefix, and is kept."""
    path = f"{address.path.rstrip('/')}/"
    for route in ("/v2/models/", "/v2/health/", "/predictions/"):
        path = path.partition(route)[0]
    return address._replace(path=path.rstrip("/").removesuffix("/v2"))


def without_secrets(address: SplitResult) -> str:
    return address._replace(netloc=address.netloc.rpartition("@")[2], query="").geturl()


def v2_path(model: str, version: str | int | None) -> str:
    return _path("v2", "models", model, *([] if version is None else ["versions", str(version)]))


def predictions_path(model: str, version: str | int | None) -> str:
    return _path("predictions", model, *([] if version is None else [str(version)]))


def _path(*segments: str) -> str:
    for segment in segments:
        if segment in ("", ".", ".."):
            raise ValueError(f"{segment!r} is not a model's name or version")
    return "".join(f"/{percent_encoded(segment, safe='')}" for segment in segments)


class Tls(NamedTuple):
    """`verify` and `cert` as `requests` takes them."""

    verify: bool | str = True
    cert: str | tuple[str, str] | None = None

    @property
    def is_set(self) -> bool:
        """Whether the caller counts on TLS."""
        return isinstance(self.verify, str) or self.cert is not None

    @property
    def default_scheme(self) -> str:
        return "http" if self == Tls() else "https"


def checked_tls(verify: bool | FilePath, cert: FilePath | tuple[FilePath, FilePath] | None) -> Tls:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not isinstance(verify, bool):
        verify = _existing(verify)
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(verify) else "cafile": verify})
        except OSError:
            raise ValueError(f"{verify} holds no certificate in PEM format") from None
    if cert is None:
        return Tls(verify)
    certificate, key = map(_existing, cert if isinstance(cert, (tuple, list)) else (cert, cert))

    def refuse_to_ask() -> NoReturn:
        raise ValueError(f"the private key in {key} is encrypted; give one with no passphrase")

    try:
        context.load_cert_chain(certificate, key, refuse_to_ask)
    except OSError:
        files = " and ".join(dict.fromkeys((certificate, key)))
        raise ValueError(f"there is no PEM certificate with its own private key in {files}") from None
    return Tls(verify, (certificate, key))


def certificate_fault(cause: BaseException, url: str) -> str | None:
    if isinstance(cause, ssl.SSLCertVerificationError):
        is_unknown = "self" in cause.verify_message or "issuer" in cause.verify_message
        advice = "; give the certificate of its CA (verify=, or --tls-ca)" if is_unknown else ""
        return f"the certificate of {url} is not trusted: {cause.verify_message.rstrip('.')}{advice}"
    reason = (cause.reason or "") if isinstance(cause, ssl.SSLError) else ""
    if any(word in reason for word in _REFUSALS_OF_OUR_CERTIFICATE):
        return f"{url} refused the TLS handshake ({reason}); {_GIVE_CERTIFICATE}"
    return None


def tls_advice(cause: BaseException, is_https: bool) -> str | None:
    """Many servers hang up, with no word, on a caller who lacks TLS or a certificate."""
    if getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it seems not to use TLS, so try http://"
    if not isinstance(cause, (ConnectionResetError, BrokenPipeError, ssl.SSLError)):
        return None
    return f"if it asks for mutual TLS, {_GIVE_CERTIFICATE}" if is_https else "if it uses TLS, write https://"


def _existing(path: FilePath) -> str:
    full = os.path.abspath(os.path.expanduser(path))
    if not os.fspath(path) or not os.path.exists(full):
        raise ValueError(f"there is no file {os.fspath(path)!r}")
    return full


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
