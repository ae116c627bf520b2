"""One certificate for HTTP, through the standard library's ssl, and for gRPC, through grpcio's own TLS."""

from __future__ import annotations

import codecs
import ssl
from pathlib import Path
from typing import Any, NoReturn

import grpc

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._server.access.changing_files import follow, read_named
from envelopes._server.access.tls_flaws import PRIVATE_KEY, fault_of_dates, kind_that_grpc_lacks

_FLAGS = ("--tls-cert", "--tls-key", "--tls-client-ca")


class _RenewableContext(ssl.SSLContext):
    """A listener keeps one context for life, and a context cannot forget a CA. So this one hands each connection on."""

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **keywords: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **keywords)


class ServerTls:
    """Raises `LaunchError` unless the files are sound. From then on, new connections get the last sound ones."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None = None) -> None:
        self._paths = [cert, key, *([client_ca] if client_ca else [])]
        self._titles = [f"{flag} {str(path)!r}" for flag, path in zip(_FLAGS, self._paths)]
        self.is_mutual = client_ca is not None
        self.context = _RenewableContext(ssl.PROTOCOL_TLS_SERVER)
        contents = list(map(read_named, self._paths, _FLAGS))
        self._load(contents)
        follow(self._paths, contents, self._renew)

    def grpc_credentials(self) -> Any:
        in_use = self._for_grpc

        def renewed() -> Any:
            nonlocal in_use
            before, in_use = in_use, self._for_grpc
            return None if in_use is before else in_use

        return grpc.dynamic_ssl_server_credentials(in_use, renewed, require_client_authentication=self.is_mutual)

    def _renew(self, contents: list[bytes]) -> None:
        try:
            self._load(contents)
        except LaunchError as error:
            say(f"The TLS files have changed, but the earlier ones stay in use: {error}")
        else:
            say("The TLS files have changed, and new connections use them.")

    def _load(self, contents: list[bytes]) -> None:
        cert, key, *client_ca = (content.removeprefix(codecs.BOM_UTF8) for content in contents)
        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert, self._titles[0])  # ssl would not say which file is bad
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        self._load_pair(context, key)
        if client_ca:
            _trust(context, client_ca[0], self._titles[2])
            context.verify_mode = ssl.CERT_REQUIRED
        self._for_grpc = grpc.ssl_server_certificate_configuration([(key, cert)], *client_ca)
        self.context.current = context
        if fault := fault_of_dates(context, cert):
            say(f"Callers will refuse {self._titles[0]}: the {fault}.")
        if kind := kind_that_grpc_lacks(key):
            say(f"gRPC calls will fail, since {self._titles[1]} is of the kind {kind}; use RSA, P-256 or P-384.")

    def _load_pair(self, context: ssl.SSLContext, key: bytes) -> None:
        cert_title, key_title = self._titles[:2]

        def refuse_to_ask() -> NoReturn:
            raise LaunchError(f"{key_title} has a passphrase; make a copy without one, with openssl pkey")

        if not PRIVATE_KEY.search(key):
            raise LaunchError(f"{key_title} holds no private key in PEM form (-----BEGIN PRIVATE KEY-----)")
        try:
            context.load_cert_chain(self._paths[0], self._paths[1], refuse_to_ask)
        except OSError as error:
            reason = getattr(error, "reason", None) or "damaged"
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise LaunchError(f"{key_title} is not the key of the first certificate in {cert_title}") from None
            raise LaunchError(f"{cert_title} and {key_title} cannot be used ({_in_words(reason)})") from None


def _trust(context: ssl.SSLContext, pem: bytes, title: str) -> None:
    try:
        context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise LaunchError(f"{title} holds no sound certificate in PEM form (-----BEGIN CERTIFICATE-----)") from None


def _in_words(reason: str) -> str:
    return reason.lower().replace("_", " ")
