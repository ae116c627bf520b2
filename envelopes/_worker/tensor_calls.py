"""Calls to a tensor handler, with requests joined on axis 0."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Callable

import numpy as np

from envelopes._core.datatypes import DTYPES
from envelopes._core.errors import RequestError, ResultError, quote
from envelopes._core.json_reader import detached
from envelopes._core.messages import Request
from envelopes._core.results import columns_if_table, json_tensor, output_name, result_tensor
from envelopes._core.tensor import NO_PARAMETERS, Outputs, Tensor, is_array, trusted_tensor
from envelopes._dialects.model import Model
from envelopes._dialects.notes import NOTES
from envelopes._worker.calls import Invoke, Job, WrongCount
from envelopes._worker.exchange import Exchange
from envelopes._worker.replies import DialectCalls, FormatOutput

# Takes the inputs, the parameters, whether to explain, and the context.
Predict = Callable[[dict[str, Any], dict[str, Any], bool, Any], Any]


class TensorCalls(DialectCalls):
    def __init__(self, predict: Predict, model: Model, format_output: FormatOutput) -> None:
        super().__init__(model, format_output)
        self._predict = predict
        is_axis_free = all(spec.shape[:1] == (-1,) for spec in (*model.takes.specs, *model.gives.specs))
        self._may_join = model.batch_size > 1 and model.settings.share_calls and is_axis_free

    def job(self, exchange: Exchange, request: Request) -> Job:
        if request.rows is not None:
            raise RequestError("the model takes tensors, and the request has none")
        length, key = _length_and_key(request) if self._may_join and not exchange.is_explain else (1, None)
        return Job(self, exchange, request, None, length, key)

    async def run(self, jobs: Sequence[Job], invoke: Invoke, may_retry: Callable[[], bool]) -> Sequence[Any]:
        request = jobs[0].request
        if len(jobs) == 1:
            inputs = {name: _usable(tensor) for name, tensor in request.inputs.items()}
        else:
            inputs = {name: _joined([job.request.inputs[name].numpy() for job in jobs]) for name in request.inputs}
        parameters = detached(dict(request.parameters)) if request.parameters else {}
        predict = partial(self._predict, inputs, parameters, jobs[0].exchange.is_explain)
        result = await invoke(predict, [job.exchange for job in jobs])
        values = self._by_name(result if type(result) is dict else columns_if_table(result))
        if len(jobs) == 1:
            return [values]
        ends = list(accumulate([job.size for job in jobs]))
        if self._is_ambiguous(result, values, ends[-1]) and may_retry():
            raise WrongCount("the result may hold an item for each row, or one for each output")
        parts: list[Outputs[Any]] = [Outputs({}, values.parameters) for _ in jobs]
        for name, value in values.items():
            for part, piece in zip(parts, _sliced(name, value, ends)):
                part[name] = piece
        return parts

    def outputs(self, job: Job, part: Any) -> Outputs[Tensor]:
        is_document = self._model.gives.is_document
        if not NOTES.isdisjoint(part):
            part = Outputs({name: value for name, value in part.items() if name not in NOTES}, part.parameters)
        for name, value in part.items():
            if type(value) is not Tensor or value.name != name:
                is_json = is_document and not is_array(value)
                part[name] = json_tensor(name, [value], (1,)) if is_json else result_tensor(name, value)
        return part  # type: ignore[no-any-return]

    def _is_ambiguous(self, result: Any, values: Outputs[Any], rows: int) -> bool:
        """Whether a sequence is as long as the call by chance, so that cutting it would mix the callers' data."""
        if type(result) is tuple and len(result) == len(values) == rows != len(self._model.gives.specs):
            return len({getattr(item, "shape", None) for item in result}) == 1
        sequences = [value for value in values.values() if isinstance(value, (list, tuple)) and len(value) == rows]
        return any(all(getattr(item, "shape", ())[:1] == (rows,) for item in value) for value in sequences)

    def _by_name(self, result: Any) -> Outputs[Any]:
        gives = self._model.gives
        if isinstance(result, Outputs):
            return Outputs({output_name(key): value for key, value in result.items()}, _checked(result.parameters))
        if (type(result) is dict or isinstance(result, Mapping)) and self._names_outputs(result):
            return Outputs({key if type(key) is str else output_name(key): value for key, value in result.items()})
        is_several = (
            isinstance(result, tuple) and result and (len(result) == len(gives.specs) > 1 or all(map(is_array, result)))
        )
        values = result if is_several else (result,)
        fields = getattr(result, "_fields", None) if is_several and not gives.specs else None
        names = fields or [gives.name_at(position, f"output-{position}") for position in range(len(values))]
        return Outputs({value.name if type(value) is Tensor else name: value for name, value in zip(names, values)})

    def _names_outputs(self, result: Mapping[Any, Any]) -> bool:
        """Whether a dict holds outputs by name, rather than being one JSON value such as a classifier's scores."""
        gives = self._model.gives
        if gives.is_document or not result:
            return False
        for value in result.values():
            if type(value) is np.ndarray or isinstance(value, (list, tuple)) or is_array(value):
                return True
        return result.keys() <= gives.by_name.keys() or all(isinstance(value, np.generic) for value in result.values())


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
    return (1, None) if may_be_one_sample else (length, tuple(key))


def _usable(tensor: Tensor) -> Any:
    if tensor.datatype not in DTYPES:
        return tensor  # an array would lose its shape
    array = tensor.numpy()
    return array if array.flags.carray else np.array(array, order="C")


def _joined(arrays: list[Any]) -> Any:
    return np.ascontiguousarray(np.concatenate(arrays))


def _sliced(name: str, value: Any, ends: list[int]) -> list[Any]:
    """Lists are cut before they are converted, so that no caller's datatype depends on another's values."""
    bounds = zip([0, *ends], ends)
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        if len(value) == ends[-1]:
            return [value[start:end] for start, end in bounds]
    elif is_array(value):
        tensor = result_tensor(name, value)
        if tensor.shape[:1] == (ends[-1],) and tensor.datatype in DTYPES:
            array, datatype, parameters = tensor.numpy(), tensor.datatype, tensor.parameters
            return [trusted_tensor(name, array[start:end], datatype, parameters) for start, end in bounds]
    raise WrongCount(f"output {quote(name)} does not have one row for each of the {ends[-1]} rows of the call")


def _checked(parameters: Mapping[str, Any]) -> Any:
    if not parameters:
        return NO_PARAMETERS
    checked = {key: value.item() if isinstance(value, np.generic) else value for key, value in parameters.items()}
    for key, value in checked.items():
        if not isinstance(key, str) or not isinstance(value, (bool, int, float, str)):
            raise ResultError(f"response parameter {quote(key)} must be a boolean, a number or a string")
    return checked
