import json
import os
import shutil
import socket
import ssl
import subprocess
import time

import grpc
import pytest
import requests
from support.gateway import gateway
from support.guarded import INFER, ask, grpc_infer, refusal_at_start
from support.rig import wait_for

from envelopes._engine.errors import LaunchError
from envelopes._server.access import tls
from envelopes._server.access.tls import ServerTls

KEY = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Certificates that sign themselves, as NAME.pem and NAME.key."""
    folder = tmp_path_factory.mktemp("pems")
    curve = "ec -pkeyopt ec_paramgen_curve:prime256v1"
    kinds = {"server": curve, "renewed": "rsa:2048", "ann": curve, "bob": curve}
    commands = [
        f"req -x509 -nodes -newkey {kind} -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
        f"-out {name}.pem -keyout {name}.key"
        for name, kind in kinds.items()
    ]
    commands += ["pkey -in server.key -aes128 -passout pass:words -out locked.key"]
    commands += ["x509 -in server.pem -outform der -out server.der"]
    commands += ["req -new -key server.key -subj /CN=expired -out request"]
    commands += ["x509 -req -in request -CA ann.pem -CAkey ann.key -set_serial 1 -days 0 -out expired.pem"]
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    (folder / "empty").touch()
    (folder / "keys").write_text("k")
    (folder / "cut.key").write_bytes((folder / "server.key").read_bytes()[:100])
    return folder


def over_tls(running, **trust):
    running = running._replace(url=running.url.replace("http:", "https:"))
    wait_for(lambda: requests.get(f"{running.url}/ping", timeout=10, **trust).ok, 120, running.output)
    return running


@pytest.fixture(scope="module")
def served(probe_store, pems):
    """Its one file has both the key and the certificate, as a Windows editor saves them."""
    both = (pems / "server.key").read_bytes() + (pems / "server.pem").read_bytes()
    (pems / "both").write_bytes(b"\xef\xbb\xbf" + both.replace(b"\n", b"\r\n"))
    flags = ["--tls-cert", pems / "both", "--tls-key", pems / "both", "--api-key-file", pems / "keys"]
    with gateway(probe_store, *flags, "--max-bytes", "1MiB", "--stall-timeout", "2", wait=None) as running:
        yield over_tls(running, verify=pems / "server.pem")


def address(server):
    return "127.0.0.1", int(server.url.rpartition(":")[2])


def answers_http(server, pems, trusted, caller=None):
    cert = caller and (pems / f"{caller}.pem", pems / f"{caller}.key")
    try:
        return ask(server, verify=pems / f"{trusted}.pem", cert=cert, headers=KEY).ok
    except requests.ConnectionError:
        return False


def answers_grpc(server, pems, trusted, caller=None):
    names = [f"{trusted}.pem", *([f"{caller}.key", f"{caller}.pem"] if caller else [])]
    credentials = grpc.ssl_channel_credentials(*[(pems / name).read_bytes() for name in names])
    with grpc.secure_channel(server.grpc, credentials) as channel:
        try:
            return bool(grpc_infer(channel, metadata=[("authorization", "Bearer k")]).outputs)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            return False


def answers(*arguments):
    return answers_http(*arguments), answers_grpc(*arguments)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("absent server.key", "--tls-cert .*no such file"),
        ("empty server.key", "--tls-cert .* no sound certificate"),
        ("server.der server.key", "--tls-cert .* PEM"),
        ("server.key server.pem", "--tls-cert .* no sound certificate"),
        ("server.pem server.pem", "--tls-key .* no private key"),
        ("server.pem ann.key", "--tls-key .* is not the key of"),
        ("server.pem renewed.key", "--tls-key .* is not the key of"),
        ("server.pem locked.key", "--tls-key .* passphrase"),
        ("server.pem cut.key", "--tls-key .*damaged"),
        ("server.pem server.key empty", "--tls-client-ca .* no sound certificate"),
    ],
)
def test_a_bad_file_is_named(pems, files, cause):
    with pytest.raises(LaunchError, match=cause):
        ServerTls(*[pems / name for name in files.split()])


def test_half_of_the_flags_stops_the_start(probe_store, pems):
    assert "both --tls-cert and --tls-key" in refusal_at_start(probe_store, "--tls-client-ca", pems / "ann.pem")


def test_an_expired_certificate_is_named(pems, monkeypatch):
    said = []
    monkeypatch.setattr(tls, "say", said.append)
    time.sleep(1.1)  # it was made to last no time
    ServerTls(pems / "expired.pem", pems / "server.key", pems / "ann.pem")
    assert ["has expired" in line for line in said] == [True]


def test_both_ports_speak_only_tls(served, pems):
    assert answers(served, pems, "server") == (True, True)
    with pytest.raises(requests.ConnectionError):
        requests.get(served.url.replace("https:", "http:"), timeout=30)
    with grpc.insecure_channel(served.grpc) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        grpc_infer(channel)
    assert "Traceback" not in served.output()


@pytest.mark.parametrize(("headers", "status"), [({}, 401), (KEY, 413)])
def test_an_early_refusal_reaches_a_caller_who_is_still_sending(served, pems, headers, status):
    sent = requests.post(served.url + INFER, bytes(30 << 20), headers=headers, verify=pems / "server.pem", timeout=60)
    assert sent.status_code == status


def test_a_handshake_that_stalls_is_dropped(served, pems):
    addresses = [address(served), ("127.0.0.1", int(served.grpc.rpartition(":")[2]))]
    stalled = [socket.create_connection(one, 30) for one in addresses]
    for connection in stalled:
        connection.sendall(b"\x16\x03\x01")
    assert answers(served, pems, "server") == (True, True)
    for connection in stalled:
        with connection:
            assert connection.recv(100) == b""


def test_mutual_tls_and_renewal(probe_store, pems, tmp_path):
    def install(**sources):
        for name, source in sources.items():
            shutil.copy(pems / source, tmp_path / name)

    install(cert="server.pem", key="server.key", ca="ann.pem")
    flags = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", "--tls-client-ca", tmp_path / "ca"]
    with gateway(probe_store, *flags, wait=None) as running:
        server = over_tls(running, verify=pems / "server.pem", cert=(pems / "ann.pem", pems / "ann.key"))
        assert answers(server, pems, "server", "ann") == (True, True)
        assert answers(server, pems, "server", "bob") == answers(server, pems, "server") == (False, False)
        install(cert="renewed.pem")
        wait_for(lambda: "earlier ones stay in use" in server.output())
        assert answers(server, pems, "server", "ann") == (True, True)
        install(key="renewed.key", ca="bob.pem")
        wait_for(lambda: "new connections use them" in server.output())
        assert answers(server, pems, "renewed", "bob") == (True, True)
        assert answers(server, pems, "renewed", "ann") == answers(server, pems, "renewed") == (False, False)


def test_draining_waits_for_a_slow_reader(probe_store, pems):
    size, flags = 6_000_000, ["--tls-cert", pems / "server.pem", "--tls-key", pems / "server.key"]
    body = json.dumps({"inputs": [{"name": "large", "shape": [1], "datatype": "INT64", "data": [size]}]})
    with gateway(probe_store, *flags, wait=None) as running, socket.socket() as plain:
        server = over_tls(running, verify=pems / "server.pem")
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        plain.connect(address(server))
        context = ssl.create_default_context(cafile=os.fspath(pems / "server.pem"))
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection, connection.makefile("rb") as reply:
            connection.sendall(f"POST {INFER} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            pieces = [reply.read(1)]
            server.process.terminate()
            while piece := reply.read(1 << 19):
                pieces.append(piece)
                time.sleep(0.25 * (server.process.poll() is None))
        assert b"".join(pieces).count(b"x") >= size
        assert server.process.wait(30) == 0
