import json
import queue
import re
import socket

import grpc
import pytest
import requests
from support.gateway import gateway
from support.guarded import INFER, ask, grpc_infer, grpc_request, refusal_at_start, stream_infer
from support.rig import wait_for

from envelopes._engine.errors import LaunchError
from envelopes._server.access import changing_files
from envelopes._server.access.keys import KeyFile
from envelopes._server.routes.endpoints import ROUTES

KEY = {"Authorization": "Bearer first-secret"}
METADATA = [("authorization", "Bearer first-secret")]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text("first-secret\npassing-secret\n")
    return path


@pytest.fixture(scope="module")
def served(probe_store, keys):
    with gateway(probe_store, "--api-key-file", keys, "--access-log", "-", "--verbose") as running:
        yield running
        assert "-secret" not in running.output()


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.grpc) as opened:
        yield opened


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(changing_files, "POLL_SECONDS", 0.02)


def key_file(folder, content):
    (folder / "keys").write_bytes(content)
    return KeyFile(folder / "keys", "--api-key-file")


def admitted(keys, *candidates):
    return [key for key in candidates if keys.admits(f"Bearer {key}")]


@pytest.mark.parametrize(
    "content",
    [b"a\nb", b"\xef\xbb\xbfa\r\nb\r\n", b"\n\n  a\t\n\nb \n", b"a\rb\r", "# Zoë's\na\n#c\nb\na\n".encode()],
)
def test_key_files_as_people_save_them(tmp_path, content):
    assert admitted(key_file(tmp_path, content), "a", "b", "", " ", "A", "ab", "#c", "c", "é") == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no key"),
        (b"\xef\xbb\xbf\r\n# none yet\n", "holds no key"),
        ("hidden\r\n".encode("utf-16"), "UTF-16"),
        (b"a\nhidden # for Ann\n", "line 2"),
        (b'{\n  "inference": {"key": "hidden"}\n}', "line 2"),
    ],
)
def test_a_faulty_key_file_is_named_but_not_quoted(tmp_path, content, cause):
    with pytest.raises(LaunchError, match=cause) as raised:
        key_file(tmp_path, content)
    assert "hidden" not in str(raised.value)


def test_only_the_bearer_scheme_is_taken(tmp_path):
    keys = key_file(tmp_path, b"k")
    sent = ["Bearer k", "bearer k", "BEARER   k", "k", "Basic k", "Bearer", "Bearerk", "Bearer k k", ""]
    assert list(filter(keys.admits, sent)) == sent[:3]


@pytest.mark.usefixtures("quick_polls")
def test_a_faulty_empty_or_vanished_file_only_takes_keys_away(tmp_path):
    keys, path = key_file(tmp_path, b"a\nb\n"), tmp_path / "keys"
    for change, left in [
        (lambda: path.write_text("a\nc\nnot a key\n"), ["a"]),
        (path.unlink, []),
        (lambda: path.write_text("c"), ["c"]),
        (lambda: path.write_text(""), []),
    ]:
        change()
        wait_for(lambda left=left: admitted(keys, "a", "b", "c", "") == left, 10)


@pytest.mark.usefixtures("quick_polls")
def test_a_kubernetes_secret_is_followed(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys").write_text(name)
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "keys").symlink_to("..data/keys")
    keys = KeyFile(tmp_path / "keys", "--api-key-file")
    (tmp_path / "..next").symlink_to("new")
    (tmp_path / "..next").replace(tmp_path / "..data")
    wait_for(lambda: admitted(keys, "old", "new") == ["new"], 10)


@pytest.mark.parametrize(("name", "cause"), [("", "empty name"), ("absent", "no such file"), (".", "is a directory")])
def test_a_key_file_that_is_not_there_stops_the_start(probe_store, name, cause):
    assert cause in refusal_at_start(probe_store, "--api-key-file", name)


def some_path(pattern):
    """A path that the pattern matches: its first choices, with no optional part."""
    path = re.sub(r"\(\?P<\w+>(\[.*?\]|\.)\+\)", "rows", pattern)
    while (
        simpler := re.sub(r"\((?:\?:|\?P<\w+>)?([^()|]*)[^()]*\)(\??)", lambda m: "" if m[2] else m[1], path)
    ) != path:
        path = simpler
    return re.sub(r"\[(.).*?\]", r"\1", path.split("|")[0]).replace("\\", "")


