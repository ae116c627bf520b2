"""One certificate for every port, which is renewed when its files change."""

from __future__ import annotations

import codecs
import contextlib
import ssl
from pathlib import Path
from typing import Any, NoReturn

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._server.access.changing_files import follow, read_named

_FLAGS = ("--tls-cert", "--tls-key", "--tls-client-ca")
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's codes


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
        self.http2_context = _RenewableContext(ssl.PROTOCOL_TLS_SERVER)
        contents = list(map(read_named, self._paths, _FLAGS))
        self._load(contents)
        follow(self._paths, contents, self._renew)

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
        contexts = [self._new_context(protocol, key, client_ca) for protocol in ("http/1.1", "h2")]
        self.context.current, self.http2_context.current = contexts
        if fault := _fault_of_dates(contexts[0], cert):
            say(f"Callers will refuse {self._titles[0]}: the {fault}.")

    def _new_context(self, protocol: str, key: bytes, client_ca: list[bytes]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols([protocol])
        self._load_pair(context, key)
        if client_ca:
            _trust(context, client_ca[0], self._titles[2])
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _load_pair(self, context: ssl.SSLContext, key: bytes) -> None:
        cert_title, key_title = self._titles[:2]

        def refuse_to_ask() -> NoReturn:
            raise LaunchError(f"{key_title} has a passphrase; make a copy without one, with openssl pkey")

        if b"PRIVATE KEY-----" not in key:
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


def _fault_of_dates(server: ssl.SSLContext, cert: bytes) -> str:
    """ssl cannot read a certificate's dates, but it checks them in a handshake. So one is held in memory."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    client.load_verify_locations(cadata=cert.decode("ascii", "ignore"))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    try:
        for end in ends * 2:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message if error.verify_code in (_NOT_YET_VALID, _EXPIRED) else ""
    except ssl.SSLError:
        pass  # the server wants a certificate from this client
    return ""
