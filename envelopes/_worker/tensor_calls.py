"""Calls to a tensor handler, with requests joined on axis 0."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import numpy as np

from envelopes._protocols.model import Model
from envelopes._tensors.datatypes import DTYPES
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor
from envelopes._worker import shortcut
from envelopes._worker.calls import Caller, Job, NotShareable, Sharing, WrongCount
from envelopes._worker.exchange import Exchange
from envelopes._worker.predictor import Predictor
from envelopes._worker.replies import DialectCalls, FormatOutput, check_reply_size
from envelopes._worker.streaming import StreamEnd, drain, receiver_for
from envelopes._worker.tensor_results import as_tensors, by_name, cut, is_ambiguous, why_not_by_rows

_MAX_STREAMING_KEYS = 1024


class TensorCalls(DialectCalls):
    """A job's payload is its arrays by name. Its size is their length, or 1 if they have none in common."""

    def __init__(self, predictor: Predictor, model: Model, format_output: FormatOutput) -> None:
        super().__init__(model, format_output)
        self._predictor = predictor
        self._streaming_keys: set[Hashable] = set()  # of jobs that were streamed; a handler may stream only for some
        is_axis_free = all(spec.shape[:1] == (-1,) for spec in (*model.takes.specs, *model.gives.specs))
        self.sharing = Sharing(model.batch_size > 1 and model.settings.share_calls and is_axis_free, model.name)

    def job(self, exchange: Exchange, request: Request) -> Job:
        if request.rows is not None:
            raise RequestError("the model takes tensors, and the request has none")
        # An opaque tensor stays one, since an array would lose its shape.
        arrays = {name: one.numpy() if one.datatype in DTYPES else one for name, one in request.inputs.items()}
        for name, tensor in request.inputs.items():
            if tensor.parameters and tensor.parameters.keys() != {"content_type"}:
                self._predictor.unread_parameters.log(
                    (key for key in tensor.parameters if key != "content_type"),
                    f"it is on input {quote(name)}, not on the request",
                )
        length, key = _length_and_key(request)
        return Job(self, exchange, request, arrays, length, None if exchange.is_explain else key)

    async def run(self, jobs: Sequence[Job], caller: Caller) -> Sequence[Any]:
        if len(jobs) > 1 and jobs[0].key in self._streaming_keys:
            raise NotShareable
        result = await caller.invoke(partial(self._predict, jobs, caller), [job.exchange for job in jobs])
        if type(result) is StreamEnd:
            return [result]
        gives, is_shared = self._model.gives, len(jobs) > 1
        values = by_name(result, gives)
        ends = list(accumulate([job.size for job in jobs]))
        obstacle = why_not_by_rows(values, ends[-1])
        if obstacle:
            # A refusal's text is no output. And without a key, axis 0 of the inputs may not be the batch.
            if jobs[0].key is not None and all(job.exchange.status < 400 for job in jobs):
                self.sharing.stop(obstacle)
            if is_shared:
                raise WrongCount(obstacle)
            return [values]
        if is_shared and (not self.sharing.is_on or is_ambiguous(result, values, ends[-1], gives)):
            if caller.may_retry():
                raise WrongCount("the result may have the length of the call by chance")
        return shortcut.replies(jobs, values, self._model) or (cut(values, ends) if is_shared else [values])

    def finish(self, job: Job, part: Any) -> None:
        if type(part) is bytes:
            check_reply_size(part, self._model)
            job.exchange.answer_with_json(part)
        elif type(part) is Reply:
            check_reply_size(part.body, self._model)
            job.exchange.answer(part)
        elif type(part) is StreamEnd:
            job.exchange.answer(part.reply)
        else:
            super().finish(shortcut.in_full(job), part)

    def outputs(self, job: Job, part: Any) -> Outputs[Tensor]:
        return as_tensors(part, self._model.gives)

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply:
        return super().failure(shortcut.in_full(job), error, is_shared)

    def _predict(self, jobs: Sequence[Job], caller: Caller, context: Any) -> Any:
        first = jobs[0]
        if len(jobs) == 1:
            inputs = {name: _usable(array) for name, array in first.payload.items()}
        else:
            inputs = {name: _usable(np.concatenate([job.payload[name] for job in jobs])) for name in first.payload}
        parameters = detached(dict(first.request.parameters)) if first.request.parameters else {}
        is_explain = first.key is None and first.exchange.is_explain
        result = self._predictor.call("explain" if is_explain else "predict", inputs, parameters, context)
        return result if type(result) is dict else self._settled(result, jobs, caller, context)

    def _settled(self, result: Any, jobs: Sequence[Job], caller: Caller, context: Any) -> Any:
        """`result`, or if that is a generator, what comes of running it. Either may have to be awaited."""
        if not isinstance(result, (GeneratorType, AsyncGeneratorType)):
            return self._awaited(result, jobs, caller, context) if inspect.isawaitable(result) else result
        if len(self._streaming_keys) == _MAX_STREAMING_KEYS:
            self._streaming_keys.clear()
        self._streaming_keys.add(jobs[0].key)
        if len(jobs) > 1:
            raise NotShareable
        job = shortcut.in_full(jobs[0])
        receiver = receiver_for(job, self.stream_of(job), self._model, caller, context)
        return drain(result, receiver)

    async def _awaited(self, result: Awaitable[Any], jobs: Sequence[Job], caller: Caller, context: Any) -> Any:
        settled = self._settled(await result, jobs, caller, context)
        return await settled if inspect.isawaitable(settled) else settled


def _length_and_key(request: Request) -> tuple[int, Hashable | None]:
    # repr tells 1 from 1.0 and True, which compare equal.
    key: list[Any] = [repr(sorted(request.parameters.items())) if request.parameters else ""]
    length = 0
    may_be_one_sample = True
    for name, tensor in request.inputs.items():
        shape, datatype = tensor.shape, tensor.datatype
        if not shape or not shape[0] or (length and shape[0] != length) or datatype not in DTYPES:
            return 1, None
        length = shape[0]
        if len(shape) > 1 or datatype == "BYTES":
            may_be_one_sample = False
        key += (name, datatype, shape[1:])
    return length or 1, None if may_be_one_sample else tuple(key)


def _usable(array: Any) -> Any:
    return array if isinstance(array, Tensor) or array.flags.carray else np.array(array, order="C")
