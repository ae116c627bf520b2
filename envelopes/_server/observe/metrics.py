"""Prometheus metrics. Labels come from the catalogue and the routes, never from a request.

Counting is done here in plain lists, since prometheus_client's own locks would cost a tenth of a small request.
"""

from __future__ import annotations

import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from envelopes._engine.engine import Engine
from envelopes._server.budget import Budget
from envelopes._server.observe.record import RequestRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_MODEL = ("model", "version")
_OF_METHOD = (*_OF_MODEL, "method")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        bounds = [*map(floatToGoString, self.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, itertools.accumulate(self.counts))), self.total)


class Metrics(Collector):
    def __init__(self, engine: Engine, budget: Budget) -> None:
        self._engine = engine
        self._budget = budget
        self._durations: dict[tuple[str, str, str], _Histogram] = {}
        self._errors: Counter[tuple[str, ...]] = Counter()
        self._queues: dict[tuple[str, ...], tuple[_Histogram, _Histogram]] = {}  # time in it, and size of the call
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def count(self, record: RequestRecord) -> None:
        if not record.method:
            return
        servable, call = record.servable, record.call
        labels = (servable.name, servable.version, record.method) if servable else ("", "", record.method)
        durations = self._durations.get(labels) or self._durations.setdefault(labels, _Histogram(_SECONDS))
        durations.observe(time.monotonic() - record.started)
        if record.status >= 400:
            self._errors[(*labels, str(record.status))] += 1
        if call is not None and call.queue_seconds is not None:
            model = labels[:2]
            waits, sizes = self._queues.get(model) or self._queues.setdefault(
                model, (_Histogram(_SECONDS), _Histogram(_BATCH_SIZES))
            )
            waits.observe(call.queue_seconds)
            sizes.observe(call.batch_size or 1)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_models()
        yield GaugeMetricFamily("envelopes_pending_bytes", "Bytes of bodies held or reserved.", self._budget.held)

    def _of_requests(self) -> list[Metric]:
        requests = CounterMetricFamily("envelopes_requests", "Requests, failed or not.", labels=_OF_METHOD)
        errors = CounterMetricFamily(
            "envelopes_request_errors", "Failed requests, by HTTP status.", labels=(*_OF_METHOD, "status")
        )
        durations = HistogramMetricFamily("envelopes_request_duration_seconds", "Time to answer.", labels=_OF_METHOD)
        for labels, histogram in self._durations.items():
            requests.add_metric(labels, sum(histogram.counts))
            histogram.add_to(durations, labels)
        for with_status, count in self._errors.items():
            errors.add_metric(with_status, count)
        return [requests, errors, durations]

    def _of_models(self) -> list[Metric]:
        waits = HistogramMetricFamily("envelopes_queue_seconds", "Time until the handler began.", labels=_OF_MODEL)
        sizes = HistogramMetricFamily("envelopes_batch_size", "Requests in each request's call.", labels=_OF_MODEL)
        depths = GaugeMetricFamily("envelopes_queue_depth", "Requests that wait for a worker.", labels=_OF_MODEL)
        restarts = CounterMetricFamily("envelopes_worker_restarts", "Workers that died.", labels=_OF_MODEL)
        for model, (waited, sized) in self._queues.items():
            waited.add_to(waits, model)
            sized.add_to(sizes, model)
        for servable in self._engine.catalogue.servables():
            restarts.add_metric((servable.name, servable.version), servable.restarts)
            if (depth := self._engine.queue_depth(servable)) is not None:
                depths.add_metric((servable.name, servable.version), depth)
        return [waits, sizes, depths, restarts]
