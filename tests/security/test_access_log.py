import asyncio
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from types import SimpleNamespace

import grpc
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support.gateway import Hold, gateway
from support.guarded import INFER, ask, grpc_infer, grpc_request, refusal_at_start, stream_infer
from support.rig import HANDLERS, archive, free_ports, wait_for

from envelopes._server.observe import access_log
from envelopes._server.observe.access_log import AccessLog
from envelopes._server.observe.record import RequestRecord


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "access.jsonl"


@pytest.fixture(scope="module")
def served(tmp_path_factory, log):
    store = tmp_path_factory.mktemp("store")
    archive(store, "rows", HANDLERS / "rows:obeys")
    archive(store, "shared", HANDLERS / "probe_tensors.py", {"batchSize": 3, "maxBatchDelay": 30_000})
    with gateway(store, "--access-log", log) as running:
        yield running


def lines_of(log, request_id, count=1):
    def found():
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        whole = [json.loads(line) for line in lines if line.endswith("\n")]
        return [line for line in whole if line.get("request_id") == request_id]

    wait_for(lambda: len(found()) >= count, 20)
    return found()


def metric(server, name, model="rows"):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=30).text)
    samples = [sample for family in families for sample in family.samples]
    return sum(one.value for one in samples if one.name == f"envelopes_{name}" and one.labels["model"] == model)


def test_a_line_has_no_body_header_or_query(served, log):
    answer = ask(served, value="private", path=f"{INFER}?token=private", headers={"Authorization": "Bearer private"})
    (line,) = lines_of(log, answer.headers["x-request-id"])
    assert 0 < line.pop("queue_seconds") + line.pop("handler_seconds") <= line.pop("seconds")
    ended = datetime.fromisoformat(line.pop("time").replace("Z", "+00:00"))
    assert 0 <= (datetime.now(timezone.utc) - ended).total_seconds() < 600
    expected = {"client": "127.0.0.1", "protocol": "http", "method": "POST", "path": INFER, "model": "rows"}
    expected |= {"request_id": answer.headers["x-request-id"], "version": "1.0", "status": 200, "batch_size": 1}
    assert line == expected


def test_a_callers_id_stays_text_on_one_line(served, log):
    request_id = 'é "\\ \u2028 \x9b2J'
    ask(served, path="/nowhere", headers={"x-request-id": request_id.encode()})
    (line,) = lines_of(log, request_id)
    assert (line["status"], line["model"], log.read_bytes().isascii()) == (404, None, True)


def test_grpc_has_a_line_for_each_request_of_a_stream(served, log):
    metadata = [("x-request-id", "over-grpc")]
    with grpc.insecure_channel(served.grpc) as channel:
        grpc_infer(channel, metadata=metadata)
        list(stream_infer(channel, iter([grpc_request(), grpc_request("crash")]), metadata))
    told = [(one["method"], one["status"], one["client"], one["model"]) for one in lines_of(log, "over-grpc", 3)]
    calls = [("ModelInfer", 200), ("ModelStreamInfer", 200), ("ModelStreamInfer", 500)]
    assert told == [(*call, "127.0.0.1", "rows") for call in calls]


def test_a_caller_that_leaves_has_a_line(served, log, tmp_path):
    hold = Hold(tmp_path)
    with grpc.insecure_channel(served.grpc) as channel:
        call = stream_infer(channel, iter([grpc_request("hold", str(tmp_path))]), [("x-request-id", "left")])
        hold.wait()
        call.cancel()
    with pytest.raises(requests.Timeout):
        requests.post(served.url + INFER, json=hold.request(), headers={"x-request-id": "left"}, timeout=0.5)
    lines = lines_of(log, "left", 2)
    hold.release()
    assert [(line["status"], line["client"]) for line in lines] == [(499, "127.0.0.1")] * 2


@pytest.mark.parametrize("rotate", [lambda log: log.rename(f"{log}.1"), os.unlink, lambda log: os.truncate(log, 0)])
def test_rotation(served, log, rotate):
    lines_of(log, ask(served).headers["x-request-id"])
    rotate(log)
    lines_of(log, ask(served).headers["x-request-id"])
    assert len(log.read_text().splitlines()) == 1


