"""Prometheus counts, errors and latency. Labels come from the catalogue and the routes, never from a request."""

from __future__ import annotations

import time

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from envelopes._gateway.catalogue import Servable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CALLER_LEFT = 499  # nginx's code for it

_LABELS = ("model", "version", "method")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Call:
    """One request, as far as it has got."""

    __slots__ = ("method", "servable", "started", "status")

    def __init__(self, method: str = "") -> None:
        self.method = method  # empty for probes and the like, which are not counted
        self.servable: Servable | None = None
        self.started = time.perf_counter()
        self.status = CALLER_LEFT


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._requests = Counter("envelopes_requests", "Requests, failed or not.", _LABELS, registry=registry)
        self._errors = Counter(
            "envelopes_request_errors", "Failed requests, by HTTP status.", (*_LABELS, "status"), registry=registry
        )
        self._latency = Histogram(
            "envelopes_request_duration_seconds", "Time to answer.", _LABELS, registry=registry, buckets=_BUCKETS
        )
        self._series: dict[tuple[str, str, str], tuple[Counter, Histogram]] = {}  # `labels` is slow

    def record(self, call: Call) -> None:
        if not call.method:
            return
        servable = call.servable
        labels = (servable.name, servable.version, call.method) if servable else ("", "", call.method)
        if labels not in self._series:
            self._series[labels] = self._requests.labels(*labels), self._latency.labels(*labels)
        count, latency = self._series[labels]
        count.inc()
        latency.observe(time.perf_counter() - call.started)
        if call.status >= 400:
            self._errors.labels(*labels, str(call.status)).inc()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
