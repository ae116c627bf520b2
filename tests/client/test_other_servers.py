"""`Client` against scripted servers: one with no binary extension, and ones that misbehave."""

import json
import pickle
import socket

import numpy as np
import pytest
from packing.tools import fails, succeeds
from support.rig import free_ports

from client.scripted import ANSWER, X, scripted
from envelopes import Client, ClientError


@pytest.mark.parametrize("extensions", [[], ["binary_tensor_data"]])
def test_binary_is_sent_only_where_the_server_has_it(extensions):
    with scripted({"/v2": (200, {"extensions": extensions}), "/v2/models/m/infer": (200, ANSWER)}) as (url, seen):
        client = Client(url, headers={"Authorization": "Bearer k"})
        assert [client.infer("m", X)["y"].tolist() for _ in range(2)] == [[7], [7]]
    assert [path for path, _, _ in seen] == ["/v2", "/v2/models/m/infer", "/v2/models/m/infer"]
    assert all(headers["authorization"] == "Bearer k" for _, headers, _ in seen)
    assert seen[-1][2].endswith(X["x"].tobytes()) == bool(extensions)


def test_an_infinity_is_not_turned_into_null():
    with scripted({}) as (url, _), pytest.raises(ValueError, match="infinity"):
        Client(url).infer("m", {"x": np.float32([np.inf])})


@pytest.mark.parametrize("tail", ["/prefix", "/prefix/", "/prefix/v2/", "/prefix/v2/models/other/infer "])
def test_a_prefix_is_kept_and_a_name_stays_one_segment(tail):
    with scripted({"/prefix/v2/models/a%2F..%3Fb/versions/1%23/infer": (200, ANSWER)}) as (url, _):
        assert Client(url.upper() + tail).infer("a/..?b", X, version="1#")


@pytest.mark.parametrize(
    "url", ["", "ftp://host", "localhost:port", "http://", "http://[", "a b", "host:1?x=1", "8080", 8080]
)
def test_what_is_no_address_is_refused(url):
    with pytest.raises(ValueError, match="is not a server's address"):
        Client(url)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (502, b"<h1>Bad\n gateway</h1>" + b" " * 999, "<h1>Bad gateway</h1>"),
        (503, b"", "Service Unavailable"),
        (422, {"detail": "no"}, "no"),
        (307, b"", "it has moved to /moved; use that address"),
        (200, [1], "the answer of 'm' is not KServe v2"),
    ],
)
def test_any_answer_that_is_not_outputs_is_an_error(status, body, message):
    with scripted({"/v2/models/m/infer": (status, body)}) as (url, _), pytest.raises(ClientError) as raised:
        Client(url).infer("m", X)
    copy = pickle.loads(pickle.dumps(raised.value))  # as it leaves a process pool
    assert copy.status == status
    assert copy.message.startswith(message)


def test_a_connection_is_kept_but_not_after_a_server_error():
    answers = {"/v2/models/m/infer": (200, ANSWER), "/v2/health/ready": (500, b"")}
    with scripted(answers) as (url, seen), Client(url) as client:
        client.infer("m", X), client.is_ready(), client.infer("m", X)
    _, first, failed, after = (headers["from-port"] for _, headers, _ in seen)
    assert first == failed != after


def test_a_silent_server_times_out():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(ClientError, match="within the timeout") as raised,
    ):
        Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.1).infer("m", X)
    assert raised.value.status is None


def test_no_server_is_not_live_and_its_password_is_not_shown():
    client = Client(f"http://me:secret@127.0.0.1:{free_ports(1)[0]}")
    assert not client.is_live()
    assert not client.is_ready("m")
    with pytest.raises(ClientError, match="Connection refused") as raised:
        client.infer("m", X)
    assert "secret" not in f"{raised.value} {client}"


def test_a_failed_first_contact_is_not_remembered():
    answers = {"/v2": (503, b""), "/v2/health/ready": (200, b""), "/v2/models/m/ready": (200, {"ready": False})}
    with scripted(answers) as (url, _):
        client = Client(url)
        assert not client.is_ready()
        answers["/v2"] = (401, {"error": "who?"})
        with pytest.raises(ClientError, match="401"):
            client.is_ready()
        answers["/v2"] = (200, {})
        assert client.is_ready()
        assert not client.is_ready("m")


def test_a_servers_text_cannot_act_on_the_terminal():
    name = "m\x1b[2J\x9b\u202e"
    text = {"outputs": [{"name": name, "shape": [1], "datatype": "BYTES", "data": [name]}]}
    answers = {
        "/v2/repository/index": (200, [{"name": "m"}]),
        "/v2/models/m": (200, {"name": name, "outputs": text["outputs"]}),
        "/v2/models/m/infer": (200, text),
        "/v2/models/bad/infer": (500, {"error": f"{name}\nmore"}),
    }
    with scripted(answers) as (url, _):
        answer = succeeds("infer", "m", "--text", "a", "--url", url)
        printed = [answer, succeeds("inspect", url), fails("infer", "bad", "--text", "a", "--url", url)]
    assert json.loads(answer) == {name: [name]}
    assert all("m\\u001b[2J\\u009b\\u202e" in one and one.isascii() for one in printed)


def test_an_answer_with_no_outputs_fails_the_command():
    with scripted({"/v2/models/m/infer": (200, {"outputs": []})}) as (url, _):
        assert "has no outputs" in fails("infer", "m", "--text", "a", "--url", url)
