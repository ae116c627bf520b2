"""A caller's TLS files, checked before the first call, and what a failed handshake means."""

from __future__ import annotations

import os
import ssl
from typing import NamedTuple, NoReturn, Union

FilePath = Union[str, os.PathLike[str]]

_REFUSALS_OF_OUR_CERTIFICATE = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "DECRYPT_ERROR", "ACCESS_DENIED")
_GIVE_CERTIFICATE = "give a client certificate that it trusts (cert=, or --tls-cert and --tls-key)"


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
