"""What is known about one version of a model. Its engine keeps it up to date, and the gateway only reads it."""

from __future__ import annotations

import math
import textwrap
import time
from typing import NamedTuple

from envelopes._engine.console import say
from envelopes._engine.errors import UNAVAILABLE, Refusal, error_summary
from envelopes._engine.plan import ModelPlan, ModelSettings
from envelopes._schema.schema import Schema
from envelopes._tensors.errors import quote

RESTART_SECONDS = 30  # for this long after a model loses its last worker, requests queue for the next
NO_ERROR = "Its worker ended without an error: it crashed, exited, ran out of memory or passed its startupTimeout."


class WorkerState(NamedTuple):
    id: str
    started: str  # ISO 8601, in UTC
    is_ready: bool
    pid: int | None = None
    gpu_id: int | None = None


class Servable:
    """One version of a model, or a workflow. It has no `plan` if somebody else loaded it, behind `--attach`."""

    def __init__(self, name: str, version: str, plan: ModelPlan | None = None, is_workflow: bool = False) -> None:
        self.name, self.version = name, version
        self.plan = plan
        self.is_workflow = is_workflow
        self.settings = plan.settings if plan else ModelSettings()
        self.schema: Schema | None = Schema() if is_workflow else None
        self.has_sequences = plan is not None and plan.archive.config.get("sequenceBatching") is True
        self.reads_protobuf = False  # its workers take a gRPC message as it came
        self.nodes: list[ModelPlan] = []  # a workflow's
        self.parts: list[tuple[str, str]] = []  # the models that its handler holds, by name and version
        self.called: set[tuple[str, str]] = set()  # those that it has called
        self.lacks = ""  # why its parts keep it from being ready
        self.workers: list[WorkerState] = []
        self.is_ready = False
        self.has_loaded = False
        self.is_required = False  # the server is not ready until it has loaded
        self.load_error = ""  # why the last try failed, until one succeeds
        self.has_failed = False  # likewise, but also while it sleeps, and after a restart
        self.is_on_demand = False  # with no worker it is ready all the same, and a request wakes it
        self.is_shadow = False  # no caller waits for it, so neither does the server
        self.load_seconds: float | None = None  # that its last worker took
        self.restarts = 0
        self._lost_worker_at = -math.inf

    @classmethod
    def planned(cls, plan: ModelPlan) -> Servable:
        return cls(plan.name, plan.version, plan, plan.archive.is_workflow)

    @property
    def takes_requests(self) -> bool:
        return self.is_ready or time.monotonic() - self._lost_worker_at < RESTART_SECONDS

    @property
    def is_switched_off(self) -> bool:
        """Scaled to zero on purpose."""
        return self.settings.min_workers == 0 and not self.is_workflow

    @property
    def title(self) -> str:
        return f"workflow {self.name}" if self.is_workflow else f"{self.name} {self.version}"

    def set_ready(self, is_ready: bool) -> None:
        if is_ready:
            self.has_loaded, self.load_error, self.has_failed = True, "", False
        elif self.is_switched_off:
            self.has_loaded, self.is_required, self._lost_worker_at = False, False, -math.inf
        elif self.is_ready:
            self._lost_worker_at = time.monotonic()
        self.is_ready = is_ready

    def set_asleep(self) -> None:
        self.is_ready, self.load_error = True, ""

    def report_failed_load(self, error: str) -> None:
        """Loads are tried again and again, so an error is shown only when it changes."""
        if error != self.load_error:
            source = f" from {self.plan.archive.path}" if self.plan else ""
            say(f"Failed to load {self.title}{source}:\n{textwrap.indent(error, '    ')}")
        self.load_error, self.has_failed = error, True

    def load_refusal(self, error: str) -> Refusal:
        return Refusal(500, f"{self} failed to load: {error_summary(error)}", "InternalServerException")

    def unavailable(self) -> Refusal:
        if self.is_switched_off:
            why = "is scaled to zero workers"
        elif self.lacks:
            why = f"is not ready: {self.lacks}"
        elif self.load_error:
            why = f"failed to load: {error_summary(self.load_error)}"
        else:
            why = "is not ready: it has no live worker" if self.has_loaded else "is not loaded yet"
        return Refusal(503, f"{self} {why}", UNAVAILABLE)

    def __str__(self) -> str:
        return f"model {quote(self.name)} version {quote(self.version)}"
