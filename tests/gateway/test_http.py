"""Our own HTTP layer, on real sockets, under a handler that says what it was sent."""

import asyncio
import contextlib
import http.client
import io
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.rig import wait_for

from envelopes import Reply
from envelopes._engine.catalogue import Catalogue
from envelopes._engine.engine import Stream
from envelopes._engine.errors import Refusal
from envelopes._server.access import Access
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.http.routing import GET, POST, Route
from envelopes._server.http.server import Listener

LARGEST = 4 << 20
STALL = 0.5


class Chunks(Stream):
    def __init__(self, breaks):
        super().__init__(200, {})
        self._chunks, self._breaks = [b"a", b"", b"b"], breaks

    async def read(self):
        if not self._chunks and self._breaks:
            raise Refusal(500, "broken")
        return self._chunks.pop(0) if self._chunks else None

    def close(self):
        pass


async def echo(plane, request, record, name=""):
    body = b"".join(await request.body(name))
    await asyncio.sleep(float(request.headers.get("x-sleep", 0)))
    if name == "stream":
        return Chunks(breaks=bool(body))
    if name == "download":
        return Reply(b"d" * int(body))
    headers = {"x-said": body[:30].decode("latin-1"), "bad name": "x", "content-length": "1", "date": "mine"}
    return Reply(body, headers) if body else Reply(b"empty")


@contextlib.contextmanager
def serving(stall_seconds=10, keep_alive_seconds=620):
    async def start():
        listening = socket.create_server(("127.0.0.1", 0))
        server = Listener(listening, [Route((*GET, *POST), "(?:/(?P<name>.+))?", echo)], Access())
        limits = Limits(LARGEST, 4 * LARGEST, stall_seconds, keep_alive_seconds)
        plane = DataPlane(SimpleNamespace(catalogue=Catalogue()), limits)
        server.address, server.budget, server.loop = listening.getsockname(), plane.budget, loop
        await server.start(plane)
        return server

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    started = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield started
    finally:
        asyncio.run_coroutine_threadsafe(started.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def is_empty(server):
    return not (server.budget.held or server.budget.on_disk or server.budget.waiters or server.connections.open)


@pytest.fixture
def server():
    with serving() as started:
        yield started
        wait_for(lambda: is_empty(started), 15)


@pytest.fixture
def strict():
    with serving(stall_seconds=STALL, keep_alive_seconds=4 * STALL) as started:
        yield started
        wait_for(lambda: is_empty(started), 15)


class Caller(io.BufferedReader):
    """Reads one response after another with the standard library's parser."""

    def __init__(self, server, sent=b""):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.socket.settimeout(20)
        self.socket.connect(server.address)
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


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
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


@pytest.mark.parametrize("cut", [100, 70_000, 299_999])
def test_what_follows_a_large_body_is_the_next_request(server, cut):
    large = post(b"smuggled").ljust(300_000, b"x")
    sent = post(large) + post(b"next")
    with Caller(server, sent[:cut]) as caller:
        time.sleep(0.02)
        caller.socket.sendall(sent[cut:])
        assert [caller.response().body for _ in range(2)] == [large, b"next"]


@pytest.mark.parametrize("seed", range(3))
def test_a_large_body_arrives_whole_however_it_is_cut(server, seed):
    chance = random.Random(seed)
    large = chance.randbytes(chance.randrange(550_000, 750_000)).hex().encode()
    sent = post(large) + post(b"next")
    cuts = sorted(chance.sample(range(len(sent)), 12))
    with Caller(server, b"") as caller:
        for start, end in zip([0, *cuts], [*cuts, None]):
            caller.socket.sendall(sent[start:end])
            time.sleep(0.002)
        assert [caller.response().body for _ in range(2)] == [large, b"next"]


def test_a_large_body_in_tiny_chunks(server):
    with Caller(server, chunked([b"ab"] * 100_000)) as caller:
        assert caller.response().body == b"ab" * 100_000


def test_a_caller_that_asks_first_is_told_once(server):
    with Caller(server, post(b"", b"Expect: 100-Continue\r\n", length=4)) as caller:
        assert caller.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        caller.socket.sendall(b"ab")
        time.sleep(0.1)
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


@pytest.mark.parametrize("extra", [b"", b"Connection: keep-alive\r\n"])
def test_nor_can_it_over_http_1_0(strict, extra):
    sent = post(b"break", extra, b"/stream").replace(b"1.1", b"1.0")
    with Caller(strict, sent) as caller, pytest.raises(ConnectionResetError):
        caller.response()


def test_a_handlers_header_stays_one_header(server):
    with Caller(server, post(b"a\r\nset-cookie: b")) as caller:
        response = caller.response()
    assert sorted(response.headers) == ["content-length", "date", "x-request-id", "x-said"]
    assert abs(parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()) < 600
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


def download(size):
    return post(b"%d" % size, target=b"/download")


def trickle(caller, data, pieces=10):
    step = -(-len(data) // pieces)
    for start in range(0, len(data), step):
        caller.socket.sendall(data[start : start + step])
        time.sleep(STALL / 5)


def test_steady_uploads_that_do_not_fit_together_take_turns(server):
    def upload(number):
        body = bytes([number]) * LARGEST
        with Caller(server) as caller:
            trickle(caller, chunked([body]) if number % 2 else post(body), 5)
            return caller.response().body == body

    with ThreadPoolExecutor(8) as pool:
        uploads, most = [pool.submit(upload, number) for number in range(8)], 0
        while not all(one.done() for one in uploads):
            most = max(most, server.budget.held)
            time.sleep(0.001)
    assert (all(one.result() for one in uploads), LARGEST <= most <= 4 * LARGEST) == (True, True)


def test_a_backlog_is_refused_past_its_share_and_others_have_room(strict):
    large = bytes(LARGEST)
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(Caller(strict, post(large, b"X-Sleep: 60\r\n", b"/slow")))
        wait_for(lambda: strict.budget.held == 3 * LARGEST)
        refused = stack.enter_context(Caller(strict, post(large, target=b"/slow"))).response()
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        for sent in post(b"small", target=b"/slow"), post(large, target=b"/idle"), chunked([large]):
            assert stack.enter_context(Caller(strict, sent)).response().status == 200


def test_bodies_that_are_announced_and_not_sent_take_nothing(server):
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(Caller(server, post(bytes(100_000), length=LARGEST)))
        wait_for(lambda: server.budget.held == 2_000_000)
        assert stack.enter_context(Caller(server, post(bytes(LARGEST)))).response().status == 200


def test_slow_downloads_take_a_share_and_the_rest_wait_on_disk(server):
    size = 2 * LARGEST
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Caller(server, download(size))) for _ in range(4)]
        wait_for(lambda: (server.budget.held, server.budget.on_disk) == (size, 3 * size))
        assert stack.enter_context(Caller(server, post(bytes(LARGEST)))).response().body == bytes(LARGEST)
        assert stack.enter_context(Caller(server, download(30 * LARGEST))).response().status == 503
        assert [caller.response().body == b"d" * size for caller in callers] == [True] * 4


