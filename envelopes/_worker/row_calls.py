"""Calls to a row handler, which is any handler written for TorchServe."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from envelopes._protocols.call import EXPLAIN, PREDICT
from envelopes._protocols.detect import PLAIN
from envelopes._protocols.model import Model
from envelopes._schema.columns import for_rows
from envelopes._tensors.errors import LimitError, ResultError
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Reply, Request
from envelopes._tensors.results import json_tensor, snapshot
from envelopes._tensors.series import cells, holds_numpy_numbers, is_series
from envelopes._tensors.tensor import Outputs, Shape, Tensor, arrived_as_text, is_array, is_torch_tensor
from envelopes._tensors.torchserve_errors import torchserve_error
from envelopes._worker.call import WorkerCall, decoded
from envelopes._worker.faults import OutOfTime, fault_reply, logger, plain_fault_reply
from envelopes._worker.handler_calls import FormatOutput, HandleFunction, HandlerCalls, Runner, WrongCount
from envelopes._worker.rows import (
    InstancesKey,
    RowGroup,
    bare_values,
    check_instance_cost,
    check_row_cost,
    full_rows,
    named_outputs,
    row_group,
    with_parameters,
)
from envelopes._worker.sharing import Sharing

_LONE_OUTPUT = "output-0"
_IMAGE_BATCH_RANK = 4
_SYMPTOMS_OF_ANOTHER_FORM = (TypeError, AttributeError, ValueError, LookupError, AssertionError)
_DECODING_HINT = (
    "the handler was given the body as bytes, since decode_input_request is false. "
    "If it expects JSON or text to be decoded, set that to true in config.properties"
)


def takes_bare_values(handler: object) -> bool:
    """Whether the rows go straight into `torch.as_tensor`, as they do in BaseHandler's own preprocess."""
    module = sys.modules.get("ts.torch_handler.base_handler")
    return module is not None and all(
        getattr(type(handler), name, None) is getattr(module.BaseHandler, name) for name in ("handle", "preprocess")
    )


def is_vision_handler(handler: object) -> bool:
    module = sys.modules.get("ts.torch_handler.vision_handler")
    return module is not None and isinstance(handler, module.VisionHandler)


class RowCalls(HandlerCalls):
    """A call's payload is its `RowGroup`s; it has none if the dialect made the rows itself."""

    def __init__(self, handle: HandleFunction, model: Model, format_output: FormatOutput, is_vision: bool) -> None:
        super().__init__(model, Sharing(model), format_output)
        self._handle = handle
        self._is_vision = is_vision

    def prepare(self, call: WorkerCall) -> None:
        request, settings = call.request, self._model.settings
        may_share = settings.share_calls is not False and call.verb != EXPLAIN
        if request.parameters:  # for rows that have no place for them
            call.get_request_properties()["parameters"] = detached(dict(request.parameters))
        if request.rows is not None:
            check_instance_cost(request, settings)
            call.payload, call.row_count = (), len(request.rows)
            call.key = InstancesKey(request) if may_share else None
            return
        inputs = for_rows(request.inputs) if self._model.takes.follows_pandas else request.inputs
        groups = call.payload = [row_group(tensor, self._splits(tensor)) for tensor in inputs.values()]
        check_row_cost(groups, request, settings)
        call.row_count = sum(group.size for group in groups)
        call.key = self._key(groups, request) if may_share and call.row_count else None

    async def run(self, calls: Sequence[WorkerCall], batch: Runner) -> Sequence[Any]:
        first, owners = calls[0], [call for call in calls for _ in range(call.row_count)]
        if not owners:
            return [[]]
        rows = [row for call in calls for row in self._rows(call, keep_untouched=len(owners) > 1 or call.is_on_trial)]
        results = _listed(await batch.invoke(partial(self._handle, rows), calls, owners))
        if first.key is not None:
            self.sharing.check_count(len(results), len(owners))
        if len(results) == len(owners):
            remaining = iter(results)
            return [list(islice(remaining, call.row_count)) for call in calls]
        if len(calls) == 1:
            if first.status >= 400 or (results and self._takes_any_count(first)):
                return [results]
            if len(owners) > 1 and batch.may_retry(first):
                return [await self._row_by_row(first, batch)]
        raise _wrong_count(len(results), len(owners))

    def failure(self, call: WorkerCall, error: BaseException, is_shared: bool) -> Reply:
        """A handler that expects other rows than it got fails in its own words, so the reply names the settings."""
        advice = ""
        shapes = [group.tensor.shape for group in call.payload if group.tensor.datatype != "BYTES"]
        if self._model.settings.split is None and any(len(shape) > 1 for shape in shapes):
            if any(group.grid is None for group in call.payload):
                advice = ". If the handler expects a row for each index of axis 0, set envelope.split: true"
            elif not self._model.takes_bare_values:
                advice = ". If the handler expects the whole tensor in one row, set envelope.split: false"
        causes = (error, error.__context__)
        if call.request.rows is not None or any(isinstance(one, _SYMPTOMS_OF_ANOTHER_FORM) for one in causes):
            sent = "each instance" if call.request.rows is not None else "each input"
            advice += f". The handler got {sent} as a row; if it reads the body itself, set envelope.enabled: false"
        return fault_reply(error, call, is_shared, advice and f"{advice} in model-config.yaml")

    def _outputs(self, call: WorkerCall, part: Any) -> Outputs[Tensor]:
        gives, groups = self._model.gives, call.payload
        if call.request.rows is not None and (not gives.specs or gives.is_document or call.verb == EXPLAIN):
            name = gives.name_at(0, _LONE_OUTPUT)
            return Outputs({name: json_tensor(name, part, (len(part),), nan_literals=True)})
        parts: list[tuple[str, Shape | None, Any]]
        if call.request.rows is not None:
            parts = [(_LONE_OUTPUT, (len(part),), part)]
        elif len(part) == call.row_count:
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

    def _takes_any_count(self, call: WorkerCall) -> bool:
        if call.request.rows is not None:
            return self._model.settings.stock or (call.key is None and call.row_count == 1)
        return call.key is None and (
            all(group.size == 1 for group in call.payload) or self._is_bare_vector(call.payload)
        )

    def _rows(self, call: WorkerCall, keep_untouched: bool) -> list[Any]:
        request = call.request
        if request.rows is not None:
            rows = detached(list(request.rows)) if keep_untouched else list(request.rows)
            return rows if self._model.settings.stock else with_parameters(rows, request.parameters)
        if self._model.takes_bare_values:
            return [value for group in call.payload for value in bare_values(group)]
        return [row for group in call.payload for row in full_rows(group, request)]

    async def _row_by_row(self, call: WorkerCall, batch: Runner) -> list[Any]:
        """Serves handlers that read only row 0."""
        call.set_response()
        results = []
        for row in self._rows(call, keep_untouched=call.is_on_trial):
            answered = _listed(await batch.invoke(partial(self._handle, [row]), [call]))
            if call.status >= 400:
                return answered
            if len(answered) != 1:
                raise _wrong_count(len(answered), 1)
            results.append(snapshot(answered[0]))
        return results


