"""Faults of a worker or a caller, after each of which the shared gateway must go on serving."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil
import pytest
import requests
from support.rig import wait_for

pytestmark = pytest.mark.server


def infer(served, body, model="rows", **options):
    return requests.post(f"{served.url}/v2/models/{model}/infer", json=body, timeout=120, **options)


def command(name, value=0):
    return {"inputs": [{"name": name, "shape": [1], "datatype": "INT32", "data": [value]}]}


def connect(served, sent=b""):
    host, port = served.url.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    connection.sendall(sent)
    return connection


def head(length, extra=b""):
    return b"POST /v2/models/rows/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%b\r\n" % (length, extra)


def whole(body):
    return head(len(json.dumps(body))) + json.dumps(body).encode()


@pytest.fixture(autouse=True)
def _service_resumes(served):
    yield
    wait_for(lambda: infer(served, command("x")).ok, 120, served.output)
    served.wait_for("/v2/health/ready")
    assert "The gateway failed" not in served.output()


def test_a_dead_worker_is_a_500_and_the_next_request_waits_for_another(served):
    response = infer(served, command("die"))
    assert (response.status_code, "worker died" in response.json()["error"]) == (500, True)
    assert infer(served, command("x")).ok
    assert (
        'envelopes_worker_restarts_total{model="rows",version="1.0"} 0'
        not in requests.get(f"{served.url}/metrics").text
    )


def test_a_killed_worker(served, hold):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(infer, served, hold.request())
        hold.wait()
        psutil.Process(int((hold.folder / "pid").read_text())).kill()
    assert held.result().status_code == 500
    assert "worker died" in held.result().json()["error"]


def test_a_handler_past_its_timeout(served, hold):
    response = infer(served, hold.request())
    assert (response.status_code, "responseTimeout" in response.json()["error"]) == (500, True)
    wait_for(lambda: "[rows_1.0] A worker ran past its responseTimeout of 5 s" in served.output())


def test_a_full_queue_stays_503(served, hold):
    with ThreadPoolExecutor(4) as pool:
        held = pool.submit(infer, served, hold.request())
        hold.wait()
        others = [pool.submit(infer, served, command("x")) for _ in range(3)]
        refused = next(as_completed(others)).result()
        hold.release()
    assert (refused.status_code, "queue is full" in refused.json()["error"]) == (503, True)
    assert sorted(one.result().status_code for one in [held, *others]) == [200, 200, 200, 503]


def test_an_oversized_reply_costs_no_worker(served):
    workers = set(served.workers())
    assert infer(served, command("large", 17 << 20)).status_code == 413
    assert infer(served, command("large", 15 << 20)).ok
    assert set(served.workers()) == workers


def test_a_handlers_error_goes_to_the_log_only(served):
    response = infer(served, command("crash"))
    assert (response.status_code, "secret" in response.text) == (500, False)
    wait_for(lambda: "a secret" in served.output())
    assert "\x1b" not in served.output()


def test_a_streamed_chunk_is_not_held_back(served, hold):
    with infer(served, hold.request("stream"), stream=True) as response:
        chunks = response.iter_content(None)
        assert next(chunks) == b"first "
        hold.release()
        assert json.loads(b"".join(chunks))["outputs"][0]["data"] == ["released"]


@pytest.mark.parametrize("extra", [b"", b"Expect: 100-continue\r\n"])
def test_an_oversized_body_is_refused_before_it_is_sent(served, extra):
    with connect(served, head(17 << 20, extra)) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unknown_length_is_refused_before_it_ends(served):
    with connect(
        served, b"POST /predictions/rows HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    ) as connection:
        connection.sendall(b"100000\r\n%b\r\n" % bytes(1 << 20) * 17)
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_client_that_sends_it_all_still_hears_the_413(served):
    response = infer(served, None, data=bytes(40 << 20))
    assert (response.status_code, "--max-bytes" in response.json()["error"]) == (413, True)


def test_a_client_that_asks_first_is_told_to_go_on(served):
    body = json.dumps(command("x")).encode()
    with connect(served, head(len(body), b"Expect: 100-continue\r\n")) as connection:
        assert connection.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "sent",
    [
        b"\x00\x01 nonsense\r\n\r\n",
        head(0, b"X-Request-Id: \xff\xfe\r\n"),
        b"POST /predictions/rows HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
)
def test_malformed_requests_are_400(served, sent):
    with connect(served, sent) as connection:
        assert connection.recv(1000).split()[1] == b"400"


def test_a_vanished_callers_answer_reaches_nobody_else(served, hold):
    with connect(served, whole(hold.request())):
        hold.wait()
    wait_for(lambda: 'status="499"' in requests.get(f"{served.url}/metrics", timeout=30).text)
    hold.release()
    assert infer(served, command("x")).json()["outputs"][0]["name"] == "x"
