"""Prometheus metrics. Labels come from the catalogue and the routes, never from a request.

Counting is done here in plain lists, since prometheus_client's own locks would cost a tenth of a small request.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from envelopes._engine.engine import Engine
from envelopes._server.budget import Budget
from envelopes._server.observe.machine import Machine
from envelopes._server.observe.record import RequestRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_MODEL = ("model", "version")
_NO_MODEL = ("", "")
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


class _Series:
    """Those of one version of a model."""

    def __init__(self) -> None:
        self.durations: defaultdict[str, _Histogram] = defaultdict(lambda: _Histogram(_SECONDS))  # by method
        self.errors: Counter[tuple[str, str]] = Counter()  # by method and status
        self.waits = _Histogram(_SECONDS)
        self.batch_sizes = _Histogram(_BATCH_SIZES)


class _Page(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    has_machine_series = False  # TorchServe's

    def __init__(self, engine: Engine, budget: Budget) -> None:
        self._engine = engine
        self._budget = budget
        self._series: dict[tuple[str, str], _Series] = {}
        self._machine = Machine()

    def count(self, record: RequestRecord) -> None:
        if not record.method:
            return
        servable, call = record.servable, record.call
        model = (servable.name, servable.version) if servable else _NO_MODEL
        series = self._series.get(model)
        if series is None:
            self._forget_unloaded()  # also where nobody reads the metrics
            series = self._series[model] = _Series()
        series.durations[record.method].observe(time.monotonic() - record.started)
        if record.status >= 400:
            series.errors[record.method, str(record.status)] += 1
        if call is not None and call.queue_seconds is not None:
            series.waits.observe(call.queue_seconds)
            series.batch_sizes.observe(call.batch_size or 1)

    async def page(self, is_ready: bool) -> bytes:
        """What the loop keeps is copied at once. The rest, which takes long with many models, is left to a thread."""
        engines = await self._engine.own_metrics()
        self._forget_unloaded()
        families = [
            *self._of_requests(),
            *self._of_models(),
            GaugeMetricFamily("envelopes_pending_bytes", "Bytes of large bodies in memory.", self._budget.held),
            GaugeMetricFamily("envelopes_ready", "Whether the server is ready.", is_ready),
        ]
        workers = {
            worker.pid: (one.name, one.version, worker.id)
            for one in self._engine.catalogue.servables()
            for worker in one.workers
            if worker.pid
        }

        def render() -> bytes:
            machine = self._machine.read(workers, self.has_machine_series and b"\nCPUUtilization{" not in engines)
            return generate_latest(_Page([*families, *machine, *PROCESS_COLLECTOR.collect()]))

        return await asyncio.to_thread(render) + engines

    def _forget_unloaded(self) -> None:
        listed = self._engine.catalogue.servables()
        served = {_NO_MODEL, *((one.name, one.version) for one in listed)}
        served.update((node.name, node.version) for one in listed for node in one.nodes)
        self._series = {model: series for model, series in self._series.items() if model in served}

    def _of_requests(self) -> list[Metric]:
        requests = CounterMetricFamily("envelopes_requests", "Requests, failed or not.", labels=_OF_METHOD)
        errors = CounterMetricFamily(
            "envelopes_request_errors", "Failed requests, by HTTP status.", labels=(*_OF_METHOD, "status")
        )
        durations = HistogramMetricFamily("envelopes_request_duration_seconds", "Time to answer.", labels=_OF_METHOD)
        for model, series in self._series.items():
            for method, histogram in series.durations.items():
                requests.add_metric((*model, method), sum(histogram.counts))
                histogram.add_to(durations, (*model, method))
            for failure, count in series.errors.items():
                errors.add_metric((*model, *failure), count)
        return [requests, errors, durations]

    def _of_models(self) -> list[Metric]:
        waits = HistogramMetricFamily("envelopes_queue_seconds", "Time until the handler began.", labels=_OF_MODEL)
        sizes = HistogramMetricFamily("envelopes_batch_size", "Requests in each request's call.", labels=_OF_MODEL)
        depths = GaugeMetricFamily("envelopes_queue_depth", "Requests that wait for a worker.", labels=_OF_MODEL)
        restarts = CounterMetricFamily("envelopes_worker_restarts", "Workers that died.", labels=_OF_MODEL)
        workers = GaugeMetricFamily("envelopes_workers", "Workers that are ready.", labels=_OF_MODEL)
        ready = GaugeMetricFamily("envelopes_model_ready", "Whether the model takes requests.", labels=_OF_MODEL)
        loads = GaugeMetricFamily("envelopes_load_seconds", "The time that its last worker took.", labels=_OF_MODEL)
        for model, series in self._series.items():
            if any(series.waits.counts):
                series.waits.add_to(waits, model)
                series.batch_sizes.add_to(sizes, model)
        for servable in self._engine.catalogue.servables():
            model = servable.name, servable.version
            restarts.add_metric(model, servable.restarts)
            workers.add_metric(model, sum(worker.is_ready for worker in servable.workers))
            ready.add_metric(model, servable.is_ready)
            if servable.load_seconds is not None:
                loads.add_metric(model, servable.load_seconds)
            if (depth := self._engine.queue_depth(servable)) is not None:
                depths.add_metric(model, depth)
        return [waits, sizes, depths, restarts, workers, ready, loads]
