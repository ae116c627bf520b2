"""What the server says at start about the ports that it leaves open. Nothing here listens."""

from types import SimpleNamespace

import pytest

from envelopes._engine.errors import LaunchError
from envelopes._server.access import Access
from envelopes._server.http.server import Listener
from envelopes._server.run import ports

KEYS, TLS, MUTUAL = object(), SimpleNamespace(is_mutual=False), SimpleNamespace(is_mutual=True)


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(ports, "say", lines.append)
    return lines


def listener(host, rules):
    return Listener(SimpleNamespace(getsockname=lambda: (host, 8080)), (), rules)


@pytest.mark.parametrize(
    ("host", "rules", "flags"),
    [
        ("127.0.0.1", Access(), []),
        ("::1", Access(), []),
        ("0.0.0.0", Access(), ["--api-key-file"]),
        ("::", Access(tls=TLS), ["--api-key-file"]),
        ("0.0.0.0", Access(KEYS), ["--tls-cert"]),
        ("0.0.0.0", Access(KEYS, TLS), []),
        ("0.0.0.0", Access(tls=MUTUAL), []),
    ],
)
def test_the_inference_port(said, host, rules, flags):
    ports.check_inference(listener(host, rules))
    assert [flag for line in said for flag in ("--api-key-file", "--tls-cert") if flag in line] == flags


def test_grpc_on_a_host_of_its_own(said):
    inference = listener("127.0.0.1", Access())
    inference.hosts.append("0.0.0.0")
    ports.check_inference(inference)
    assert ["0.0.0.0" in line for line in said] == [True]


def test_management_off_loopback_needs_its_own_key(said):
    ports.check_management(listener("0.0.0.0", Access(KEYS, TLS)), Access())
    ports.check_management(listener("127.0.0.1", Access()), Access())
    assert said == []
    with pytest.raises(LaunchError, match="--management-key-file"):
        ports.check_management(listener("0.0.0.0", Access(tls=MUTUAL)), Access(KEYS))
    ports.check_management(listener("127.0.0.1", Access()), Access(KEYS))
    assert "--management-key-file" in said[0]
