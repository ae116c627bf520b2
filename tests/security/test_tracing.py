"""Spans, as the real SDK sends them to OTLP receivers on loopback."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.gateway import gateway
from support.guarded import ask, grpc_infer
from support.rig import free_ports

from envelopes._server.run import observers
from envelopes._server.run.options import Options

PARENT = "b7ad6b7169203331"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def traceparent(digit, flags="01"):
    return {"traceparent": f"00-{digit * 32}-{PARENT}-{flags}"}


@contextlib.contextmanager
def http_receiver(exports):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            exports.append(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield {ENDPOINT: f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


@contextlib.contextmanager
def grpc_receiver(exports):
    def export(request, context):
        exports.append(ExportTraceServiceRequest.FromString(request))
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield {ENDPOINT: f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    finally:
        server.stop(None)


def attributes(holder):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}


@pytest.mark.parametrize("receiver", [http_receiver, grpc_receiver])
def test_spans_are_under_the_callers_and_are_sent_at_shutdown(probe_store, tmp_path, receiver):
    exports, log = [], tmp_path / "log"
    with receiver(exports) as variables:
        variables |= {"OTEL_SERVICE_NAME": "mine", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        with gateway(probe_store, "--access-log", log, environment=variables) as server:
            ask(server, headers=traceparent("1"))
            with grpc.insecure_channel(server.grpc) as channel:
                grpc_infer(channel, metadata=list(traceparent("2").items()))
            ask(server, "crash", headers=traceparent("3"))
            ask(server, headers=traceparent("4", "00"))
            assert ask(server, headers={"traceparent": "nonsense"}).ok
            assert exports == []
    (sent,) = exports[0].resource_spans
    assert attributes(sent.resource)["service.name"] == "mine"
    traces = {}
    for span in sent.scope_spans[0].spans:
        traces.setdefault(span.trace_id.hex(), {})[span.name] = span
    assert (len(traces), "4" * 32 in traces) == (4, False)
    logged = {line["trace_id"]: line for line in map(json.loads, log.read_text().splitlines()) if "trace_id" in line}
    for digit, name in [("1", "v2.infer rows"), ("2", "ModelInfer rows")]:
        request, queue, handler = (traces[digit * 32][one] for one in (name, "queue", "handler"))
        assert (request.parent_span_id.hex(), attributes(request)["envelopes.model"]) == (PARENT, "rows")
        assert queue.parent_span_id == handler.parent_span_id == request.span_id
        moments = [request.start_time_unix_nano, queue.start_time_unix_nano, queue.end_time_unix_nano]
        moments += [handler.start_time_unix_nano, handler.end_time_unix_nano, request.end_time_unix_nano]
        assert moments == sorted(moments)
        assert (moments[4] - moments[3]) / 1e9 == pytest.approx(logged[digit * 32]["handler_seconds"], abs=1e-5)
    failed = traces["3" * 32]["v2.infer rows"]
    assert (failed.status.code, attributes(failed)["http.response.status_code"]) == (
        failed.status.STATUS_CODE_ERROR,
        500,
    )


def test_a_collector_that_is_down_harms_no_request_and_no_shutdown(probe_store):
    variables = {ENDPOINT: f"http://127.0.0.1:{free_ports(1)[0]}", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    with gateway(probe_store, environment=variables) as server:
        assert ask(server).ok
        server.process.terminate()
        assert (server.process.wait(25), "last spans" in server.output()) == (0, True)


def said_at_start(monkeypatch, variables):
    said = []
    monkeypatch.setattr(observers, "say", said.append)
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert observers.open_observers(contextlib.AsyncExitStack(), Options()) == []
    return "".join(said)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OTEL_SERVICE_NAME": "mine"}, ENDPOINT),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "'zipkin'"),
        ({ENDPOINT: "127.0.0.1:9"}, "http://"),
        ({ENDPOINT: "http://127.0.0.1:9", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "'http/json'"),
    ],
)
def test_variables_that_will_have_no_effect_are_named(monkeypatch, variables, cause):
    assert cause in said_at_start(monkeypatch, variables)


@pytest.mark.parametrize("switch", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_the_standard_switches_turn_it_off(monkeypatch, switch):
    assert said_at_start(monkeypatch, {ENDPOINT: "http://127.0.0.1:9", **switch}) == ""


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "envelopes._server.observe.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    assert "[otel]" in said_at_start(monkeypatch, {ENDPOINT: "http://127.0.0.1:9"})
