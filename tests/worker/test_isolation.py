"""The invariant: a request gets the same answer in any batch as it gets alone."""

import asyncio
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.wire import CSV, JSON, NPY, data, entry, error, npy, per_row, predicting, v2
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

from envelopes import Outputs, RequestError
from envelopes.testing import LocalModel, message


def misbehave(values):
    """Certain values make a handler fail, each in its own way."""
    for value, fault in {
        7: ValueError("seven"),
        8: RequestError("no eights"),
        9: PredictionException("nine", 422),
    }.items():
        if value in values:
            raise fault


def moody_tensors(inputs, parameters):
    for array in inputs.values():
        before = array.ravel().tolist()
        if array.dtype != object:
            array += parameters.get("add", 1)
        misbehave(before)
    return {name: array[:1] if 6 in array.ravel().tolist() else array for name, array in inputs.items()}


def moody_rows(rows, context):
    results = []
    for index, row in enumerate(rows or ()):
        values = row.pop("data", None) or list(row.pop("body")) if isinstance(row, dict) else row
        context.set_response_header(index, "x-seen", context.get_response_headers(index).get("x-seen", "") + "+")
        misbehave(np.ravel(values).tolist())
        results.append(values)
    return results


def stacked_rows(rows, context):
    """As most handlers do, it makes one array of its rows, and so one datatype."""
    values = [row.get("data") or list(row["body"]) if isinstance(row, dict) else row for row in rows or ()]
    return [[repr(one), context.get_request_header(i, "parameters")] for i, one in enumerate(np.array(values).tolist())]


def with_a_summary(inputs, parameters):
    return Outputs(moody_tensors(inputs, parameters), {"last": repr([array.flat[-1] for array in inputs.values()])})


def awaiting(function):
    async def later(*given):
        await asyncio.sleep(0)
        return function(*given)

    return lambda first, second: None if first is None else later(first, second)


HANDLERS = {
    "tensors": predicting(moody_tensors),
    "response parameters": predicting(with_a_summary),
    "async tensors": predicting(awaiting(moody_tensors)),
    "rows": moody_rows,
    "stacked rows": stacked_rows,
    "async rows": awaiting(stacked_rows),
}


@st.composite
def requests(draw):
    shape = draw(st.sampled_from([(2,), (1, 2), (2, 2), (1, 3)]))
    array = np.array(
        draw(
            st.lists(
                st.sampled_from([0, 1, 2, 3] * 4 + [5, 7, 8, 9]),
                min_size=int(np.prod(shape)),
                max_size=int(np.prod(shape)),
            )
        )
    ).reshape(shape)
    tensor = entry("input-0", array.tolist(), shape, draw(st.sampled_from(["INT64", "FP32", "UINT8", "FP64"])))
    choices = [
        v2(tensor),
        v2(tensor, parameters={"add": 2}),
        v2(tensor, {**tensor, "name": "other"}),
        v2(entry("input-0", [str(value) for value in array.flat], shape, "BYTES")),
        v2({**tensor, "shape": [99]}),
        v2(tensor, outputs=[{"name": "absent"}]),
        message({"instances": array.tolist()}),
        message({"instances": (array / 2).tolist()}),
        message({"instances": array.astype(str).tolist()}),
        message({"instances": array.tolist(), "parameters": {"add": 3}}),
        message(",".join(map(str, array.flat)), CSV),
        message(npy(array), NPY),
        message(b"{", JSON),
    ]
    chosen = draw(st.sampled_from(choices))
    return chosen._replace(headers={**chosen.headers, "traceparent": draw(st.sampled_from("abc"))})


@pytest.mark.parametrize("handler", HANDLERS)
@given(batch=st.lists(requests(), min_size=2, max_size=8), max_call_rows=st.sampled_from([3, 1024]))
def test_a_batch_answers_as_each_request_alone(handler, batch, max_call_rows):
    config = {"batchSize": 8, "asyncCommunication": "async" in handler, "envelope": {"max_call_rows": max_call_rows}}
    model = LocalModel(HANDLERS[handler], config=config)
    batch = [request._replace(id=f"id-{index}") for index, request in enumerate(batch)]
    assert model.send_batch(batch) == [model.send(request) for request in batch]


