"""Calls to a row handler, which is any handler written for TorchServe."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from envelopes._protocols.model import Model
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Request
from envelopes._tensors.results import json_tensor, snapshot
from envelopes._tensors.tensor import Outputs, Shape, Tensor, arrived_as_text, is_array
from envelopes._worker.calls import Caller, HandleFunction, Job, Sharing, WrongCount
from envelopes._worker.exchange import Exchange
from envelopes._worker.replies import DialectCalls, FormatOutput
from envelopes._worker.row_kinds import InstancesKey
from envelopes._worker.rows import (
    RowGroup,
    bare_values,
    check_instance_cost,
    check_row_cost,
    full_rows,
    named_outputs,
    row_group,
    with_parameters,
)

_LONE_OUTPUT = "output-0"
_IMAGE_BATCH_RANK = 4


def takes_bare_values(handler: object) -> bool:
    """Whether the rows go straight into `torch.as_tensor`, as they do in BaseHandler's own preprocess."""
    module = sys.modules.get("ts.torch_handler.base_handler")
    return module is not None and all(
        getattr(type(handler), name, None) is getattr(module.BaseHandler, name) for name in ("handle", "preprocess")
    )


def is_vision_handler(handler: object) -> bool:
    module = sys.modules.get("ts.torch_handler.vision_handler")
    return module is not None and isinstance(handler, module.VisionHandler)


class RowCalls(DialectCalls):
    """A job's payload is its `RowGroup`s; it has none if the dialect made the rows itself."""

    def __init__(self, handle: HandleFunction, model: Model, format_output: FormatOutput, is_vision: bool) -> None:
        super().__init__(model, format_output)
        self._handle = handle
        self._is_vision = is_vision
        self.sharing = Sharing(model.settings.share_calls, model.name)

    def job(self, exchange: Exchange, request: Request) -> Job:
        settings = self._model.settings
        may_share = settings.share_calls and not exchange.is_explain
        if request.parameters:
            exchange.show_parameters(detached(dict(request.parameters)))
        if request.rows is not None:
            check_instance_cost(request, settings)
            key = InstancesKey(request) if may_share else None
            return Job(self, exchange, request, (), len(request.rows), key)
        groups = [row_group(tensor, self._splits(tensor)) for tensor in request.inputs.values()]
        check_row_cost(groups, request, settings)
        size = sum(group.size for group in groups)
        return Job(self, exchange, request, groups, size, self._key(groups, request) if may_share and size else None)

    async def run(self, jobs: Sequence[Job], caller: Caller) -> Sequence[Any]:
        owners = [job.exchange for job in jobs for _ in range(job.size)]
        if not owners:
            return [[]]
        rows = [row for job in jobs for row in self._rows(job, keep_untouched=len(owners) > 1)]
        results = _listed(await caller.invoke(partial(self._handle, rows), owners))
        if jobs[0].key is not None:
            self.sharing.check_count(len(results), len(owners))
        if len(results) == len(owners):
            remaining = iter(results)
            return [list(islice(remaining, job.size)) for job in jobs]
        if len(jobs) == 1:
            if jobs[0].exchange.status >= 400 or (results and self._takes_any_count(jobs[0])):
                return [results]
            if len(owners) > 1 and caller.may_retry():
                return [await self._row_by_row(jobs[0], caller)]
        raise _wrong_count(len(results), len(owners))

    def outputs(self, job: Job, part: Any) -> Outputs[Tensor]:
        gives, groups = self._model.gives, job.payload
        if job.request.rows is not None and (not gives.specs or gives.is_document or job.exchange.is_explain):
            name = gives.name_at(0, _LONE_OUTPUT)
            return Outputs({name: json_tensor(name, part, (len(part),), nan_literals=True)})
        parts: list[tuple[str, Shape | None, Any]]
        if job.request.rows is not None:
            parts = [(_LONE_OUTPUT, (len(part),), part)]
        elif len(part) == job.size:
            remaining = iter(part)
            parts = [(group.tensor.name, group.grid, list(islice(remaining, group.size))) for group in groups]
        elif self._is_bare_vector(groups):
            parts = [(groups[0].tensor.name, (len(part),), part)]
        else:
            names = [group.tensor.name for group in groups] + [f"output-{i}" for i in range(len(groups), len(part))]
            parts = [(name, None, [result]) for name, result in zip(names, part)]
        return named_outputs(parts, gives, self._model.settings.stock)

    def _splits(self, tensor: Tensor) -> bool:
        split = self._model.settings.split
        if split is not None:
            return split
        return self._model.takes_bare_values or (self._is_vision and len(tensor.shape) == _IMAGE_BATCH_RANK)

    def _key(self, groups: Sequence[RowGroup], request: Request) -> Hashable | None:
        """Handlers stack their rows into one datatype, and often read the parameters of the first row only."""
        if len(groups) > 1 or self._is_bare_vector(groups):
            return None
        tensor = groups[0].tensor
        is_text = tensor.datatype == "BYTES" and arrived_as_text(tensor)
        parameters = repr({**request.parameters, **tensor.parameters})
        return tensor.datatype, is_text, parameters, groups[0].row_shape if self._model.takes_bare_values else None

    def _is_bare_vector(self, groups: Sequence[RowGroup]) -> bool:
        """Such rows reach the model as the vector that was sent, which may be one sample rather than a batch."""
        return self._model.takes_bare_values and len(groups) == 1 and len(groups[0].tensor.shape) == 1

    def _takes_any_count(self, job: Job) -> bool:
        if job.request.rows is not None:
            return self._model.settings.stock or (job.key is None and job.size == 1)
        return job.key is None and (all(group.size == 1 for group in job.payload) or self._is_bare_vector(job.payload))

    def _rows(self, job: Job, keep_untouched: bool) -> list[Any]:
        request = job.request
        if request.rows is not None:
            rows = detached(list(request.rows)) if keep_untouched else list(request.rows)
            return rows if self._model.settings.stock else with_parameters(rows, request.parameters)
        if self._model.takes_bare_values:
            return [value for group in job.payload for value in bare_values(group)]
        return [row for group in job.payload for row in full_rows(group, request)]

    async def _row_by_row(self, job: Job, caller: Caller) -> list[Any]:
        """Serves handlers that read only row 0."""
        job.exchange.forget_response()
        results = []
        for row in self._rows(job, keep_untouched=False):
            answered = _listed(await caller.invoke(partial(self._handle, [row]), [job.exchange]))
            if job.exchange.status >= 400:
                return answered
            if len(answered) != 1:
                raise _wrong_count(len(answered), 1)
            results.append(snapshot(answered[0]))
        return results


def _listed(results: Any) -> list[Any]:
    if isinstance(results, (list, tuple)) or (is_array(results) and not isinstance(results, Tensor) and results.ndim):
        return list(results)
    raise WrongCount(f"the handler returned a {type(results).__name__}, not a list with one result for each row")


def _wrong_count(results: int, rows: int) -> WrongCount:
    hint = "; set envelope.share_calls to false if that is meant" if rows == 1 and results else ""
    return WrongCount(f"the handler returned {results} results for {rows} row{'s' * (rows != 1)}{hint}")
