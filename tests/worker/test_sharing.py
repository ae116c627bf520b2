"""Which requests may share a call, and when a worker stops letting them."""

import asyncio
import contextvars
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
from support.wire import data, entry, error, per_row, predicting, v2

from envelopes import Envelope, Outputs, TensorHandler
from envelopes._worker.call import Frontend, WorkerCall
from envelopes._worker.host import call_of
from envelopes.testing import LocalModel, message


def row(*values, datatype="FP32"):
    return v2(entry("x", list(values), [1, len(values)], datatype), id="mine")


def instances(*values, **beside):
    return message({"instances": values, **beside})


def stacking(rows, context):
    return rows and np.array(rows, object if isinstance(rows[0], dict) else None).tolist()


def tabulating(rows, context):
    return rows and pandas.DataFrame(rows).to_dict("records")


@pytest.mark.parametrize(
    ("handler", "batch"),
    [
        (
            lambda rows, _: rows and list(torch.tensor([one["data"] for one in rows])),
            [row(123456789, 1, datatype="INT64"), row(0.5, 1)],
        ),
        (
            lambda rows, _: rows and [rows[0]["parameters"]["k"]] * len(rows),
            [v2(entry("x", [1]), id="mine", parameters={"k": k}) for k in (1, 2)],
        ),
        (stacking, [instances(1, 2), instances("a")]),
        (stacking, [instances([True]), instances([2])]),
        (stacking, [instances([[2**60 + 1]]), instances([[0.5]])]),
        (stacking, [instances(-1), instances(2**63)]),
        (tabulating, [instances({"a": 1, "b": 0.5}), instances({"a": 0.5, "b": 1})]),
        (tabulating, [instances({"a": 1}), instances({"b": 1})]),
        (tabulating, [instances({"a": 1}), instances({"a": None})]),
        (tabulating, [instances([1, 0.5]), instances([0.5, 1])]),
        (predicting(lambda inputs, _: Outputs(inputs, {"max": inputs["x"].max()})), [row(1, 2), row(30, 40)]),
    ],
)
def test_a_neighbour_changes_nothing(handler, batch):
    together = LocalModel(handler, config={"batchSize": 2}).send_batch(batch)
    assert [reply.body for reply in together] == [LocalModel(handler).send(one).body for one in batch]


def test_instances_of_one_kind_still_share():
    model = LocalModel(lambda rows, _: rows and [len(rows)] * len(rows))
    sent = [instances({"a": [1, 2], "b": "x"}), instances({"a": [3], "b": "y"}), instances({"a": [3], "b": "y"}, k=1)]
    assert [reply.json()["predictions"] for reply in model.send_batch(sent)] == [[2], [2], [1]]


@pytest.mark.parametrize(
    "predict",
    [
        lambda inputs, _: {"y": inputs["x"][inputs["x"] > 10]},
        lambda inputs, _: {"p": inputs["x"], "labels": ["cat", "dog"]},
    ],
    ids=["filter", "labels"],
)
@pytest.mark.parametrize("first", [[row(1, 2)], [row(1, 2)] * 3], ids=["alone", "shared"])
def test_a_worker_stops_joining_once_rows_were_not_kept(predict, first, caplog):
    model = LocalModel(predicting(predict), config={"batchSize": 3})
    alone = model.send_batch(first)[0]
    assert model.send_batch([row(1, 2), row(30, 40)])[0] == alone
    assert caplog.text.count("will no longer share a call") == 1


def boxes(inputs, parameters):
    """As many as each picture says, all in one list."""
    return {"boxes": np.array([[owner] for count, owner in inputs["x"] for _ in range(int(count))]).reshape(-1, 1)}


def flat_boxes(rows, context):
    return rows and [row["data"][0][1] for row in rows for _ in range(int(row["data"][0][0]))]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_result_of_the_calls_length_by_chance_is_not_dealt_out(is_async, caplog):
    model = LocalModel(predicting(boxes), config={"batchSize": 2, "asyncCommunication": is_async})
    assert [data(reply) for reply in model.send_batch([row(1, 7), row(1, 8)])] == [[7], [8]]
    assert [data(reply) for reply in model.send_batch([row(2, 7), row(0, 8)])] == [[7, 7], []]
    assert "will no longer share a call" in caplog.text


def test_nor_to_a_caller_whose_own_check_shows_nothing():
    def stacked_boxes(inputs, parameters):
        return {"boxes": np.stack(list(boxes(inputs, parameters)["boxes"]))}  # which fails where there is none

    empty, full = LocalModel(predicting(stacked_boxes), config={"batchSize": 2}).send_batch([row(0, 8), row(2, 7)])
    assert (empty.status, data(full)) == (500, [7, 7])


