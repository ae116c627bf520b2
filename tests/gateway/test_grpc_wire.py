"""Framing, limits, stalls and the budget, for callers that no gRPC library would let one write."""

import gzip
import random
import zlib

import ngh2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import grpc_wire
from support.grpc_wire import (
    DEADLINE,
    EXHAUSTED,
    INFER,
    INVALID,
    KEEP_ALIVE,
    MAX_BYTES,
    OK,
    STALL,
    STREAM,
    UNAVAILABLE,
    UNIMPLEMENTED,
    Wire,
    framed,
    request,
)

from envelopes._server.grpc.http2 import MOST_STREAMS, WINDOW_BYTES
from envelopes._server.grpc.services import METHODS

SMALL = framed(request())
MEBIBYTE = random.Random(0).randbytes(1 << 20)


@pytest.fixture
def wire():
    with Wire() as opened:
        yield opened


@pytest.mark.parametrize("model", ["echo", "translated"])
@pytest.mark.parametrize("size", [1, 9000, 65_490, 65_536, 200_000, 1_000_000])
def test_a_message_of_any_size_comes_back(wire, model, size):
    message = request(model, MEBIBYTE[:size])
    assert wire.call(framed(message)).echoed() == [MEBIBYTE[:size]]
    for encoding, compress in [("gzip", gzip.compress), ("deflate", zlib.compress)]:
        assert wire.call(framed(compress(message), True), grpc_encoding=encoding).echoed() == [MEBIBYTE[:size]]
    assert (wire.statuses, wire.plane.budget.held) == ([200] * 3, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_streams_messages_may_be_cut_anywhere(wire, seed):
    chance = random.Random(seed)
    bodies = [chance.randbytes(chance.choice([1, 100, 5000, 70_000, 300_000])) for _ in range(12)]
    sent, call = b"".join(framed(request("echo", body)) for body in bodies), wire.open(STREAM)
    while sent:
        size = chance.choice([1, 3, 5, 4000, 100_000])
        wire.send(call, sent[:size])
        sent = sent[size:]
    wire.send(call, b"", True)
    assert (call.code, [one.infer_response.raw_output_contents[0] for one in call.streamed()]) == (OK, bodies)


@pytest.mark.parametrize(
    ("data", "headers", "code", "words"),
    [
        (b"", {}, INVALID, "no request"),
        (SMALL[:3], {}, INVALID, "in the middle"),
        (SMALL[:-1], {}, INVALID, "in the middle"),
        (SMALL * 2, {}, INVALID, "was sent more"),
        (framed(b"x", True), {}, INVALID, "grpc-encoding"),
        (framed(b"x", True), {"grpc_encoding": "snappy"}, UNIMPLEMENTED, "use gzip or deflate"),
        (framed(b"x", True), {"grpc_encoding": "gzip"}, INVALID, "not valid gzip"),
        (framed(gzip.compress(request())[:-1], True), {"grpc_encoding": "gzip"}, INVALID, "not valid gzip"),
        (framed(gzip.compress(bytes(8 * MAX_BYTES)), True), {"grpc_encoding": "gzip"}, EXHAUSTED, "--max-bytes"),
        (b"\0\xff\xff\xff\xff", {}, EXHAUSTED, "--max-bytes"),
        (SMALL, {"grpc_timeout": "soon"}, INVALID, "grpc-timeout"),
        (SMALL, {"large": "x" * 20_000}, EXHAUSTED, "metadata"),
        (SMALL, {"large_bin": "x" * 20_000}, EXHAUSTED, "metadata"),
        (SMALL, {"path": b"/a/B"}, UNIMPLEMENTED, "'/a/B'"),
        (framed(bytes(70_000)), {"path": b"/grpc.health.v1.Health/Check"}, EXHAUSTED, "65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_call_is_told_why_and_harms_no_other(wire, data, headers, code, words):
    call = wire.call(data, **headers)
    assert (call.code, words in call.details) == (code, True), call.details
    assert wire.call(SMALL).echoed() == [b"abcd"]


def test_a_request_that_is_not_grpc(wire):
    assert wire.call(b"{}", content_type="application/json").headers == {":status": "415"}
    wire.do(wire.server.data_received, b"GET / HTTP/1.1\r\n\r\n")
    wire.settle()
    assert wire.transport.is_closed


def test_one_calls_metadata_does_not_reach_the_next(wire):
    wire.call(framed(request("held")), mine="a")
    wire.engine.held[0].call.headers["changed"] = "by a handler"
    wire.call(framed(request("held")), mine="a")
    assert wire.engine.held[1].call.headers == {"mine": "a"}


@pytest.mark.parametrize("path", [INFER, STREAM])
@pytest.mark.parametrize("size", [4, 200_000])
def test_a_caller_who_cancels_leaves_the_queue_and_the_budget(wire, path, size):
    call = wire.call(framed(request("held", bytes(size))), path)
    assert (wire.plane.budget.held > 200_000) == (size == 200_000)
    wire.client.reset_stream(call.id)
    wire.settle()
    assert (wire.engine.held[0].answer.cancelled(), wire.statuses, wire.plane.budget.held) == (True, [499], 0)


def test_the_server_keeps_a_deadline_itself(wire):
    call = wire.call(framed(request("held")), grpc_timeout="1n")
    wire.settle()
    assert (call.code, wire.engine.held[0].answer.cancelled(), wire.statuses) == (DEADLINE, True, [504])


def test_a_stream_is_answered_in_order_with_two_batches_running(wire):
    call = wire.call(b"".join(framed(request("held", id=str(number))) for number in range(10)), STREAM)
    assert len(wire.engine.held) == 8
    for index in [*range(7, -1, -1), 9, 8]:
        wire.do(wire.engine.held[index].release)
        wire.settle()
    assert (call.code, [one.infer_response.id for one in call.streamed()]) == (OK, list("0123456789"))


def test_a_sequences_requests_run_one_after_another(wire):
    sent = [request("held", parameters={"sequence_id": {"int64_param": number}}) for number in (1, 1, 2)]
    wire.call(b"".join(map(framed, sent)), STREAM)
    assert [one.call.sequence_id for one in wire.engine.held] == ["1", "2"]
    wire.do(wire.engine.held[0].release)
    wire.settle()
    assert [one.call.sequence_id for one in wire.engine.held] == ["1", "2", "1"]


def test_a_backlog_is_left_unread_and_holds_up_no_other_model(wire):
    backlog = [wire.call(framed(request("held", MEBIBYTE))) for _ in range(12)]
    taken = len(wire.engine.held)
    assert 1 < taken < 8
    unsent = [wire.client.queued_body_size(call.id) for call in backlog[taken + 1 :]]
    assert min(unsent) >= len(MEBIBYTE) - 2 * WINDOW_BYTES
    assert wire.call(SMALL).code == wire.call(framed(request("echo", MEBIBYTE))).code == OK
    for index in range(12):
        wire.do(wire.engine.held[index].release)
        wire.settle()
        wire.wait(1)
    assert [call.echoed() for call in backlog] == [[MEBIBYTE]] * 12


def test_the_window_is_wide_only_for_a_few_streams_whose_messages_find_room(wire):
    def window():
        return wire.client.remote_settings[ngh2.Setting.INITIAL_WINDOW_SIZE]

    sent = framed(request("echo", MEBIBYTE))
    assert window() == WINDOW_BYTES
    first = wire.send(wire.open(), sent[:700_000])
    assert window() > len(sent)
    others = [wire.send(wire.open(), sent[:100_000]) for _ in range(16)]
    assert window() == WINDOW_BYTES
    wire.send(first, sent[700_000:], True)
    assert {wire.send(call, sent[100_000:], True).code for call in others} == {first.code} == {OK}
    assert window() > len(sent)


def test_only_bytes_that_have_come_are_charged(wire):
    wire.send(wire.open(), framed(request("echo", MEBIBYTE))[:150_005])
    assert 100_000 < wire.plane.budget.held <= 150_000


@pytest.mark.parametrize(("path", "size"), [(INFER, 0), (INFER, 3), (INFER, 200_000), (STREAM, 3), (STREAM, 200_000)])
def test_an_upload_that_stalls_is_given_up(wire, path, size):
    call = wire.send(wire.open(path), framed(request("echo", MEBIBYTE))[:size])
    wire.wait(STALL - 1)
    assert call.code is None
    wire.wait(6)
    assert (call.code, "stalled" in call.details, call.is_closed, wire.plane.budget.held) == (DEADLINE, True, True, 0)


def test_a_slow_upload_is_not(wire):
    sent, call = framed(request("echo", MEBIBYTE[:100_000])), wire.open()
    for start in range(0, len(sent), 5000):
        wire.send(call, sent[start : start + 5000])
        wire.wait(STALL - 2)
    assert call.echoed() == [MEBIBYTE[:100_000]]


def test_a_trickle_may_not_keep_room_for_which_others_wait(wire):
    sent = framed(request("echo", bytes(MAX_BYTES - 1000)))
    trickles = [wire.send(wire.open(), sent[:-100]) for _ in range(3)]
    waiting = wire.call(sent)
    assert waiting.code is None
    for _ in range(STALL + 3):
        for call in trickles:
            wire.send(call, b"\0")
        wire.wait(1)
    assert (trickles[0].code, waiting.code) == (DEADLINE, OK)


@pytest.mark.parametrize("is_reading", [True, False])
def test_only_a_reader_who_has_stopped_is_dropped(wire, is_reading):
    call, acknowledged = wire.open(), 0
    call.reads = False
    wire.send(call, framed(request("echo", MEBIBYTE)), True)
    assert wire.plane.budget.held > len(MEBIBYTE)
    while not call.is_closed:
        wire.wait(2 * STALL)
        if is_reading:
            wire.client.acknowledge_received_data(len(call.data) - acknowledged, call.id)
            acknowledged = len(call.data)
            wire.settle()
    assert (call.code, len(call.data) > len(MEBIBYTE)) == ((OK, True) if is_reading else (None, False))
    assert (wire.plane.budget.held, wire.call(SMALL).code) == (0, OK)


def test_an_idle_stream_lasts_until_the_server_stops_and_gets_its_answers_first(wire):
    call = wire.send(wire.open(STREAM), framed(request("held")))
    wire.wait(2 * KEEP_ALIVE)
    wire.do(wire.server.stop)
    wire.settle()
    assert call.code is None
    wire.do(wire.engine.held[0].release)
    wire.settle()
    assert (call.code, len(call.streamed())) == (UNAVAILABLE, 1)


def test_an_idle_connection_is_told_to_go(wire):
    wire.wait(KEEP_ALIVE)
    assert ngh2.PingReceived in wire.events
    assert not wire.transport.is_closed
    wire.wait(2)
    assert ngh2.GoAwayReceived in wire.events
    assert wire.transport.is_closed


def test_a_caller_who_answers_no_ping_is_dropped(wire):
    wire.call(framed(request("held")))
    wire.is_talking = False
    wire.wait(55)
    assert wire.transport.is_closed


def test_a_caller_who_never_speaks_is_dropped():
    with Wire(greets=False) as wire:
        wire.wait(STALL + 1)
        assert wire.transport.is_closed


def test_calls_past_the_most_streams_wait_at_the_caller(wire):
    calls = [wire.open() for _ in range(MOST_STREAMS + 5)]
    for call in calls:
        wire.client.send_data(call.id, framed(request("held")), end_stream=True)
    wire.settle()
    assert len(wire.engine.held) == MOST_STREAMS
    for count in (MOST_STREAMS, 5):
        wire.do(lambda count=count: [one.release() for one in wire.engine.held[-count:]])
        wire.settle()
    assert {call.code for call in calls} == {OK}


def test_a_flood_of_resets_ends_the_connection(wire):
    for _ in range(40):
        if ngh2.GoAwayReceived not in wire.events:
            calls = [wire.open() for _ in range(MOST_STREAMS)]
            wire.settle()
            for call in calls:
                wire.client.reset_stream(call.id)
            wire.settle()
    assert 10 * MOST_STREAMS <= len(wire.calls) < 40 * MOST_STREAMS
    assert wire.transport.is_closed


@st.composite
def damaged(draw, sound):
    data = bytearray(draw(st.sampled_from(sound)))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


SOUND = [request(model, id="a", parameters={"sequence_id": {"int64_param": 1}}) for model in ("echo", "translated")]


@settings(max_examples=150)
@given(
    st.sampled_from([INFER, STREAM]) | st.sampled_from(list(METHODS)),
    damaged([SMALL, SMALL * 2, framed(gzip.compress(SOUND[0], mtime=0), True)]) | damaged(SOUND).map(framed),
    st.integers(1, 40),
)
def test_any_bytes_get_a_status_however_they_are_cut(path, data, piece_size):
    grpc_wire.check_call(path, "gzip", data, piece_size)


@settings(max_examples=300)
@given(damaged([*SOUND, SOUND[0][:-6]]), st.integers(0, 100))
def test_skimming_finds_what_parsing_does(data, piece_size):
    grpc_wire.check_skimming(data, piece_size)
