"""Our own HTTP layer, on real sockets, under a handler that says what it was sent."""

import asyncio
import contextlib
import http.client
import io
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import wait_for

from envelopes import Reply
from envelopes._engine.errors import Refusal
from envelopes._server import budget as budget_module
from envelopes._server.budget import Budget
from envelopes._server.http.server import HttpServer

LARGEST = 4 << 20


async def echo(request):
    try:
        if request.fault:
            raise request.fault
        body = b"".join(await request.body())
    except Refusal as refusal:
        return request.respond(Reply(str(refusal).encode(), refusal.headers, refusal.status), "id")
    await asyncio.sleep(float(request.headers.get("x-sleep", 0)))
    if request.target == "/stream":
        request.begin_stream(200, {}, "id")
        for chunk in (b"a", b"", b"b"):
            await request.write_chunk(chunk)
        return request.end_stream(is_whole=not body)
    headers = {
        "x-target": request.target,
        "x-said": body[:30].decode("latin-1"),
        "bad name": "x",
        "content-length": "1",
    }
    await request.respond_in_pieces(Reply(body, headers), "id") if body else request.respond(Reply(b"empty"), "id")


@pytest.fixture(scope="module")
def server():
    async def start():
        server = HttpServer(echo, LARGEST, Budget(2 * LARGEST, LARGEST))
        listening = socket.create_server(("127.0.0.1", 0))
        server.address = listening.getsockname()
        await server.start(listening)
        return server

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    started = asyncio.run_coroutine_threadsafe(start(), loop).result()
    yield started
    asyncio.run_coroutine_threadsafe(started.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(autouse=True)
def _nothing_is_left(server):
    yield
    wait_for(lambda: server.budget.held == 0 and not server.connections, 15)


class Caller(io.BufferedReader):
    """Reads one response after another with the standard library's parser."""

    def __init__(self, server, sent=b""):
        self.socket = socket.create_connection(server.address, timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(self.socket.makefile("rb", 0))
        self.socket.sendall(sent)

    def response(self, method="POST"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        response.body = response.read()
        return response

    def makefile(self, mode):
        return self

    def close(self):
        """http.client closes its file after each response."""

    def __exit__(self, *exception):
        super().close()
        self.socket.close()


def post(body, extra=b"", target=b"/", length=None):
    return b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%b\r\n%b" % (target, length or len(body), extra, body)


def chunked(pieces):
    framed = b"".join(b"%x;note=1\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\nX-Sleep: 99\r\n\r\n" % framed


def test_pipelined_requests_are_answered_in_order(server):
    large = bytes(range(256)) * 4000
    with Caller(server) as caller, ThreadPoolExecutor() as pool:
        pool.submit(caller.socket.sendall, post(b"slow", b"X-Sleep: 0.2\r\n") + post(large) + post(b"quick") * 300)
        assert [caller.response().body for _ in range(302)] == [b"slow", large, *[b"quick"] * 300]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.lists(st.binary(min_size=1), min_size=1), st.booleans()), min_size=1, max_size=4), st.data()
)
def test_requests_may_be_cut_anywhere(server, bodies, data):
    sent = b"".join(chunked(pieces) if is_chunked else post(b"".join(pieces)) for pieces, is_chunked in bodies)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(sent)), max_size=8)))
    with Caller(server) as caller:
        for start, end in zip([0, *cuts], [*cuts, len(sent)]):
            caller.socket.sendall(sent[start:end])
            time.sleep(0.001)
        assert [caller.response().body for _ in bodies] == [b"".join(pieces) for pieces, _ in bodies]


def test_a_large_body_in_tiny_chunks(server):
    with Caller(server, chunked([b"ab"] * 100_000)) as caller:
        assert caller.response().body == b"ab" * 100_000


def test_a_caller_that_asks_first_is_told_once(server):
    with Caller(server, post(b"", b"Expect: 100-Continue\r\n", length=4)) as caller:
        assert caller.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        caller.socket.sendall(b"ab")
        time.sleep(1.2)
        caller.socket.sendall(b"cd")
        assert caller.peek(12).startswith(b"HTTP/1.1 200")
        assert caller.response().body == b"abcd"


