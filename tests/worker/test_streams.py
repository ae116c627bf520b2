"""Tensor handlers that yield."""

import asyncio
import json

import numpy as np
import pytest
from support.wire import data, entry, error, events, predicting, v2

from envelopes import RequestError, Schema
from envelopes._protocols.streams import V2_PIECES, read_pieces
from envelopes._protocols.v2 import read_response
from envelopes._worker.call import Frontend, WorkerCall
from envelopes.testing import LocalModel, message

EVENTS = {"Accept": "text/event-stream"}


def words(inputs, parameters):
    for word in inputs["text"][0].decode().split(" "):
        if word == "crash":
            raise ValueError("secret")
        if word == "refuse":
            raise RequestError("no")
        yield {"said": [word]}
    yield {"envelopes.finish_reason": ["stop"]}


async def async_words(inputs, parameters):
    for piece in words(inputs, parameters):
        await asyncio.sleep(0)
        yield piece


async def awaited_words(inputs, parameters):
    return words(inputs, parameters)


def counts(inputs, parameters):
    buffer = np.zeros(1, int)
    for buffer[0] in range(3):
        yield {"count": buffer, "said": ["."]}


def text(value, headers=None, **fields):
    return v2(entry("text", [value], datatype="BYTES"), headers=headers, **fields)


@pytest.fixture(params=[(predict, is_async) for predict in (words, async_words, awaited_words) for is_async in (0, 1)])
def model(request):
    predict, is_async = request.param
    return LocalModel(predicting(predict), config={"batchSize": 4, "asyncCommunication": bool(is_async)})


def test_each_piece_is_an_event_and_other_callers_get_the_text_joined(model, caplog):
    sent = [text("a\n\nb c", EVENTS, id="mine", parameters={"binary_data_output": True}), text("d e"), text("f g")]
    streamed, *joined = model.send_batch(sent)
    assert [(one["id"], one["outputs"][0]["data"]) for one in events(streamed)] == [
        ("mine", ["a\n\nb"]),
        ("mine", ["c"]),
    ]
    assert ([data(reply) for reply in joined], caplog.text) == ([["de"], ["fg"]], "")


def test_an_error_in_mid_stream_is_an_event_and_costs_no_neighbour(model):
    broken, whole = model.send_batch([text("a crash", EVENTS), text("b c", EVENTS)])
    first, last = events(broken)
    assert (first["outputs"][0]["data"], last["status"], len(events(whole))) == (["a"], 500, 2)
    assert b"\n\nevent: error\ndata: " in broken.body
    assert "secret" not in last["error"]


def test_an_error_before_the_first_piece_is_an_ordinary_one(model):
    assert error(model.send(text("refuse", EVENTS)), 400) == error(model.send(text("a refuse")), 400) == "no"


def test_pieces_for_grpc_are_binary():
    reply = LocalModel(predicting(counts)).send(text("", {"Accept": V2_PIECES}))
    assert [read_response(piece).outputs["count"].numpy().tolist() for piece in read_pieces(reply.body)] == [
        [0],
        [1],
        [2],
    ]


def test_only_text_is_joined():
    model = LocalModel(predicting(counts))
    assert "Accept: text/event-stream" in error(model.send(text("")), 400)
    assert "Accept: text/event-stream" in error(model.send(message({"instances": ["a"]})), 400)
    assert data(model.send(text("", outputs=[{"name": "said"}]))) == ["..."]
    pictures = LocalModel(predicting(lambda *_: ([b"\x89PNG"] for _ in range(2))))
    assert "pieces of a text" in error(pictures.send(text("")), 400)


def test_an_output_that_was_never_yielded_is_not_made_up():
    model = LocalModel(predicting(words))
    assert "'other' is unknown; the model gave ['said']" in error(
        model.send(text("a", outputs=[{"name": "other"}])), 400
    )
    assert "'generated_text'" in error(model.send({"text_input": "a"}, {"envelopes-dialect": "generate"}), 400)


def test_no_piece_is_an_empty_text():
    schema = Schema(outputs=[{"name": "said", "datatype": "BYTES", "shape": [-1]}])
    assert data(LocalModel(predicting(lambda *_: (one for one in ()), schema)).send(text(""))) == [""]


def test_a_stream_of_no_pieces_still_answers_grpc():
    reply = LocalModel(predicting(lambda *_: (one for one in ()))).send(text("", {"Accept": V2_PIECES}))
    assert reply.json()["outputs"] == []


def test_a_handler_that_streams_for_some_still_joins_the_others():
    def predict(inputs, parameters):
        size = [str(len(inputs["text"]))] * len(inputs["text"])
        return (one for one in [size]) if parameters else size

    model = LocalModel(predicting(predict), config={"batchSize": 4})
    sent = [text("", parameters={"stream": True})] * 2 + [text("")] * 2
    assert [data(reply) for reply in model.send_batch(sent)] == [["1"], ["1"], ["2"], ["2"]]


def test_what_a_generator_returns_is_its_last_piece():
    def predict(inputs, parameters):
        if "stream" in parameters:
            yield ["never"]
        return ["whole"]

    assert data(LocalModel(predicting(predict)).send(text(""))) == ["whole"]


def test_a_handler_that_does_not_yield_gives_one_event_and_shares_its_call():
    model = LocalModel(
        predicting(lambda inputs, _: [len(inputs["text"])] * len(inputs["text"])), config={"batchSize": 2}
    )
    streamed, plain = model.send_batch([text("a", EVENTS), text("b", {"Accept": V2_PIECES})])
    assert [one["outputs"][0]["data"] for one in events(streamed)] == [[2]]
    assert read_response(message(plain.body, plain.headers)).outputs["output-0"].numpy().tolist() == [2]


@pytest.mark.parametrize("headers", [{"accept": "text/event-stream"}, {}], ids=["streamed", "joined"])
def test_a_generator_is_stopped_when_its_caller_leaves(headers):
    made = []

    def endless(inputs, parameters):
        try:
            while True:
                made.append("piece")
                yield ["."]
        finally:
            made.append("closed")

    class Leaving(Frontend):
        def has_left(self, call):
            return len(made) > 2

        def send_chunk(self, call, chunk):
            chunks.append(chunk)

    chunks = []
    LocalModel(predicting(endless))._host.run([WorkerCall("id", headers, "", text("").body)], Leaving())
    assert (made, len(chunks)) == (["piece"] * 3 + ["closed"], 2 * len(headers))


def test_an_endless_text_stops_at_the_reply_limit():
    model = LocalModel(
        predicting(lambda *_: (["."] for _ in iter(int, 1))), config={"envelope": {"max_response_bytes": 500}}
    )
    assert "max_response_bytes" in json.loads(model.send(text("")).body)["error"]


def test_a_row_handler_runs_to_its_end_though_its_caller_has_left():
    """One that reads a streamer which all its calls share must empty it, or the next caller gets the rest."""
    from ts.handler_utils.utils import send_intermediate_predict_response

    unread = []

    def handle(rows, context):
        unread.extend(rows[0]["data"].split() if rows else ())
        while unread:
            send_intermediate_predict_response([unread.pop(0)], context.request_ids, "", 200, context)
        return rows and [""]

    model = LocalModel(handle)
    first = model.stream({"text": ["a b c"]})
    assert next(first) == b"a"
    first.close()
    assert next(model.stream({"text": ["x y"]})) == b"x"
