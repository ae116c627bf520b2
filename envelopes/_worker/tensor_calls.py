"""Calls to a tensor handler, which are joined on axis 0."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Callable

import numpy as np

from envelopes._protocols import detect
from envelopes._protocols.call import EXPLAIN
from envelopes._protocols.layouts import form_of
from envelopes._protocols.model import Model
from envelopes._schema import columns
from envelopes._tensors.datatypes import DTYPES
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Reply, Request, check_parameter_names
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker.call import WorkerCall
from envelopes._worker.handler_calls import FormatOutput, HandlerCalls, NotShareable, Runner, WrongCount
from envelopes._worker.sharing import Sharing
from envelopes._worker.streams import drain, receiver_for
from envelopes._worker.tensor_results import as_arrays, as_tensors, by_name, cut, is_ambiguous, why_not_by_rows

_MAX_STREAMING_KEYS = 1024


class TensorCalls(HandlerCalls):
    """A call's payload is its arrays by name. Its count of rows is their length, or 1 if they have none in common.

    The handler is driven from outside, so that none of our private names is on a user's class.
    """

    may_be_cancelled = True

    def __init__(self, handler: Any, model: Model, format_output: FormatOutput) -> None:
        is_axis_free = all(spec.shape[:1] == (-1,) for spec in (*model.takes.specs, *model.gives.specs))
        is_vouched_for = getattr(handler, "_rows_are_independent", False) is True
        super().__init__(model, Sharing(model, model.batch_size > 1 and is_axis_free, is_vouched_for), format_output)
        self._handler = handler
        self._follows_pandas, self._takes_frame = model.takes.follows_pandas, columns.takes_data_frame(handler.predict)
        self._explain_takes_parameters = takes_parameters(handler.explain)
        self._streaming_keys: set[Hashable] = set()  # of calls that were streamed; a handler may stream only for some

    def prepare(self, call: WorkerCall) -> None:
        request = call.request
        if request.rows is not None:
            raise RequestError("the model takes tensors, and the request has none")
        arrays: dict[str, Any] = {}
        key: tuple[Any, ...] = ()
        length, may_join, may_be_one_sample = 0, call.verb != EXPLAIN, not self._follows_pandas
        for name, tensor in request.inputs.items():
            shape, datatype = tensor.shape, tensor.datatype
            if tensor.parameters and call.request is request:
                call.request = _with_inputs_parameters(request, self._model.takes_parameters)
            # An opaque tensor stays one, since an array would lose its shape.
            arrays[name] = tensor.numpy() if datatype in DTYPES else tensor
            if not shape or not shape[0] or (length and shape[0] != length) or datatype not in DTYPES:
                length = -1
                continue
            length = shape[0]
            if len(shape) > 1 or datatype == "BYTES":
                may_be_one_sample = False
            key += (name, datatype, shape[1:])
        if parameters := call.request.parameters:
            if self._model.takes_parameters:
                key += (repr(sorted(parameters.items())),)  # repr tells 1 from 1.0 and True, which compare equal
            elif may_join:  # the default `explain` takes parameters, as may one of the handler's own
                check_parameter_names(parameters)
        if self._model.takes.optional and len(arrays) > len(self._model.takes.specs):
            may_join = False  # nothing says that such an input has a row for each row
        call.payload, call.row_count = arrays, length if length > 0 else 1
        call.key = key if may_join and length > 0 and not may_be_one_sample else None

    async def run(self, calls: Sequence[WorkerCall], batch: Runner) -> Sequence[Any]:
        first, is_shared = calls[0], len(calls) > 1
        if is_shared and first.key in self._streaming_keys:
            raise NotShareable
        result = await batch.invoke(partial(self._predict, calls, batch), calls)
        if type(result) is Reply:  # a stream's end
            return [result]
        gives = self._model.gives
        values = by_name(result, gives)
        ends = list(accumulate([call.row_count for call in calls]))
        obstacle = why_not_by_rows(values, ends[-1])
        if obstacle:
            # A refusal's text is no output. And without a key, axis 0 of the inputs may not be the batch.
            if first.key is not None and all(call.status < 400 for call in calls):
                self.sharing.stop(obstacle)
            if is_shared:
                raise WrongCount(obstacle)
        if not is_shared:
            return [(values, first.layout and form_of(as_arrays(values), False), None)]
        if (not self.sharing.is_on or is_ambiguous(result, values, ends[-1], gives)) and batch.may_retry(first):
            raise WrongCount("the result may have the length of the call by chance")
        form = form_of(as_arrays(values), True)
        return [(values, form, rows) for rows in map(slice, [0, *ends], ends)]

    def answer(self, call: WorkerCall, part: Any) -> Reply:
        layout = call.layout
        if layout is None or type(part) is Reply or not part[1] or call._status_code != 200 or part[0].parameters:
            return super().answer(call, part)
        values, form, rows = part
        if writer := layout.writers.get(form):
            write, names = writer
            reply = write(call.reply_id, [values[name][rows] if rows else values[name] for name in names])
            if len(reply.body) > self._reply_limit:
                self.check_reply_size(len(reply.body))
            return call.outgoing(reply) if call._response_header else reply
        arrays = {name: array[rows] if rows else array for name, array in values.items()}
        reply = self.written(call, self.result(call, part))
        if form not in layout.writers:
            layout.learn_reply(form, arrays, call.reply_id, reply, self._model)
        return call.outgoing(reply)

    def result(self, call: WorkerCall, part: Any) -> Outputs[Tensor] | Reply:
        """`part` is a stream's end, or a run's outputs, their form for a layout, and this call's rows if it shared."""
        return super().result(call, part if type(part) is Reply else cut(part[0], part[2]) if part[2] else part[0])

    def describe(self, rows: Any, context: Any) -> list[Any]:
        return [self._handler.describe_handle()]

    def _outputs(self, call: WorkerCall, part: Any) -> Outputs[Tensor]:
        for name in part if self._follows_pandas else ():
            if (datatype := self._model.gives.datatype_of(name)) in (None, "BYTES"):
                part[name] = columns.without_gaps(part[name], datatype)
        return as_tensors(part, self._model.gives)

    def _predict(self, calls: Sequence[WorkerCall], batch: Runner, context: Any) -> Any:
        first, handler = calls[0], self._handler
        if len(calls) == 1:
            inputs = {name: _usable(array, first.is_on_trial) for name, array in first.payload.items()}
        else:
            inputs = {name: _usable(np.concatenate([call.payload[name] for call in calls])) for name in first.payload}
        if self._follows_pandas:
            texts = [name for name, array in inputs.items() if array.dtype == object]
            inputs = columns.pandas_values(inputs, self._model.takes)
            inputs = columns.data_frame(inputs, texts) if self._takes_frame else inputs
        handler.context = context
        if first.verb == EXPLAIN:
            method, wants_parameters = handler.explain, self._explain_takes_parameters
        else:
            method, wants_parameters = handler.predict, self._model.takes_parameters
        result = method(inputs, detached(dict(first.request.parameters))) if wants_parameters else method(inputs)
        return result if type(result) is dict else self._settled(result, calls, batch)

    def _settled(self, result: Any, calls: Sequence[WorkerCall], batch: Runner) -> Any:
        """`result`, or if that is a generator, what comes of running it. Either may have to be awaited."""
        if not isinstance(result, (GeneratorType, AsyncGeneratorType)):
            return self._awaited(result, calls, batch) if inspect.isawaitable(result) else result
        if len(self._streaming_keys) == _MAX_STREAMING_KEYS:
            self._streaming_keys.clear()
        self._streaming_keys.add(calls[0].key)
        if len(calls) > 1:
            raise NotShareable
        stream = detect.stream(calls[0].request, self._format_output)
        return drain(result, receiver_for(calls[0], stream, self._model, batch.frontend))

    async def _awaited(self, result: Awaitable[Any], calls: Sequence[WorkerCall], batch: Runner) -> Any:
        settled = self._settled(await result, calls, batch)
        return await settled if inspect.isawaitable(settled) else settled


def takes_parameters(method: Callable[..., Any]) -> bool:
    """A second argument with a default and another name, as in `predict(self, inputs, scale=2)`, is not for them."""
    for position, argument in enumerate(inspect.signature(method).parameters.values()):
        if argument.kind is argument.VAR_POSITIONAL:
            return True
        if position == 1 and argument.kind < argument.VAR_POSITIONAL:
            return argument.default is argument.empty or argument.name.startswith("param")
    return False


def _with_inputs_parameters(request: Request, must_agree: bool) -> Request:
    """The request's parameters, overlaid by its inputs', as a row handler gets them."""
    theirs: dict[str, Any] = {}
    for tensor in request.inputs.values():
        for name, value in tensor.parameters.items():
            if name != "content_type" and theirs.setdefault(name, value) != value and must_agree:
                raise RequestError(f"inputs give parameter {quote(name)} different values, and the model takes one")
    return request._replace(parameters={**request.parameters, **theirs})


def _usable(array: Any, must_copy: bool = False) -> Any:
    is_fit = isinstance(array, Tensor) or (array.flags.carray and not must_copy)
    return array if is_fit else np.array(array, order="C")