def test_an_offer_to_upgrade_is_declined_and_its_body_is_kept(server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    with Caller(server, post(b"first", offer) + post(b"second", offer)) as caller:
        assert [caller.response().body for _ in range(2)] == [b"first", b"second"]


def test_http_1_0_and_head(server):
    with Caller(server, b"HEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET /stream HTTP/1.0\r\n\r\n") as caller:
        head = caller.response("HEAD")
        assert (head.headers["content-length"], head.headers["connection"]) == ("5", "keep-alive")
        streamed = caller.response()
        assert (streamed.body, streamed.headers["transfer-encoding"]) == (b"ab", None)


def test_a_stream_that_breaks_off_cannot_pass_for_whole(server):
    with Caller(server, post(b"", target=b"/stream") + post(b"break", target=b"/stream")) as caller:
        assert caller.response().body == b"ab"
        with pytest.raises(http.client.IncompleteRead):
            caller.response()


def test_a_handlers_header_stays_one_header(server):
    with Caller(server, post(b"a\r\nset-cookie: b")) as caller:
        response = caller.response()
    assert sorted(response.headers) == ["content-length", "x-request-id", "x-said", "x-target"]
    assert (response.headers["x-said"], response.body) == ("a  set-cookie: b", b"a\r\nset-cookie: b")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 a TLS hello", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (post(b"ab", b"Content-Length: 1\r\n"), 400),
        (post(b"0\r\n\r\n", b"Transfer-Encoding: chunked\r\n"), 400),
        (post(b"a", b"Folded: a\r\n b\r\n"), 400),
        (post(b"a", b"Space : a\r\n"), 400),
        (post(b"a", length=-1), 400),
        (chunked([b"ab"]).replace(b"2;", b"zz;"), 400),
        (chunked([b"ab"]).replace(b"chunked", b"gzip, chunked"), 501),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 405),
        (post(b"a", b"Long: %b\r\n" % (b"x" * 70_000)), 431),
        (b"GET /" + b"x" * 1_000_000, 431),
        (post(b"", length=LARGEST + 1), 413),
    ],
    ids=range(13),
)
def test_a_fault_is_answered_in_its_turn_and_nothing_after_it_is(server, sent, status):
    with Caller(server, post(b"good") + sent + post(b"smuggled")) as caller:
        assert (caller.response().body, caller.response().status, caller.read()) == (b"good", status, b"")


def test_uploads_that_do_not_fit_together_take_turns(server):
    def upload(number):
        with Caller(server, post(bytes([number]) * LARGEST, b"X-Sleep: 0.05\r\n")) as caller:
            return caller.response().body == bytes([number]) * LARGEST

    with ThreadPoolExecutor(8) as pool:
        uploads, most = [pool.submit(upload, number) for number in range(8)], 0
        while not all(one.done() for one in uploads):
            most = max(most, server.budget.held)
            time.sleep(0.001)
    assert (all(one.result() for one in uploads), LARGEST <= most <= 2 * LARGEST) == (True, True)


def test_past_the_bound_large_bodies_get_a_503_and_small_ones_pass(server, monkeypatch):
    monkeypatch.setattr(budget_module, "_WAIT_SECONDS", 0.1)
    with (
        Caller(server, post(bytes(LARGEST - 1), length=LARGEST)),
        Caller(server, post(bytes(LARGEST))) as second,
        Caller(server, post(b"small")) as third,
    ):
        refused = second.response()
        assert (refused.status, refused.headers["retry-after"], third.response().body) == (503, "1", b"small")


def test_bodies_that_are_announced_and_not_sent_do_not_hold_the_bound(server):
    with contextlib.ExitStack() as stack:
        stack.enter_context(Caller(server, post(b"a", length=LARGEST)))
        wait_for(lambda: server.budget.held == LARGEST)
        assert stack.enter_context(Caller(server, post(bytes(LARGEST)))).response().status == 200
