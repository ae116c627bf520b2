"""Under the native engine, each request has its own fate."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest
import requests
from support.gateway import gateway, survivors
from support.rig import HANDLERS, archive, together, wait_for
from support.wire import data, entry
from tritonclient.grpc import service_pb2, service_pb2_grpc

pytestmark = pytest.mark.server

OBEYS, OBEYS_LATER = HANDLERS / "fates:obeys", HANDLERS / "fates:obeys_later"
OWN = Path(__file__).parent / "handlers"
BATCHED = {"batchSize": 4, "maxBatchDelay": 400, "responseTimeout": 2}
MODELS = {
    "single": (OBEYS, {"jobQueueSize": 3}),
    "quick": (OBEYS, None),
    "batched": (OBEYS, BATCHED),
    "once": (OBEYS, {**BATCHED, "envelope": {"retry_alone": False}}),
    "unshared": (OBEYS, {**BATCHED, "envelope": {"share_calls": False}}),
    "eager": (OBEYS, {"batchSize": 4, "maxBatchDelay": 0}),
    "impatient": (OBEYS, {"clientTimeoutInMills": 300}),
    "tickets": (OBEYS, {"useJobTicket": True}),
    "pair": (OBEYS, {"minWorkers": 2, "maxWorkers": 2}),
    "async": (OBEYS_LATER, {"asyncCommunication": True, "responseTimeout": 2}),
    "threaded": (OWN / "threaded.py", {"asyncCommunication": True, "responseTimeout": 1, "batchSize": 2}),
    "sliced": (OWN / "sliced.py", {"batchSize": 8, "maxBatchDelay": 0}),
    "async-batched": (OBEYS_LATER, {**BATCHED, "asyncCommunication": True}),
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return tmp_path_factory.mktemp("calls") / "calls"


@pytest.fixture(scope="module")
def served(tmp_path_factory, calls):
    store = tmp_path_factory.mktemp("store")
    together(*(partial(archive, store, name, *model) for name, model in MODELS.items()))
    with gateway(store, environment={"CALLS": str(calls)}) as running:
        yield running
        assert "The gateway failed" not in running.output()
        assert "never retrieved" not in running.output()


@pytest.fixture(autouse=True)
def _fresh_calls(calls):
    calls.write_text("")


def order(served, model, text, **options):
    return requests.post(f"{served.url}/predictions/{model}", text.encode(), **{"timeout": 60, **options})


def orders(served, model, *texts):
    """Each answer's text, or its status if it failed."""
    responses = together(*(partial(order, served, model, text) for text in texts))
    return [response.text if response.ok else response.status_code for response in responses]


def infer(served, model, *values):
    body = {"inputs": [entry("x", list(values))]}
    return requests.post(f"{served.url}/v2/models/{model}/infer", json=body, timeout=60)


def opened(served, model, text):
    connection = socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), timeout=60)
    connection.sendall(f"POST /predictions/{model} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return connection


def queue_depth(served, model):
    lines = requests.get(f"{served.url}/metrics", timeout=30).text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f'envelopes_queue_depth{{model="{model}"'))


def test_no_java_runs(served):
    assert "java" not in [process.name() for process in served.family()]


@pytest.mark.parametrize("model", ["batched", "async-batched"])
@pytest.mark.parametrize("fate", ["exit", "segfault", "hang", "poison"])
def test_only_the_culprit_of_a_shared_call_fails(served, model, fate):
    assert orders(served, model, "a", "b", fate, "c") == ["a", "b", 500, "c"]


def test_a_plain_caller_hears_of_a_death_in_torchserves_words(served):
    expected = '{\n  "code": 500,\n  "type": "InternalServerException",\n  "message": "Worker died."\n}\n'
    assert order(served, "single", "segfault").text == expected
    wait_for(lambda: "A worker crashed (Segmentation fault)" in served.output() and "in _suffer" in served.output())


def test_the_log_names_the_request_under_which_a_worker_died(served):
    requests.post(f"{served.url}/predictions/single", "exit", headers={"X-Request-Id": "blame-me"}, timeout=60)
    wait_for(lambda: "(x-request-id 'blame-me') failed: the model's worker died" in served.output(), 10, served.output)


def test_with_no_retries_nothing_runs_twice(served, calls):
    assert orders(served, "once", "a", "b", "exit", "c") == [500] * 4
    assert sorted(calls.read_text().split()) == ["a", "b", "c", "exit"]


def test_calls_that_are_done_or_not_begun_do_not_run_again_after_a_death(served, calls):
    assert orders(served, "unshared", "a", "b", "exit", "c") == ["a", "b", 500, "c"]
    assert sorted(calls.read_text().split()) == ["a", "b", "c", "exit"]


