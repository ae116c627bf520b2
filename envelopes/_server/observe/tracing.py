"""OpenTelemetry spans. This module needs the `otel` extra.

A request's spans are made once it has ended, from the times in its record. So nothing is traced while it runs, and
the rest of the gateway knows nothing of OpenTelemetry.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any, Callable
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

import envelopes
from envelopes._engine.console import say
from envelopes._server.observe.record import RequestRecord, for_log

_LAST_SPANS_SECONDS = 3  # with 25 for draining, within the 30 that Kubernetes gives a pod by default
_GRPC_COLLECTOR_PORT = 4317


class Tracing:
    """The SDK itself reads the variables for the endpoint, headers, sampler, propagators, resource and batches."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "envelopes"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or "otlp").lower().split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("envelopes", envelopes.__version__)

    def observe(self, record: RequestRecord) -> None:
        if not record.method:
            return
        ended, ended_ns = time.monotonic(), time.time_ns()

        def in_ns(moment: float) -> int:
            return ended_ns - int((ended - moment) * 1e9)

        span = self._span_of(record, in_ns)
        if not span.is_recording():
            return
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        span.set_attributes(_attributes(record))
        if record.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        call = record.call
        if call is not None and call.queue_seconds is not None:
            within, began = trace.set_span_in_context(span), call.handler_began
            queue = self._tracer.start_span("queue", within, start_time=in_ns(began - call.queue_seconds))
            queue.end(in_ns(began))
            handler = self._tracer.start_span("handler", within, start_time=in_ns(began))
            handler.set_attribute("envelopes.batch_size", call.batch_size or 1)
            handler.end(in_ns(began + (call.handler_seconds or 0)))
        span.end(ended_ns)

    def _span_of(self, record: RequestRecord, in_ns: Callable[[float], int]) -> Any:
        """An inner call ends before its outer request, whose span is then begun early."""
        if record.span is None:
            name = f"{record.method} {record.servable.name}" if record.servable else record.method
            if record.outer is None:
                parent, kind = propagate.extract(record.headers), trace.SpanKind.SERVER
            else:
                parent, kind = trace.set_span_in_context(self._span_of(record.outer, in_ns)), trace.SpanKind.INTERNAL
            record.span = self._tracer.start_span(name, parent, kind, start_time=in_ns(record.started))
        return record.span

    def close(self) -> None:
        """The SDK would go on trying a collector that is down for half a minute."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(_LAST_SPANS_SECONDS)
        if sending.is_alive():
            say("The collector did not take the last spans in time, and they are lost.")


def _attributes(record: RequestRecord) -> dict[str, Any]:
    protocol, method, path, client = record.request_line()
    attributes: dict[str, Any] = {"envelopes.request_id": for_log(record.request_id), "client.address": client or ""}
    if protocol == "http":
        attributes |= {"http.request.method": method, "url.path": path, "http.response.status_code": record.status}
    else:
        attributes["envelopes.status"] = record.status
    if protocol == "grpc":
        attributes |= {"rpc.system": protocol, "rpc.method": method}
    if record.servable:
        attributes |= {"envelopes.model": record.servable.name, "envelopes.version": record.servable.version}
    if record.status >= 500:
        attributes["error.type"] = str(record.status)
    return attributes


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER takes otlp, console or none, not {name!r}")
    # The specification's default is HTTP and Python's is gRPC, so users leave either unsaid.
    endpoint = _otlp_setting("ENDPOINT")
    protocol = _otlp_setting("PROTOCOL") or (
        "grpc" if urlsplit(endpoint).port == _GRPC_COLLECTOR_PORT else "http/protobuf"
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    if protocol != "http/protobuf":
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL takes http/protobuf or grpc, not {protocol!r}")
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise ValueError("OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

    return OverHttp()


def _otlp_setting(name: str) -> str:
    of_traces, of_all = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.environ.get(of_traces) or os.environ.get(of_all, "")).strip()