class PlainCalls(RowCalls):
    """Calls in no dialect reach the handler, and are answered, as with no envelope. Errors are TorchServe's."""

    may_be_checked = False  # TorchServe itself would have joined them

    def prepare(self, call: WorkerCall) -> None:
        call.payload = call.row
        if self._model.settings.share_calls is not False and call.verb == PREDICT and "describe" not in call.lowered:
            call.key = "plain rows"

    async def run(self, calls: Sequence[WorkerCall], batch: Runner) -> Sequence[Any]:
        rows = [call.payload for call in calls]
        results = await batch.invoke(partial(self._handle, detached(rows) if len(rows) > 1 else rows), calls)
        if calls[0].key is not None and isinstance(results, list):
            self.sharing.check_count(len(results), len(calls))
        return checked_results(results, len(calls))

    def result(self, call: WorkerCall, part: Any) -> Reply:
        return Reply(serialised(part))

    def reply(self, call: WorkerCall, result: Any) -> Reply:
        self.check_reply_size(len(result.body))
        return call.handlers_own(result.body)

    def failure(self, call: WorkerCall, error: BaseException, is_shared: bool) -> Reply:
        if isinstance(error, LimitError):
            return fault_reply(error, call, is_shared)
        if isinstance(error, OutOfTime):
            return torchserve_error(error.status, str(error), "ServiceUnavailableException")
        reply = plain_fault_reply(error, call.name_in_log, is_shared)
        if isinstance(error, _SYMPTOMS_OF_ANOTHER_FORM) and _was_left_undecoded(call):
            logger.warning("Request %s: %s", call.id, _DECODING_HINT)
            if reply.status == 503 and call.dialect != PLAIN:
                return torchserve_error(503, f"Prediction failed; {_DECODING_HINT}")
        return reply


def checked_results(results: Any, count: int) -> list[Any]:
    if not isinstance(results, list):
        raise WrongCount("Invalid model predict output")
    if len(results) != count:
        raise WrongCount("number of batch response mismatched")
    return results


def serialised(result: Any) -> bytes:
    """The bytes that TorchServe would write. Left to it, one unwritable result would fail the whole batch."""
    if isinstance(result, (bytes, bytearray)):
        return bytes(result)
    if is_torch_tensor(result):
        file = io.BytesIO()
        sys.modules["torch"].save(result, file)
        return file.getvalue()
    try:
        return (result if isinstance(result, str) else json.dumps(result, indent=2)).encode()
    except (TypeError, ValueError) as error:
        raise ResultError("Unsupported model output data type.") from error


def _was_left_undecoded(call: WorkerCall) -> bool:
    """Whether TorchServe, by its default, would have given the handler a dict or a `str` in place of bytes."""
    for name, value in call.row.items():
        content_type = call.field_type(name)
        if isinstance(value, (bytes, bytearray)) and decoded(content_type, value) is not value:
            return True
    return False


def _listed(results: Any) -> list[Any]:
    if isinstance(results, (list, tuple)):
        return list(results)
    if is_series(results):
        return list(results.to_numpy()) if holds_numpy_numbers(results) else cells(results)
    if is_array(results) and not isinstance(results, Tensor) and len(results.shape):
        return list(results)
    raise WrongCount(f"the handler returned a {type(results).__name__}, not a list with one result for each row")


def _wrong_count(results: int, rows: int) -> WrongCount:
    hint = "; set envelope.share_calls to false if that is meant" if rows == 1 and results else ""
    return WrongCount(f"the handler returned {results} results for {rows} row{'s' * (rows != 1)}{hint}")