def test_a_reply_leaves_before_its_batch_is_done_and_each_call_has_its_own_time(served, calls):
    with ThreadPoolExecutor(4) as pool:
        answers = as_completed([pool.submit(order, served, "unshared", "sleep0.8") for _ in range(4)])
        assert (next(answers).result().ok, len(calls.read_text().split()) < 4) == (True, True)
        assert [answer.result().ok for answer in answers] == [True] * 3


def test_a_callers_text_cannot_pass_for_a_poisoned_device(served):
    before = order(served, "single", "pid").text
    assert (order(served, "single", "quote poison").ok, order(served, "single", "pid").text) == (False, before)


def test_an_async_call_that_hangs_is_cancelled_and_its_worker_lives(served):
    before = order(served, "async", "pid").text
    assert orders(served, "async", "hang", "sleep1", "sleep1", "sleep1") == [500, "sleep1", "sleep1", "sleep1"]
    assert order(served, "async", "pid").text == before


def test_an_async_call_that_blocks_its_worker_costs_no_other(served, calls):
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(order, served, "async", "sleep1")
        wait_for(calls.read_text)
        assert (order(served, "async", "block").status_code, innocent.result().text) == (500, "sleep1")


def test_the_calls_of_one_async_batch_overlap_and_time_out_apart(served):
    with ThreadPoolExecutor() as pool:
        stuck, quick = (pool.submit(infer, served, "threaded", *values) for values in ([1.2], [0, 0]))
        assert (quick.result().ok, stuck.done(), stuck.result().status_code) == (True, False, 500)


def test_an_async_worker_whose_threads_are_stuck_is_replaced(served):
    before = data(infer(served, "threaded", 0))
    assert [one.status_code for one in together(*[partial(infer, served, "threaded", 3600)] * 3)] == [500] * 3
    wait_for(lambda: data(infer(served, "threaded", 0)) != before, 10)


def test_small_requests_pass_a_large_one_that_runs_in_slices(served, calls):
    with ThreadPoolExecutor() as pool:
        large = pool.submit(infer, served, "sliced", *[1] * 4000)
        wait_for(calls.read_text)
        second = pool.submit(infer, served, "sliced", *[2] * 4000)
        medium = pool.submit(infer, served, "sliced", *[3] * 400)
        wait_for(lambda: "3" in calls.read_text())
        assert [data(infer(served, "sliced", number)) for number in (4, 5)] == [[4], [5]]
        assert (large.done(), medium.done(), "2" in calls.read_text()) == (False, False, False)
        calls.with_suffix(".release").touch()
        assert [data(one.result()) for one in (large, second, medium)] == [[1] * 4000, [2] * 4000, [3] * 400]


def test_a_server_that_was_paused_keeps_a_worker_that_was_in_time(served, calls):
    before = order(served, "batched", "pid").text
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "batched", "sleep0.5")
        wait_for(lambda: "sleep" in calls.read_text())
        frozen = [psutil.Process(served.process.pid), psutil.Process(int(before))]
        for signal_number in (signal.SIGSTOP, signal.SIGCONT):
            for process in frozen:
                process.send_signal(signal_number)
            time.sleep(2.2 * (signal_number == signal.SIGSTOP))
        assert (running.result().text, order(served, "batched", "pid").text) == ("sleep0.5", before)


def test_callers_who_leave_free_their_places_and_are_not_served(served, calls):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "single", "sleep2")
        wait_for(calls.read_text)
        for _ in range(2):
            leavers = [opened(served, "single", "left") for _ in range(3)]
            wait_for(lambda: queue_depth(served, "single") == 3)
            for connection in leavers:
                connection.close()
            wait_for(lambda: queue_depth(served, "single") == 0)
        assert (order(served, "single", "stays").text, running.result().ok) == ("stays", True)
    assert calls.read_text().split() == ["sleep2", "stays"]


def test_a_grpc_deadline_takes_a_request_out_of_the_queue(served, calls):
    request = service_pb2.ModelInferRequest(model_name="single")
    request.inputs.add(name="x", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"late")
    with ThreadPoolExecutor() as pool, grpc.insecure_channel(served.grpc) as channel:
        pool.submit(order, served, "single", "sleep1.5")
        wait_for(calls.read_text)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=0.3)
    assert (order(served, "single", "next").ok, calls.read_text().split()) == (True, ["sleep1.5", "next"])


def test_an_expired_request_gets_its_504_while_the_worker_is_still_busy(served, calls):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "impatient", "sleep2")
        wait_for(calls.read_text)
        assert (orders(served, "impatient", "a", "b", "c"), running.done()) == ([504] * 3, False)
    assert (running.result().ok, calls.read_text().split()) == (True, ["sleep2"])


