"""The metrics that TorchServe gives with `metrics_mode=prometheus`: its own about requests, and the handlers'."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.resources
import re
import socket
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Callable

import yaml
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from envelopes._engine.console import say
from envelopes._engine.engine import Outcome
from envelopes._engine.errors import LaunchError, Refusal
from envelopes._engine.plan import is_true
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call

_LINE = re.compile(
    r"\[METRICS\](?P<name>\w+)\.[^:|]*:(?P<value>[^|]+)\|#(?P<dimensions>[^|]*)\|#type:(?P<kind>\w+)\|#hostname:"
)


class TorchServeMetrics:
    def __init__(self, properties: Mapping[str, str]) -> None:
        self._registry = CollectorRegistry()
        self._metrics: dict[str, tuple[str, Any, list[str]]] = {}  # its kind, its family and its labels
        self._series: dict[str, set[tuple[Any, tuple[str, ...], str]]] = {}  # by model: family, values and version
        self._declared = _declared_names(properties.get("metrics_config"))
        self._detects = is_true(properties, "model_metrics_auto_detect")
        self._reported: set[str] = set()
        self._host = socket.gethostname()

    def take_line(self, line: str) -> None:
        """A metric as a handler's `context.metrics` logs it."""
        match = _LINE.match(line)
        if match is None:
            return
        name = match["name"]
        if name in self._declared or self._detects:
            labels = dict(pair.partition(":")[::2] for pair in match["dimensions"].split(",") if pair)
            with contextlib.suppress(ValueError):  # as in TorchServe, labels that do not fit cost only this value
                self._update(name, match["kind"].lower(), {**labels, "Hostname": self._host}, float(match["value"]))
        elif name not in self._reported:
            self._reported.add(name)
            say(f"The metric {name} is left out; list it in metrics_config, or set model_metrics_auto_detect=true.")

    def counted(
        self, submit: Callable[[Call], asyncio.Future[Outcome]], servable: Servable, call: Call
    ) -> asyncio.Future[Outcome]:
        started, version = time.monotonic(), servable.version if call.names_version else "default"

        def count(job: asyncio.Future[Outcome] | None) -> None:
            status = 500 if job is None or job.cancelled() or job.exception() else job.result().status
            self._take_request(servable.name, version, call, status, time.monotonic() - started)

        try:
            job = submit(call)
        except Refusal:
            count(None)
            raise
        job.add_done_callback(count)
        return job

    def _take_request(self, model: str, version: str, call: Call, status: int, seconds: float) -> None:
        of_model = {"model_name": model, "model_version": version, "hostname": self._host}
        of_host = {"Level": "Host", "Hostname": self._host}
        queued = call.queue_seconds or 0
        for name, kind, labels, value in (
            ("ts_inference_requests_total", "counter", of_model, 1),
            ("ts_inference_latency_microseconds", "counter", of_model, seconds * 1e6),
            ("ts_queue_latency_microseconds", "counter", of_model, queued * 1e6),
            ("QueueTime", "gauge", of_host, int(queued * 1e3)),
            (f"Requests{status // 100 if status // 100 in (2, 4) else 5}XX", "counter", of_host, 1),
        ):
            if name in self._declared:
                self._update(name, kind, labels, value)

    def forget(self, model: str, kept_versions: Collection[str]) -> None:
        for series in list(self._series.get(model, ())):
            metric, values, version = series
            if not kept_versions or version not in (*kept_versions, "default"):
                metric.remove(*values)
                self._series[model].remove(series)

    def exposition(self) -> bytes:
        text = generate_latest(self._registry).decode()
        for name in (name for name, (kind, *_) in self._metrics.items() if kind == "counter"):
            text = text.replace(f"# TYPE {name} gauge\n", f"# TYPE {name} counter\n")
        return text.encode()

    def _update(self, name: str, kind: str, labels: dict[str, str], value: float) -> None:
        if name not in self._metrics:
            # prometheus_client would add `_total` to a counter's name, and dashboards know TorchServe's names.
            family = Histogram if kind == "histogram" else Gauge
            text = f"Torchserve prometheus {kind} metric"
            self._metrics[name] = kind, family(name, text, list(labels), registry=self._registry), list(labels)
        kind, metric, keys = self._metrics[name]
        series = metric.labels(**labels)
        if model := labels.get("model_name") or labels.get("ModelName"):
            values = tuple(labels[key] for key in keys)
            self._series.setdefault(model, set()).add((metric, values, labels.get("model_version", "default")))
        (series.observe if kind == "histogram" else series.inc if kind == "counter" else series.set)(value)


def _declared_names(config_file: str | None) -> set[str]:
    file = Path(config_file) if config_file else importlib.resources.files("ts") / "configs" / "metrics.yaml"
    try:
        config = yaml.safe_load(file.read_bytes())
        groups = [group for side in ("ts_metrics", "model_metrics") for group in (config.get(side) or {}).values()]
        return {metric["name"] for group in groups for metric in group or ()}
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise LaunchError(f"cannot read the metrics_config {file}: {' '.join(str(error).split())}") from None
