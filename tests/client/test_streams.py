"""`Client.stream`, on each kind of server and on streams cut up in every way."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envelopes import Client, ClientError, Tensor, TensorHandler
from envelopes._client import answers
from envelopes._client.inputs import request_body
from envelopes._tensors.messages import error_reply
from envelopes.testing import LocalModel

PIECE = {
    "id": "1",
    "model_name": "m",
    "outputs": [{"name": "y", "shape": [1], "datatype": "BYTES", "data": ["é\u2028"]}],
}
BODY = json.dumps(PIECE, separators=(",", ":"), ensure_ascii=False).encode()


@pytest.fixture(params=["plain", "fronted", "native"])
def client(request):
    server = request.getfixturevalue(request.param)
    with Client(getattr(server, "url", server), timeout=20) as client:
        yield client


@pytest.mark.server
class TestServers:
    def test_a_piece_arrives_before_the_next_is_made(self, client, tmp_path):
        parameters = {"until": str(tmp_path / "go")}
        pieces = client.stream("words", {"text": "a\n\nb wait"}, outputs=["generated_text"], parameters=parameters)
        assert {name: array.tolist() for name, array in next(pieces).items()} == {"generated_text": [b"A\n\nB"]}
        (tmp_path / "go").touch()
        assert [piece["generated_text"].tolist() for piece in pieces] == [[b"WAIT"]]

    @pytest.mark.parametrize("model", ["words", "chunks"])
    def test_an_error_raises_before_or_after_the_first_piece(self, client, model):
        with pytest.raises(ClientError, match="400: no such word"):
            client.stream(model, {"text": "fail"})
        found = []
        with pytest.raises(ClientError, match="no such word"):
            found.extend(client.stream(model, {"text": "a fail"}))
        assert len(found) == 1

    def test_a_row_handlers_chunks_end_with_its_result(self, client):
        assert b"".join(client.stream("chunks", {"text": "a b c"})) == b"abc"

    def test_a_model_that_does_not_stream_gives_one_piece(self, client):
        (piece,) = client.stream("chunks", {"text": "a"})
        assert piece["text"].tolist() == [b"a"]


def cut(body, places):
    edges = [0, *sorted({place % len(body) for place in places} - {0}), len(body)]
    return [body[start:end] for start, end in zip(edges, edges[1:])]


@given(st.lists(st.integers(0, 999)), st.sampled_from([b"\n", b"\r\n"]))
def test_events_do_not_depend_on_chunks(places, newline):
    body = b": hello\n\ndata: %b\n\nid: 2\ndata:%b\n\n".replace(b"\n", newline) % (BODY, BODY)
    found = answers._event_pieces(cut(body, places), "m")
    assert [piece["y"].tolist() for piece in found] == [["é\u2028".encode()]] * 2


@pytest.mark.parametrize(
    ("tail", "status", "words"),
    [
        (b'event: error\ndata: {"error": "late", "status": 504}\n\n', 504, "late"),
        (b'data: {"error": {"message": "late"}}\n\n', 500, "late"),
        (b'{\n  "code": 500,\n  "type": "InternalServerException",\n  "message": "Worker died."\n}\n', 500, "died"),
        (b"data: " + BODY[:20], None, "in the middle of an event"),
    ],
)
def test_a_stream_that_ends_badly_raises(tail, status, words):
    with pytest.raises(ClientError, match=words) as raised:
        list(answers._event_pieces([b"data: %b\n\n" % BODY, tail], "m"))
    assert raised.value.status == status


def test_only_the_last_raw_chunk_can_be_an_error():
    error = error_reply(400, "bad").body
    assert list(answers._raw_pieces([error, b"x" + BODY[:40], BODY[40:]], "m")) == [error, b"x", "é\u2028".encode()]
    with pytest.raises(ClientError, match="bad"):
        list(answers._raw_pieces([b"merged" + error], "m"))


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64"])
def test_an_infinity_in_a_piece_stays_one(datatype):
    class Yields(TensorHandler):
        def predict(self, inputs):
            yield inputs

    values = [np.inf, -np.inf, np.nan, 1.5]
    body, headers = request_body([Tensor("x", values, None, datatype)], True, None, {}, ())
    reply = LocalModel(Yields).send(body, {**headers, "Accept": "text/event-stream"})
    (piece,) = answers._event_pieces([reply.body], "m")
    np.testing.assert_array_equal(piece["x"], values)
