"""Keys and TLS, against a scripted server."""

import ssl
import subprocess

import pytest
from click.testing import CliRunner

from client.scripted import ANSWER, X, scripted
from envelopes import Client, ClientError
from envelopes._cli.infer import infer

ANSWERS = {"/v2/models/m/infer": (200, ANSWER)}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    for name in ("server", "caller", "stranger"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name}.pem -keyout {name}.key"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls(pems, is_mutual=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pems / "server.pem", pems / "server.key")
    if is_mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(pems / "caller.pem")
    return context


def test_the_ca_that_is_given_is_the_one_trusted(pems, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pems / "stranger.pem"))
    with scripted(ANSWERS, tls(pems)) as (url, _):
        assert Client(url.removeprefix("https://"), verify=pems / "server.pem").infer("m", X)["y"].tolist() == [7]
        with pytest.raises(ClientError, match=r"certificate of .* is not trusted: self.signed.*--tls-ca"):
            Client(url).is_ready()
        with pytest.raises(ClientError, match="not trusted: Hostname mismatch"):
            Client(url.replace("127.0.0.1", "localhost"), verify=pems / "server.pem").is_live()
        with pytest.raises(ClientError, match="write https://"):
            Client(url.replace("https", "http")).infer("m", X)
    with scripted(ANSWERS) as (url, _), pytest.raises(ClientError, match="try http://"):
        Client(url.replace("http", "https"), timeout=5).infer("m", X)


def test_mutual_tls(pems, monkeypatch):
    monkeypatch.chdir(pems)
    with scripted(ANSWERS, tls(pems, is_mutual=True)) as (url, _):
        options = f"m --text a --url {url} --tls-ca server.pem --tls-cert caller.pem --tls-key caller.key"
        assert "[7]" in CliRunner().invoke(infer, options.split()).output
        for cert in (None, ("stranger.pem", "stranger.key")):
            with pytest.raises(ClientError, match="give a client certificate that it trusts"):
                Client(url, verify="server.pem", cert=cert).infer("m", X)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("http://127.0.0.1", {"verify": "server.pem"}, "does not use TLS"),
        ("127.0.0.1", {"verify": "absent.pem"}, "there is no file"),
        ("127.0.0.1", {"verify": ""}, "there is no file"),
        ("127.0.0.1", {"verify": "server.key"}, "holds no certificate"),
        ("127.0.0.1", {"cert": "caller.pem"}, "with its own private key"),
        ("127.0.0.1", {"cert": ("caller.pem", "stranger.key")}, "with its own private key"),
        ("127.0.0.1", {"api_key": "secret\nmore"}, "one line"),
        ("127.0.0.1", {"api_key": "secret", "headers": {"Authorization": "x"}}, "only one of"),
    ],
)
def test_credentials_that_would_not_be_used_are_refused(pems, monkeypatch, url, options, words):
    monkeypatch.chdir(pems)
    with pytest.raises(ValueError, match=words) as raised:
        Client(url, **options)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "sent"),
    [([], "Bearer variable"), (["--api-key", "k\n"], "Bearer k"), (["-H", "Authorization: x"], "x")],
)
def test_the_key_that_is_sent(tmp_path, options, sent):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other\n")
    with scripted(ANSWERS) as (url, seen):
        variables = {"ENVELOPES_API_KEY": "variable", "NETRC": str(tmp_path / "netrc")}
        assert CliRunner(env=variables).invoke(infer, ["m", "--text", "a", "--url", url, *options]).exit_code == 0
    assert {headers["authorization"] for _, headers, _ in seen} == {sent}
