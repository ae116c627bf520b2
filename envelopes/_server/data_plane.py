"""What the gateway does, whichever of REST and gRPC asks for it. Documents are in each protocol's JSON form."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import envelopes
from envelopes._archive import whole_number
from envelopes._engine.engine import Engine, Outcome
from envelopes._engine.errors import Refusal, too_large
from envelopes._engine.servable import Servable
from envelopes._protocols.call import EXPLAIN, Call
from envelopes._protocols.detect import DIALECT_HEADER, END_MARK_HEADER
from envelopes._server.budget import Budget
from envelopes._server.observe.metrics import Metrics
from envelopes._server.observe.record import CALLER_LEFT, RequestRecord, inner_record
from envelopes._server.traffic import Split
from envelopes._tensors.errors import quote

Document = dict[str, Any]

SIGNATURE_NAME = "serving_default"
SERVER_METADATA: Document = {
    "name": "torchserve-envelopes",
    "version": envelopes.__version__,
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "parameters"],
}
# The first group steers the worker, so only a route may set it. The second is about a body that has been read.
NOT_FOR_HANDLERS = frozenset(
    {DIALECT_HEADER, END_MARK_HEADER, "describe", "explain", "url_path"} | {"expect", "transfer-encoding"}
)


class Limits(NamedTuple):
    max_bytes: int
    max_pending_bytes: int
    stall_seconds: float
    keep_alive_seconds: float


class DataPlane:
    is_drop_in = False

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine = engine
        self.catalogue = engine.catalogue
        self.max_bytes, max_pending_bytes, self.stall_seconds, self.keep_alive_seconds = limits
        self.budget = Budget(max_pending_bytes, self.stall_seconds)
        self.metrics = Metrics(engine, self.budget)
        self.observers: list[Callable[[RequestRecord], None]] = [self.metrics.count]  # told of each request as it ends
        self.splits: dict[str, Split] = {}  # by the model's name
        self.is_starting = False  # the default versions have yet to be chosen
        self.is_draining = False
        self.catalogue.main_of_split = lambda name: self.splits[name].pick("") if name in self.splits else None
        engine.inner_call = partial(_InnerCall, self)
        self.is_alone: Callable[[], bool] = lambda: True  # or a caller's next request may go to another replica

    def observe(self, record: RequestRecord) -> None:
        """Called once for each request, when it has ended."""
        if record.call is not None:
            record.call.body, record.call.origin = (), None  # either would keep memory until the collector runs
        for observer in self.observers:
            observer(record)

    def why_not_ready(self) -> str | None:
        if self.is_draining:
            return "the server is shutting down"
        return self.catalogue.why_not_ready() or ("a new version is loading" if self.is_starting else None)

    def choose(self, record: RequestRecord, name: str, version: str, sequence_id: str = "") -> Servable | None:
        """The version that should answer. It is the same each time that one request, or one sequence, asks."""
        if not version and name in self.splits:
            key = sequence_id or record.headers.get("ts_request_sequence_id") or record.id
            if servable := self.splits[name].pick(key):
                return servable
        return self.catalogue.lookup(name, version)

    async def find(self, record: RequestRecord, name: str, version: str) -> Servable:
        if self.catalogue.trouble or self.catalogue.lookup(name, version) is None:
            await self.engine.refresh(name)
        found = self.catalogue.find(name, version)
        record.servable = self.catalogue.serving(name, version) or found
        return record.servable

    async def admit(self, record: RequestRecord, name: str, version: str) -> Servable:
        """The servable for an inference request, if it can take one."""
        servable = record.servable = self.choose(record, name, version)
        if servable is None or not servable.is_ready or self.catalogue.trouble:
            await self.engine.refresh(name)
            found = self.catalogue.find(name, version)
            servable = record.servable = self.choose(record, name, version) or found
            if not servable.takes_requests:
                raise servable.unavailable()
        return servable

    def infer(self, record: RequestRecord, name: str, version: str, call: Call) -> asyncio.Future[Outcome]:
        """As `Engine.infer`. The model is looked up only now: a rollout may have replaced it while the body came."""
        servable = record.servable = self.choose(record, name, version, call.sequence_id)
        call.names_version = bool(version)
        if servable is None or not servable.is_ready or self.catalogue.trouble:
            return asyncio.ensure_future(self._submit_once_admitted(record, name, version, call))
        return self._submit(record, servable, call)

    async def _submit_once_admitted(self, record: RequestRecord, name: str, version: str, call: Call) -> Outcome:
        return await self._submit(record, await self.admit(record, name, version), call)

    def _submit(self, record: RequestRecord, servable: Servable, call: Call) -> asyncio.Future[Outcome]:
        if call.size > self.max_bytes:
            raise too_large(self.max_bytes)
        if servable.is_workflow and call.verb == EXPLAIN and call.dialect:
            raise Refusal(400, f"{quote(servable.name)} is a workflow, and those have no explanations")
        if servable.has_sequences and not self.is_alone():
            raise Refusal(501, f"{servable} keeps sequences, which Ray would spread over replicas; use num_replicas=1")
        if record.hold is not None:
            record.hold.assign(servable.name)
        record.call, call.origin = call, record
        if servable.name in self.splits and not call.names_version:
            return self.splits[servable.name].infer(servable, call)
        return self.engine.infer(servable, call)

    async def v2_metadata(self, servable: Servable) -> Document:
        versions = [one.version for one in self.catalogue.versions(servable.name)]
        return (await self.engine.schema(servable)).v2_metadata(servable.name, versions)

    async def triton_config(self, servable: Servable) -> Document:
        batch_size = servable.settings.batch_size
        return (await self.engine.schema(servable)).triton_config(servable.name, batch_size if batch_size > 1 else 0)

    async def signatures(self, servable: Servable) -> Document:
        """TF-Serving's `SignatureDefMap`."""
        return {"signature_def": {SIGNATURE_NAME: (await self.engine.schema(servable)).signature_def()}}

    def version_statuses(self, servable: Servable, is_version_named: bool) -> list[Document]:
        servables = [servable] if is_version_named else self.catalogue.versions(servable.name)[::-1]
        return [_version_status(one) for one in servables]


