"""The routes over ASGI, under a host that the test plays. test_ray.py has a real one."""

import asyncio
from types import SimpleNamespace

import pytest

from envelopes import Reply
from envelopes._engine.catalogue import Catalogue
from envelopes._engine.engine import Stream
from envelopes._engine.errors import Refusal
from envelopes._server.access import Access
from envelopes._server.data_plane import DataPlane, Limits
from envelopes._server.http.asgi import AsgiApp
from envelopes._server.http.routing import GET, POST, Route

LARGEST = 3 << 20
GONE = {"type": "http.disconnect"}


class Chunks(Stream):
    is_closed = False

    def __init__(self, ending):
        super().__init__(200, {})
        self._chunks, self._ending = [b"a", b"b"], ending

    async def read(self):
        if self._chunks:
            return self._chunks.pop(0)
        if self._ending == "breaks":
            raise Refusal(500, "broken")
        return await asyncio.Future() if self._ending == "hangs" else None

    def close(self):
        self.is_closed = True


def pieces(*parts):
    return [{"type": "http.request", "body": part, "more_body": n < len(parts)} for n, part in enumerate(parts, 1)]


def ask(path, messages, method="POST", root_path="", headers=(), cancel_after=None):
    """What the host was sent, and what was recorded. Nothing may be left open or held."""
    sent, records, streams = [], [], []

    async def echo(plane, request, record, name):
        body = b"".join(await request.body())
        if name in ("ends", "breaks", "hangs"):
            streams.append(Chunks(name))
            return streams[0]
        return Reply(body, {"x-name": name, "x-target": request.target, "date": "mine"})

    async def receive():
        await asyncio.sleep(0.001)
        return messages.pop(0) if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    async def host():
        plane = DataPlane(SimpleNamespace(catalogue=Catalogue()), Limits(LARGEST, LARGEST, 0.2, 1))
        plane.observers.append(records.append)
        app = AsgiApp(plane, [Route((*GET, *POST), "/(?P<name>[^/]+)", echo)], Access())
        raw_path, _, query = path.encode().partition(b"?")
        scope = {"type": "http", "method": method, "path": raw_path.decode(), "raw_path": raw_path}
        scope |= {"query_string": query, "root_path": root_path, "headers": headers, "client": ("10.0.0.1", 1)}
        call = asyncio.ensure_future(app(scope, receive, send))
        await asyncio.wait([call], timeout=cancel_after)
        call.cancel()
        await asyncio.sleep(0.01)
        assert call.cancelled() or call.result() is None
        assert (plane.budget.held, len(asyncio.all_tasks())) == (0, 1)

    asyncio.run(host())
    assert all(stream.is_closed for stream in streams)
    (record,), head = records, sent[0] if sent else {}
    return SimpleNamespace(
        status=head.get("status"),
        headers=dict(head.get("headers", ())),
        body=b"".join(message["body"] for message in sent[1:]),
        is_whole=bool(sent) and not sent[-1]["more_body"],
        recorded=record.status,
    )


@pytest.mark.parametrize("parts", [[b""], [b"a", b"", b"b"], [bytes(range(256)) * 4096] * 3])
def test_a_body_comes_back_whole(parts):
    answer, body = ask("/m", pieces(*parts)), b"".join(parts)
    assert (answer.status, answer.body == body, answer.is_whole) == (200, True, True)
    assert answer.headers == {b"x-name": b"m", b"x-target": b"/m", b"content-length": b"%d" % len(body)}


def test_a_prefix_is_taken_off_and_the_rest_is_decoded_once():
    headers = ask("/shop/ml/a%2Fb%2541%0D%0Ac?q=1", pieces(b""), root_path="/shop/ml").headers
    assert (headers[b"x-name"], headers[b"x-target"]) == (b"a/b%41  c", b"/a%2Fb%2541%0D%0Ac?q=1")


def test_head_has_a_length_and_no_body():
    answer = ask("/m", pieces(b"abc"), "HEAD")
    assert (answer.headers[b"content-length"], answer.body, answer.is_whole) == (b"3", b"", True)


def test_bodies_that_are_too_large_or_stall_are_refused():
    assert ask("/m", pieces(bytes(LARGEST), b"x")).status == 413
    assert ask("/m", [], headers=[(b"content-length", b"%d" % (LARGEST + 1))]).status == 413
    assert ask("/m", pieces(bytes(100_000), b"x")[:1]).status == 408


def test_half_a_body_is_never_answered():
    answer = ask("/m", [*pieces(bytes(100_000), b"x")[:1], GONE])
    assert (answer.status, answer.recorded) == (None, 499)


def test_only_a_whole_stream_is_finished():
    whole, broken = ask("/ends", pieces(b"")), ask("/breaks", pieces(b""))
    assert (whole.body, whole.is_whole, b"content-length" in whole.headers) == (b"ab", True, False)
    assert (broken.body, broken.is_whole, broken.recorded) == (b'ab{"error": "broken"}', False, 500)


def test_a_stream_stops_however_the_host_says_that_its_caller_has_gone():
    for answer in ask("/hangs", [*pieces(b""), GONE]), ask("/hangs", pieces(b""), cancel_after=0.1):
        assert (answer.is_whole, answer.recorded) == (False, 499)