def test_nor_is_a_row_handlers():
    first, second = LocalModel(flat_boxes, config={"batchSize": 2}).send_batch([row(2, 7), row(0, 8)])
    assert "2 results for 1 row" in error(first, 500)
    assert "0 results for 1 row" in error(second, 500)


def test_a_handler_that_mixes_its_rows_answers_as_it_does_alone():
    model = LocalModel(predicting(lambda inputs, _: inputs["x"] / inputs["x"].max()), config={"batchSize": 2})
    for _ in range(2):
        assert [data(reply) for reply in model.send_batch([row(1, 2), row(2, 8)])] == [[0.5, 1], [0.25, 1]]


@pytest.mark.parametrize("noise", [0, 1], ids=["steady", "random"])
def test_the_checks_thin_out_once_sharing_is_earned(noise):
    sizes, rng = [], np.random.default_rng(0)

    def predict(inputs, parameters):
        sizes.append(len(inputs["x"]))
        return inputs["x"] + noise * rng.random(inputs["x"].shape)

    model = LocalModel(predicting(predict), config={"batchSize": 50})
    for _ in range(21):
        model.send_batch([row(1, 2)] * 50)
    sizes.clear()
    model.send_batch([row(1, 2)] * 50)
    assert sizes == [50]


@pytest.mark.parametrize("setting", [{"share_calls": True}, {"retry_alone": False}])
def test_a_handler_is_not_run_twice_where_the_settings_say_so(setting):
    sizes = []
    handler = predicting(lambda inputs, _: sizes.append(len(inputs["x"])) or inputs)
    LocalModel(handler, config={"batchSize": 2, "envelope": setting}).send_batch([row(1, 2)] * 2)
    assert sizes == [2]


def test_a_row_handler_with_a_surplus_is_not_cut_up_either():
    model = LocalModel(lambda rows, _: ["cat", "dog"])
    assert model.send(row(1)).status == 500
    assert [reply.status for reply in model.send_batch([row(1), row(2)])] == [500, 500]


def test_what_could_not_have_been_joined_says_nothing_of_rows():
    def predict(inputs, _):
        return np.full(len(inputs["x"]), len(inputs["x"])) if inputs["x"].ndim > 1 else inputs["x"].sum()

    model = LocalModel(predicting(predict), config={"batchSize": 2})
    assert data(model.send(v2(entry("x", [1, 2])))) == [3]
    assert [data(reply) for reply in model.send_batch([row(1), row(1)])] == [[2], [2]]


def test_without_retries_a_shared_calls_parameters_reach_nobody():
    handler = predicting(lambda inputs, _: Outputs(inputs, {"max": inputs["x"].max()}))
    model = LocalModel(handler, config={"batchSize": 2, "envelope": {"retry_alone": False}})
    assert [reply.status for reply in model.send_batch([row(1), row(2)])] == [500, 500]
    assert [reply.json()["parameters"] for reply in model.send_batch([row(1), row(2)])] == [{"max": 1}, {"max": 2}]


def user_of(handler):
    return [handler.context.get_request_header(0, "x-user")]


class Waits(TensorHandler):
    async def predict(self, inputs):
        await asyncio.sleep(0.01)
        return user_of(self)


class Delegates(TensorHandler):
    async def predict(self, inputs):
        await asyncio.sleep(0.01)
        (found,) = await asyncio.gather(asyncio.to_thread(user_of, self))
        return found


class Redeclares(Waits):
    context = None


class Yields(TensorHandler):
    async def predict(self, inputs):
        await asyncio.sleep(0.01)
        yield user_of(self)


class StoresIt:
    def initialize(self, context):
        pass

    async def handle(self, rows, context):
        self.context = context
        await asyncio.sleep(0.01)
        return user_of(self)


def overlapping(handler):
    host = LocalModel(handler, config={"asyncCommunication": True})._host
    sent = [WorkerCall(user, {"x-user": user}, "", row(1).body) for user in ("first", "second")]

    async def both():
        await asyncio.gather(*(host.serve([request], Frontend()) for request in sent))

    asyncio.run(both())
    return [request.reply for request in sent]


@pytest.mark.parametrize("handler", [Waits, Delegates, Redeclares, Yields, StoresIt])
def test_overlapping_calls_keep_their_own_context(handler):
    assert [data(reply) for reply in overlapping(handler)] == [["first"], ["second"]]


def test_a_lone_calls_own_thread_finds_its_context_even_after_a_failure():
    class Threaded(TensorHandler):
        async def predict(self, inputs):
            found = []
            thread = threading.Thread(target=lambda: found.extend(user_of(self)))
            thread.start()
            thread.join()
            return [found[0].upper()]

    model = LocalModel(Threaded, config={"asyncCommunication": True})
    assert model.send([1]).status == 500
    assert model.send([1], {"x-user": "ada"}).json() == ["ADA"]