def raising(fault):
    def answer(row):
        if row["data"] == [0]:
            raise fault
        return row["data"]

    return per_row(answer)


GUILTY_AND_INNOCENT = [v2(entry("x", [0]), id="ticket")._replace(id="id-0"), v2(entry("x", [1]))]


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        (RequestError("too short"), 400, "too short"),
        (PredictionException("declined", 429), 429, "declined"),
        (MemoryError(), 507, "out of memory in request id-0 ('ticket')"),
        (torch.cuda.OutOfMemoryError("secret"), 507, "out of memory in request id-0 ('ticket')"),
        (RuntimeError("secret"), 500, "RuntimeError in request id-0 ('ticket'); the server's log has the details"),
        (asyncio.CancelledError(), 500, "CancelledError in request id-0 ('ticket'); the server's log has the details"),
        (SystemExit(1), 500, "SystemExit in request id-0 ('ticket'); the server's log has the details"),
    ],
)
def test_a_fault_costs_one_caller(fault, status, said):
    guilty, innocent = LocalModel(raising(fault)).send_batch(GUILTY_AND_INNOCENT)
    assert (error(guilty, status), data(innocent)) == (said, [1])


def test_torchs_own_failure_to_allocate_is_a_507():
    assert "out of memory" in error(
        LocalModel(per_row(lambda row: torch.empty(sys.maxsize // 8))).send(v2(entry("x", [1]))), 507
    )


@pytest.mark.parametrize("config", [{"envelope": {"retry_alone": False}}, {"sequenceBatching": True}])
def test_without_retries_nobody_is_told_anothers_error(config):
    replies = LocalModel(raising(RequestError("secret")), config=config).send_batch(GUILTY_AND_INNOCENT)
    assert ["secret" in error(reply, 500) for reply in replies] == [False, False]


def test_an_exceptions_text_cannot_forge_a_log_line(caplog):
    LocalModel(raising(ValueError("a\n[METRICS]forged"))).send(GUILTY_AND_INNOCENT[0])
    assert "ValueError: 'a\\n[METRICS]forged'" in caplog.text
    assert "in answer" in caplog.text


def test_a_faults_log_line_has_the_callers_request_id(caplog):
    LocalModel(raising(ValueError())).send(v2(entry("x", [0]), headers={"X-Request-Id": "trace-me"}))
    assert "(x-request-id 'trace-me') failed" in caplog.text


def streaming(then):
    def handle(rows, context):
        if rows:
            send_intermediate_predict_response(
                [f"<{row['data']}>" for row in rows], context.request_ids, "ok", 200, context
            )
            return then(rows)

    return LocalModel(handle).send_batch([v2(entry("x", texts, datatype="BYTES")) for texts in (["a", "b"], ["c"])])


def test_chunks_go_to_their_own_caller():
    assert [reply.body.partition(b"{")[0] for reply in streaming(lambda rows: [0] * len(rows))] == [b"<a><b>", b"<c>"]


def test_a_call_that_has_streamed_is_not_run_again():
    assert [(reply.status, reply.body.partition(b"{")[0]) for reply in streaming(lambda rows: 1 / 0)] == [
        (500, b"<a><b>"),
        (500, b"<c>"),
    ]


def test_a_callers_describe_header_affects_nobody():
    def handle(rows, context):
        return rows and [context.get_request_header(0, "describe") or "served"] * len(rows)

    replies = LocalModel(handle).send_batch([v2(entry("x", [1]), headers={"describe": "True"}), v2(entry("x", [1]))])
    assert [data(reply) for reply in replies] == [["served"]] * 2


def test_trace_headers_come_back_on_errors_too():
    replies = LocalModel(raising(ValueError())).send_batch(
        [v2(entry("x", [n]), headers={"tracestate": f"k={n}"}) for n in (0, 1, "bad")]
    )
    assert [(reply.status, reply.headers["tracestate"]) for reply in replies] == [
        (500, "k=0"),
        (200, "k=1"),
        (400, "k=bad"),
    ]