def test_with_job_tickets_a_busy_model_refuses(served, calls):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "tickets", "sleep1")
        wait_for(calls.read_text)
        assert (order(served, "tickets", "a").status_code, running.result().ok) == (503, True)


def test_with_no_delay_a_batch_is_whatever_waits(served, calls):
    with ThreadPoolExecutor() as pool:
        pool.submit(order, served, "eager", "sleep1")
        wait_for(calls.read_text)
        assert orders(served, "eager", "a", "b", "c") == ["a", "b", "c"]
    assert 'envelopes_batch_size_sum{model="eager",version="1.0"} 10.0' in requests.get(f"{served.url}/metrics").text


def test_a_slow_call_holds_up_nothing_that_another_worker_could_do(served, calls):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "pair", "sleep2")
        wait_for(calls.read_text)
        assert (orders(served, "pair", *"abcdef"), running.done()) == (list("abcdef"), False)


def test_forked_workers_draw_their_own_random_numbers(served):
    first, second = (order(served, model, "draw").text.split() for model in ("impatient", "tickets"))
    assert (first[0] != second[0], first[1] != second[1]) == (True, True)


def test_large_bodies_in_one_batch_each_arrive_whole(served):
    texts = [letter * size for letter, size in zip("abcd", (40_000, 20 << 20, 7, 33_000))]
    assert orders(served, "batched", *texts) == texts


def test_many_quick_requests_that_are_sent_ahead_each_get_their_own_answer(served):
    def call_often(caller):
        texts = [f"{caller}-{number} " * (1 + 9000 * (number % 7 == 0)) for number in range(15)]
        return [order(served, "quick", text).text for text in texts] == texts

    assert together(*(partial(call_often, caller) for caller in range(20))) == [True] * 20
    assert orders(served, "quick", *"abcdef", "exit", *"ghijkl") == [*"abcdef", 500, *"ghijkl"]


def test_a_row_handlers_stream_waits_for_its_reader_and_runs_to_its_end_when_that_leaves(served, calls):
    def chunks_sent():
        return int(calls.with_suffix(".chunks").read_text() or 0) if calls.with_suffix(".chunks").exists() else 0

    before = order(served, "single", "pid").text
    with opened(served, "single", "flood600"):
        wait_for(lambda: chunks_sent() > 60)
        time.sleep(0.5)
        assert chunks_sent() < 600
    assert (order(served, "single", "pid").text, chunks_sent()) == (before, 600)
    assert len(order(served, "single", "flood150").content) == 150 * (1 << 16) + len("flood150")


def test_a_caller_who_leaves_a_shared_stream_costs_the_others_nothing(served):
    with ThreadPoolExecutor() as pool:
        with opened(served, "batched", "take turns") as leaver:
            stayer = pool.submit(order, served, "batched", "take turns")
            assert leaver.recv(12) == b"HTTP/1.1 200"
        assert stayer.result().text == "." * 20 + "take turns"


def test_an_unread_stream_of_an_async_row_handler_is_given_up_and_blocks_no_other_call(served, calls):
    with opened(served, "async", "flood1500") as deaf:
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert order(served, "async", "sleep0.1").text == "sleep0.1"
        assert b"read too slowly" in deaf.makefile("rb").read()[-200:]


@pytest.mark.slow
def test_a_grpc_caller_who_stops_reading_does_not_keep_the_worker(served):
    request = service_pb2.ModelInferRequest(model_name="single")
    request.inputs.add(name="x", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"flood1000")
    with grpc.insecure_channel(served.grpc) as channel:
        responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), timeout=120)
        next(responses)
        assert order(served, "single", "next").text == "next"


def test_a_worker_that_is_told_to_stop_ends_its_call_first(served, calls):
    worker = psutil.Process(int(order(served, "single", "pid").text))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(order, served, "single", "sleep1")
        wait_for(lambda: "sleep1" in calls.read_text())
        worker.terminate()
        assert (running.result().text, order(served, "single", "pid").text != str(worker.pid)) == ("sleep1", True)


def test_a_stream_whose_worker_dies_does_not_pass_for_whole(served):
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        order(served, "single", "stream and exit")


def test_what_a_handler_started_goes_with_its_worker(served):
    child = psutil.Process(int(order(served, "single", "child").text))
    order(served, "single", "exit")
    wait_for(lambda: not survivors([child]), 10)


def test_workers_come_back_when_their_parent_is_killed(served):
    parent = served.engine()
    parent.kill()
    wait_for(lambda: not survivors([parent]))
    wait_for(lambda: order(served, "single", "a").ok and len(served.workers()) == len(MODELS) + 1)
    served.wait_for("/v2/health/ready")
