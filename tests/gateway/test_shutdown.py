"""What a load balancer sees as a server stops. benchmarks/rolling_restart.py tries the same behind a real one."""

import contextlib
import http.client
import signal

import pytest
from support.gateway import gateway
from support.rig import HANDLERS, archive, wait_for

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return archive(tmp_path_factory.mktemp("store"), "rows", HANDLERS / "rows:obeys").parent


def connect(running):
    connection = http.client.HTTPConnection(running.url.removeprefix("http://"), timeout=30)
    connection.connect()
    return contextlib.closing(connection)


def call(connection, method, path, body=None):
    connection.request(method, path, body)
    response = connection.getresponse()
    response.read()
    return response.status, response.will_close


def test_during_the_delay_it_is_not_ready_but_answers_until_a_second_signal(store):
    with gateway(store, "--shutdown-delay=600") as running, connect(running) as kept:
        assert call(kept, "POST", "/invocations", b"hi") == (200, False)
        running.process.terminate()
        wait_for(lambda: "Stopping" in running.output())
        with connect(running) as new:
            wait_for(lambda: call(new, "GET", "/v2/health/ready") == (503, True))
            assert call(new, "GET", "/v2/health/live") == call(new, "POST", "/invocations", b"hi") == (200, True)
        assert call(kept, "POST", "/invocations", b"hi") == (200, True)
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(30) == 0


def test_an_idle_connection_is_closed_and_not_reset(store):
    with gateway(store, "--shutdown-delay=0.1") as running, connect(running) as idle:
        assert call(idle, "GET", "/ping") == (200, False)
        running.process.terminate()
        assert (idle.sock.recv(1), running.process.wait(30)) == (b"", 0)


def test_an_idle_connection_is_closed_after_keep_alive(store):
    with gateway(store, "--keep-alive=1") as running, connect(running) as idle:
        assert call(idle, "GET", "/ping") == (200, False)
        assert (idle.sock.recv(1), running.process.poll()) == (b"", None)
