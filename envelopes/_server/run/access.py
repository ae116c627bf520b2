"""The rules of access that the command line asks for, and what it leaves open."""

from __future__ import annotations

from envelopes._engine.console import say
from envelopes._engine.errors import LaunchError
from envelopes._server.access import Access
from envelopes._server.access.keys import KeyFile
from envelopes._server.access.tls import ServerTls
from envelopes._server.http.server import Listener
from envelopes._server.run.options import Options

_IN_THE_CLEAR = "will cross the network in the clear, unless a proxy encrypts them; see --tls-cert."


def inference_access(options: Options) -> Access:
    keys = KeyFile(options.api_key_file, "--api-key-file") if options.api_key_file else None
    return Access(keys, _tls(options), options.cors_origins)


def management_access(options: Options, inference: Access) -> Access:
    """No page may call it: an origin that was let in to ask a model must not come to change the models."""
    keys = KeyFile(options.management_key_file, "--management-key-file") if options.management_key_file else None
    return Access(keys, inference.tls, refuses_pages=keys is None)


def check_inference(listener: Listener) -> None:
    keys, tls = listener.access.keys, listener.access.tls
    host = listener.exposed_host
    if host is None or (tls and tls.is_mutual):
        return
    if keys is None:
        say(f"Anyone who can reach {host} may call the models, with no key; --api-key-file asks for one.")
    elif tls is None:
        say(f"Keys {_IN_THE_CLEAR}")


def check_management(listener: Listener, inference: Access) -> None:
    if listener.access.keys is not None:
        if listener.exposed_host and listener.access.tls is None:
            say(f"Management keys {_IN_THE_CLEAR}")
    elif listener.exposed_host:
        raise LaunchError(
            f"management on {listener.host} would let other machines change the models; "
            "give --management-key-file, or keep it on 127.0.0.1"
        )
    elif inference.keys is not None:
        say("Any program on this machine may manage the models, with no key; --management-key-file asks for one.")


def _tls(options: Options) -> ServerTls | None:
    if options.tls_cert and options.tls_key:
        return ServerTls(options.tls_cert, options.tls_key, options.tls_client_ca)
    if options.tls_cert or options.tls_key or options.tls_client_ca:
        raise LaunchError("TLS needs both --tls-cert and --tls-key; they may name the same file")
    return None