def test_every_route_but_the_probes_and_the_page_needs_a_key(served):
    paths = {some_path(route.pattern): route for route in ROUTES}
    assert [path for path, route in paths.items() if not re.fullmatch(route.pattern, path)] == []
    reached = {
        path
        for path in [*paths, "/no/such/route", "/docs/..%2Fmetrics", "/v2/models/absent"]
        for verb in ("GET", "POST", "DELETE", "OPTIONS")
        if requests.request(verb, served.url + path, timeout=30).status_code != 401
    }
    assert reached - {"/docs"} == {"", "/ping", "/v2/health/live", "/v2/health/ready"}


def test_a_refusal_says_what_to_send_in_its_routes_form(served):
    assert ask(served, headers=KEY).status_code == 200
    absent, wrong = ask(served), ask(served, headers={"Authorization": "Bearer wrong-secret"})
    assert (absent.headers["www-authenticate"], "Bearer KEY" in absent.json()["error"]) == ("Bearer", True)
    assert (wrong.status_code, "secret" in wrong.text) == (401, False)
    assert requests.post(f"{served.url}/predictions/rows", timeout=30).json()["code"] == 401


def test_the_refusal_comes_before_the_body(served):
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), 30) as connection:
        connection.sendall(f"POST {INFER} HTTP/1.1\r\ncontent-length: 9999999\r\nexpect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 401")
    assert requests.post(served.url + INFER, bytes(20 << 20), timeout=30).status_code == 401


def test_a_connection_does_not_remember_a_key(served):
    with requests.Session() as session:
        sent = [session.get(f"{served.url}/v2", headers=headers, timeout=30) for headers in (KEY, {}, KEY)]
    assert [response.status_code for response in sent] == [200, 401, 200]


def test_probes_tell_only_their_status(tmp_path, keys):
    with gateway(tmp_path, "--api-key-file", keys, wait="/v2/health/live") as empty:
        for path, status in [("/v2/health/ready", {"ready": False}), ("/ping", {"status": "Unhealthy"})]:
            response = requests.get(empty.url + path, timeout=30)
            assert (response.status_code, response.json()) == (503, status)
            assert "error" in requests.get(empty.url + path, headers=KEY, timeout=30).json()


def test_every_grpc_method_but_the_probes_needs_a_key(channel):
    def code(method):
        try:
            channel.unary_unary(method)(b"", timeout=30)
        except grpc.RpcError as error:
            return error.code()

    methods = {
        "inference.GRPCInferenceService": "ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelConfig "
        "ModelInfer ModelStreamInfer Invented",
        "tensorflow.serving.PredictionService": "Predict GetModelMetadata",
        "tensorflow.serving.ModelService": "GetModelStatus",
    }
    codes = {name: code(f"/{service}/{name}") for service, names in methods.items() for name in names.split()}
    assert (codes.pop("ServerLive"), codes.pop("ServerReady")) == (None, None)
    assert set(codes.values()) == {grpc.StatusCode.UNAUTHENTICATED}


def test_a_stream_ends_when_its_key_is_taken_away(served, channel, keys):
    outgoing = queue.Queue()
    answers = stream_infer(channel, iter(outgoing.get, None), [("authorization", "Bearer passing-secret")])
    outgoing.put(grpc_request("header", "x"))
    assert next(answers).infer_response.outputs
    keys.write_text("first-secret\n")
    wait_for(lambda: ask(served, headers={"Authorization": "Bearer passing-secret"}).status_code == 401, 20)
    outgoing.put(grpc_request("header", "x"))
    with pytest.raises(grpc.RpcError) as raised:
        next(answers)
    outgoing.put(None)
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


def assert_handler_sees_no_key(server):
    for spelling in ("Authorization", "authorization", "AUTHORIZATION"):
        headers = {spelling: KEY["Authorization"], "x-other": "seen"}
        told = requests.post(f"{server.url}/predictions/rows", b"x", headers=headers, timeout=30).json()
        assert (told["headers"]["x-other"], "secret" in json.dumps(told)) == ("seen", False)
    with grpc.insecure_channel(server.grpc) as channel:
        metadata, request = [*METADATA, ("x-other", "seen")], grpc_request("tell", "x")
        for answer in (grpc_infer(channel, request, metadata), *stream_infer(channel, iter([request]), metadata)):
            assert ("x-other" in str(answer), "secret" in str(answer)) == (True, False)


def test_a_handler_never_sees_a_key(served):
    assert_handler_sees_no_key(served)


@pytest.mark.server
def test_nor_does_one_under_java(probe_store, keys):
    with gateway(
        probe_store, "--engine", "torchserve", "--api-key-file", keys, "--access-log", "-", "--verbose"
    ) as java:
        assert_handler_sees_no_key(java)
        wait_for(lambda: '"method":"ModelStreamInfer"' in java.output())
        assert "-secret" not in java.output()