def test_callers_who_stall_are_dropped(strict):
    with (
        Caller(strict, download(4 * LARGEST)) as deaf,
        Caller(strict) as silent,
        Caller(strict, post(b"a")[:20]) as mumbling,
        Caller(strict, post(b"a", length=9)) as stalled,
        Caller(strict, post(b"a")) as idle,
    ):
        assert (idle.response().status, stalled.response().status) == (200, 408)
        assert silent.read() == mumbling.read() == idle.read() == b""
        wait_for(lambda: is_empty(strict), 15)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            deaf.response()


def test_an_idle_connection_outlasts_the_stall_limit():
    with serving(stall_seconds=STALL) as server, Caller(server, post(b"a")) as caller:
        caller.response()
        with Caller(server) as silent:
            assert silent.read() == b""
        caller.socket.sendall(post(b"b"))
        assert caller.response().body == b"b"


def test_a_slow_but_steady_caller_is_never_cut_off(strict):
    size = 3 * LARGEST
    with Caller(strict, post(b"", b"Connection: close\r\n", b"/download", len(str(size)))) as caller:
        trickle(caller, b"%d" % size)
        received, slow_until = 0, time.monotonic() + 5 * STALL
        while piece := caller.socket.recv(1 << 15):
            received += len(piece)
            time.sleep(STALL / 10 * (time.monotonic() < slow_until))
    assert received > size


def test_a_pause_of_the_server_is_nobodys_stall(strict):
    with (
        Caller(strict, post(b"a", length=2)) as sending,
        Caller(strict, download(3 * LARGEST)) as reading,
        Caller(strict) as new,
    ):
        reading.peek(1)
        strict.loop.call_soon_threadsafe(time.sleep, 4 * STALL)
        time.sleep(4.2 * STALL)
        sending.socket.sendall(b"b")
        new.socket.sendall(post(b"c"))
        assert [len(one.response().body) for one in (reading, sending, new)] == [3 * LARGEST, 2, 1]