class _InnerCall:
    """The access log and the traces show it under each request that it serves. The metrics count it once."""

    status = CALLER_LEFT

    def __init__(self, plane: DataPlane, outers: Sequence[Call], call: Call) -> None:
        self._plane, self._call = plane, call
        self._outers: list[RequestRecord] = [outer.origin for outer in outers if outer.origin]
        self._record = inner_record(self._outers[0] if self._outers else None)
        call.id, call.deadline = self._record.id, max((outer.deadline for outer in outers), default=call.deadline)

    def to(self, name: str, version: str) -> asyncio.Future[Outcome]:
        return self._plane.infer(self._record, name, version, self._call)

    def to_node(self, node: Servable) -> asyncio.Future[Outcome]:
        self._record.servable, self._record.call, self._call.origin = node, self._call, self._record
        return self._plane.engine.infer(node, self._call)

    def end(self) -> None:
        record, (_, *others) = self._record, self._plane.observers
        record.status = self.status
        self._plane.observe(record)
        for outer in self._outers[1:] if others else ():
            record = copy.copy(record)
            record.outer, record.span = outer, None
            for observer in others:
                observer(record)


def tfserving_version(version: str | None, label: str | None) -> str:
    """The catalogue's name for the version that a TF-Serving request asks for."""
    if label:
        raise Refusal(400, f"the version label {quote(label)} is unknown; TorchServe's models have versions only")
    return "" if not version or whole_number(version) == 0 else version


def tfserving_name_of(servable: Servable) -> str:
    number = whole_number(servable.version)
    return servable.version if number is None else str(number)


def _version_status(servable: Servable) -> Document:
    has_failed = bool(servable.load_error) and not servable.is_ready
    state = "AVAILABLE" if servable.is_ready else "END" if has_failed or servable.is_switched_off else "LOADING"
    code, message = ("UNKNOWN", str(servable.unavailable())) if has_failed else ("OK", "")
    status = {"error_code": code, "error_message": message}
    return {"version": tfserving_name_of(servable), "state": state, "status": status}
