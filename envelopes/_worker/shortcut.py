"""Takes a tensor handler's plainest v2 requests to their call and back by `oip_shortcut`.

The shortcut has no rules of its own about schemas, limits or sharing. The first request of each layout (names,
datatypes and shapes) goes the long way. If it arrives unchanged, later ones of that layout get its size, its key and
its options for the reply.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, Callable, NamedTuple

import numpy as np
import orjson

from envelopes._protocols import oip, oip_shortcut
from envelopes._protocols.detect import DIALECT_HEADER
from envelopes._protocols.model import Model
from envelopes._protocols.notes import NOTES
from envelopes._protocols.v2 import WantedOutput
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._tensors.datatypes import DATATYPES
from envelopes._tensors.json_reader import LAZY_BYTES
from envelopes._tensors.messages import JSON, OCTET_STREAM, TRACE_HEADERS, Reply, Request
from envelopes._tensors.results import result_tensor
from envelopes._tensors.tensor import Outputs, is_torch_tensor
from envelopes._worker.calls import Job
from envelopes._worker.exchange import Exchange

# Every header that the long way heeds, with the values under which it does nothing special.
_IDLE_VALUES: dict[str, tuple[str, ...]] = {
    "content-type": (JSON,),
    "accept": ("*/*", JSON),
    "explain": ("False",),
    DIALECT_HEADER: ("oip",),
    **dict.fromkeys(("describe", "content-encoding"), ()),
}
_IDLE_VALUES_IN_BINARY = {**_IDLE_VALUES, "content-type": (JSON, OCTET_STREAM)}
_WRITTEN_AS_THEY_ARE = {dtype: name for dtype, name in DATATYPES.items() if name not in ("FP16", "BF16", "BYTES")}
_MAX_LAYOUTS = 1024
_MAX_NUMBERS = 1 << 14  # past this, the shortcut's copies cost more than it saves
_NO_REQUEST = Request()


class _ShortJob(Job):
    """It has no `Request` until `in_full` is asked for one."""

    __slots__ = ("id", "options")
    id: str
    options: oip.ReplyOptions  # with no id


class _Headers(NamedTuple):
    heeded: list[tuple[str, tuple[str, ...]]]  # each name as it was sent, with its idle values
    length: str | None
    json_length: str | None
    has_trace: bool


class Shortcut:
    def __init__(self, long_way: Callable[[Exchange], Job | None]) -> None:
        self._long_way = long_way
        self._known: dict[Hashable, tuple[Any, int, Hashable, oip.ReplyOptions]] = {}

    def job(self, exchange: Exchange) -> Job | None:
        sent = exchange.processor.get_request_properties()
        heeded, length_header, json_length_header, has_trace = _headers(*sent)
        for name, idle_values in heeded:
            if sent[name] not in idle_values:
                return self._long_way(exchange)
        body = exchange.row.get("body")
        try:
            if json_length_header:
                found = oip_shortcut.read_binary(body, sent[json_length_header]) if len(body) < LAZY_BYTES else None
            elif type(body) is dict:  # decoded by TorchServe
                found = oip_shortcut.read(body) if int(sent[length_header]) < LAZY_BYTES else None
            else:
                found = oip_shortcut.read(orjson.loads(body)) if len(body) < LAZY_BYTES else None
        except (LookupError, TypeError, ValueError):
            found = None
        if found is None:
            return self._long_way(exchange)
        own_id, arrays, layout = found
        known = self._known.get(layout)
        if known is None:
            return self._learn(exchange, layout)
        if has_trace:
            exchange.carry_trace_headers()
        job = _ShortJob(known[0], exchange, _NO_REQUEST, arrays, known[1], known[2])
        job.id, job.options = own_id or exchange.id, known[3]
        return job

    def _learn(self, exchange: Exchange, layout: oip_shortcut.Layout) -> Job | None:
        job = self._long_way(exchange)
        if job is not None and type(job.request.reply_options) is oip.ReplyOptions:
            tensors = job.request.inputs.values()
            if layout[:-1] == tuple(item for one in tensors for item in (one.name, one.datatype, one.shape)):
                if len(self._known) == _MAX_LAYOUTS:
                    self._known.clear()
                self._known[layout] = job.calls, job.size, job.key, job.request.reply_options._replace(id="")
        return job


def is_possible(model: Model) -> bool:
    return not model.takes_rows and not model.settings.stock and model.settings.max_request_bytes >= LAZY_BYTES


def in_full(job: Job) -> Job:
    """Lets the job go on by the long way."""
    if type(job) is _ShortJob and job.request is _NO_REQUEST:
        job.request = Request(reply_options=job.options._replace(id=job.id))
    return job


def replies(jobs: Sequence[Any], values: Outputs[Any], model: Model) -> list[bytes] | list[Reply] | None:
    """`values` has one row for each row of the call. A JSON reply is just its body.

    None unless the shortcut can answer every job, and all in the same way.
    """
    for job in jobs:
        if type(job) is not _ShortJob or job.exchange.processor.get_response_status_code() != 200:
            return None
        if job.options != jobs[0].options:
            return None
    wanted, is_binary = jobs[0].options.wanted, jobs[0].options.binary_output
    if wanted:
        is_binary = wanted[0].binary
        if wanted != [WantedOutput(name, is_binary) for name in values]:
            return None
    outputs = []
    for name, value in values.items():
        array = result_tensor(name, value).numpy() if is_torch_tensor(value) else value
        if type(array) is not np.ndarray or not 0 < array.size <= _MAX_NUMBERS or name in NOTES:
            return None
        datatype, spec = _WRITTEN_AS_THEY_ARE.get(array.dtype), model.gives.by_name.get(name)
        if datatype is None or (spec and (spec.datatype, len(spec.shape)) != (datatype, array.ndim)):
            return None
        outputs.append((name, datatype, array))
    ids, sizes = [job.id for job in jobs], [job.size for job in jobs]
    write = oip_shortcut.write_binary if is_binary else oip_shortcut.write
    return write(ids, sizes, outputs, model) if outputs else None


@lru_cache(maxsize=256)
def _headers(*names: str) -> _Headers:
    """Callers send the same names again and again, so each set of them is lowered and looked up once."""
    lowered = [(name, name.lower()) for name in names]
    as_sent = {lower: name for name, lower in lowered}
    idle_values = _IDLE_VALUES_IN_BINARY if JSON_LENGTH_HEADER in as_sent else _IDLE_VALUES
    return _Headers(
        [(name, idle_values[lower]) for name, lower in lowered if lower in idle_values],
        as_sent.get("content-length"),
        as_sent.get(JSON_LENGTH_HEADER),
        any(lower in TRACE_HEADERS for _, lower in lowered),
    )