def test_a_thread_that_belongs_to_no_call_sees_no_other_caller():
    class Untraceable(TensorHandler):
        async def predict(self, inputs):
            await asyncio.sleep(0.01)
            return [contextvars.Context().run(lambda: self.context.get_request_id() or "nobody")]

    assert data(overlapping(Untraceable)[0]) == ["nobody"]


@pytest.mark.parametrize("ours", [Waits(), Envelope(None)], ids=["TensorHandler", "Envelope"])
def test_every_private_name_is_the_users(ours):
    private = [name for name in dir(ours) if name.startswith("_") and "__" not in name]
    assert [name for name in private if not name.startswith(("_abc", "_envelopes_"))] == []


def test_parameters_beside_instances_reach_a_row_handler():
    def handle(rows, context):
        return rows and [[one, context.get_request_header(i, "parameters")] for i, one in enumerate(rows)]

    reply = LocalModel(handle).send(instances({"data": 1, "parameters": {"j": 2}}, {"a": 1}, 3, parameters={"k": 1}))
    assert reply.json()["predictions"] == [
        [{"data": 1, "parameters": {"k": 1, "j": 2}}, {"k": 1}],
        [{"a": 1}, {"k": 1}],
        [3, {"k": 1}],
    ]


def test_many_instances_cost_little_memory():
    model, sent = LocalModel(per_row(lambda one: one)), instances(*range(100_000))
    tracemalloc.start()
    try:
        assert model.send(sent).status == 200
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_tritons_sequence_parameters_are_mapped_or_refused():
    def handle(rows, context):
        return rows and [[str(context.get_request_header(0, f"ts_request_sequence_{end}")) for end in ("start", "end")]]

    def send(header, **parameters):
        sent = v2(entry("x", [1]), parameters=parameters, headers={"ts_request_sequence_id": header})
        return LocalModel(handle, config={"sequenceBatching": True}).send(sent)

    assert "header ts_request_sequence_id" in error(send("made-up-by-torchserve", sequence_id=7), 400)
    assert data(send("7", sequence_id=7, sequence_start=False, sequence_end=True)) == ["None", "true"]


def test_a_handler_that_expected_decoded_json_is_told_of_the_setting():
    model = LocalModel(per_row(lambda one: one["body"]["text"]))
    assert "decode_input_request" in model.send({"text": "hi"}).json()["message"]
    assert model.send(b"\xff", {"Content-Type": "image/png"}).json()["message"] == "Prediction failed"


def test_a_failure_names_the_setting_that_may_mend_it():
    reads_the_body = per_row(lambda row: row["body"]["instances"])
    assert "envelope.enabled: false" in error(LocalModel(reads_the_body).send(instances([1, 2])), 500)
    for own_words in (lambda rows, _: rows and {"predictions": []}, per_row(lambda row: next(iter(())))):
        assert "envelope.enabled: false" in error(LocalModel(own_words).send(instances([1, 2])), 500)
    takes_samples = per_row(lambda row: np.array(row["data"]).reshape(2).tolist())
    two_samples = v2(entry("x", [1, 2, 3, 4], [2, 2]))
    assert "envelope.split: true" in error(LocalModel(takes_samples).send(two_samples), 500)
    assert data(LocalModel(takes_samples, config={"envelope": {"split": True}}).send(two_samples)) == [1, 2, 3, 4]


@pytest.mark.parametrize("start", ["to_thread", "executor", "pool", "thread"])
def test_the_thread_of_a_call_that_timed_out_never_sees_the_next_caller(start):
    seen, next_has_begun, has_looked = [], threading.Event(), threading.Event()
    pool = ThreadPoolExecutor(1)

    class Lingering(TensorHandler):
        def look(self):
            next_has_begun.wait(30)
            seen.append(self.context.request_ids and self.context.get_request_id())
            has_looked.set()

        async def predict(self, inputs):
            if self.context.get_request_id() == "next":
                next_has_begun.set()
                await asyncio.to_thread(has_looked.wait, 30)
                return inputs
            if start == "thread":
                threading.Thread(target=self.look).start()
                return inputs  # as one that has given up waiting for it
            if start == "pool":
                pool.submit(self.look)
                return inputs
            loop = asyncio.get_running_loop()
            await asyncio.wait_for(
                asyncio.to_thread(self.look) if start == "to_thread" else loop.run_in_executor(None, self.look), 0.05
            )

    host = LocalModel(Lingering, config={"asyncCommunication": True})._host

    async def one_after_the_other():
        for name in ("first", "next"):
            await host.serve([call_of(row(1)._replace(id=name))], Frontend())

    asyncio.run(one_after_the_other())
    assert seen == [None if start == "thread" else "first"]