def test_time_in_the_queue_is_told_from_time_in_the_handler(served, log, tmp_path):
    hold, waited = Hold(tmp_path), metric(served, "queue_seconds_sum")
    with ThreadPoolExecutor() as pool:
        pool.submit(ask, served, "hold", str(tmp_path), headers={"x-request-id": "held"})
        hold.wait()
        for _ in range(3):
            pool.submit(ask, served, headers={"x-request-id": "behind"})
        try:
            wait_for(lambda: metric(served, "queue_depth") == 3, 20)
        finally:
            hold.release()
    (held,), behind = lines_of(log, "held"), lines_of(log, "behind", 3)
    assert held["handler_seconds"] > max(line["handler_seconds"] for line in behind)
    queued = sum(line["queue_seconds"] for line in [held, *behind])
    assert metric(served, "queue_seconds_sum") - waited == pytest.approx(queued, abs=1e-4)
    assert metric(served, "queue_depth") == 0


def test_batch_size(served, log):
    def send(_):
        body = {"inputs": [{"name": "count", "shape": [1, 1], "datatype": "INT64", "data": [0]}]}
        url = f"{served.url}/v2/models/shared/infer"
        return requests.post(url, json=body, headers={"x-request-id": "together"}, timeout=60)

    with ThreadPoolExecutor() as pool:
        sizes = [answer.json()["outputs"][0]["data"][0] for answer in pool.map(send, range(3))]
    assert sizes == [3, 3, 3]
    assert [line["batch_size"] for line in lines_of(log, "together", 3)] == sizes
    assert (metric(served, "batch_size_count", "shared"), metric(served, "batch_size_sum", "shared")) == (3, 9)


def test_worker_restarts_are_counted(served, tmp_path):
    assert metric(served, "worker_restarts_total") == 0
    Hold(tmp_path).release()
    ask(served, "hold", str(tmp_path))
    (worker,) = [one for one in served.workers() if str(one.pid) == (tmp_path / "pid").read_text()]
    worker.kill()
    wait_for(lambda: metric(served, "worker_restarts_total") == 1, 20)
    assert metric(served, "worker_restarts_total", "shared") == 0


def test_an_unloaded_models_metrics_go(tmp_path):
    archive(tmp_path, "rows", HANDLERS / "rows:obeys")
    (port,) = free_ports(1)
    with gateway(tmp_path, "--management-port", port) as server:
        ask(server), ask(server, "crash")
        assert (metric(server, "requests_total"), metric(server, "request_errors_total")) == (2, 1)
        assert requests.delete(f"http://127.0.0.1:{port}/models/rows/1.0", timeout=60).ok
        assert "rows" not in requests.get(f"{server.url}/metrics", timeout=30).text


def test_a_log_that_cannot_be_opened_stops_the_start(probe_store, tmp_path):
    assert "--access-log" in refusal_at_start(probe_store, "--access-log", tmp_path / "absent" / "log")


REQUEST = SimpleNamespace(request_line=lambda: ("grpc", "ModelInfer", None, "::1"))


def write_lines(path, count):
    async def write():
        log = AccessLog(str(path))
        for _ in range(count):
            log.observe(RequestRecord({"x-request-id": "x" * 1000}, REQUEST))
        log.close()

    asyncio.run(write())


def test_a_reader_that_lags_costs_lines_and_is_told_how_many(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDWR), "rb") as pipe:
        write_lines(tmp_path / "pipe", 10_000)
        kept = dropped = 0
        while kept + dropped < 10_000:
            line = json.loads(pipe.readline())
            kept, dropped = kept + (line.get("client") == "::1"), dropped + line.get("dropped_lines", 0)
    assert (kept + dropped, dropped > 0) == (10_000, True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's device that is always full")
def test_a_full_disk_is_said_once(monkeypatch):
    said = []
    monkeypatch.setattr(access_log, "say", said.append)
    write_lines("/dev/full", 1000)
    assert ["no space left" in line for line in said] == [True]


def test_a_fault_is_logged_with_the_callers_id(caplog):
    record = RequestRecord({"x-request-id": "mine\x1b"}, REQUEST)
    with caplog.at_level(logging.ERROR):
        refusal = record.report_fault(KeyError("details"))
    assert ('"mine\\u001b"' in caplog.text, "details'" in caplog.text, "'details'" in str(refusal)) == (
        True,
        True,
        False,
    )


def test_dev_stdout_shares_a_file_with_the_servers_messages(tmp_path):
    with gateway(tmp_path, "--access-log", "/dev/stdout", wait="/v2") as server:
        wait_for(lambda: '"path":"/v2"' in server.output())
        server.process.terminate()
        server.process.wait(30)
        logged = [json.loads(line) for line in server.output().splitlines() if '"path"' in line]
        assert ([line["path"] for line in logged], "Stopping" in server.output()) == (["/v2"], True)
