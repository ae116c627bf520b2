"""Runs a handler behind an envelope in this process, as TorchServe's worker would, with no Java."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
from ts.context import Context
from ts.metrics.metrics_store import MetricsStore

from envelopes._codecs import v2
from envelopes._codecs.npy import NPY_MAGIC
from envelopes._codecs.v2_framing import JSON_LENGTH_HEADER
from envelopes._core.messages import JSON_HEADERS, Message, Reply
from envelopes._core.tensor import NO_PARAMETERS, Parameters, Tensor
from envelopes._worker.envelope import Envelope
from envelopes._worker.hosting import host_of
from envelopes._worker.wrapping import wrap

__all__ = ["LocalModel", "message"]


def message(body: Any, headers: Mapping[str, str] | None = None, id: str = "") -> Message:
    """A request for `LocalModel`. A `str` is sent as UTF-8, and whatever is neither that nor bytes as JSON."""
    lowered = {name.lower(): value for name, value in (headers or {}).items()}
    if isinstance(body, (bytes, bytearray, str)):
        return Message(body.encode() if isinstance(body, str) else bytes(body), lowered, id)
    return Message(json.dumps(body).encode(), {**JSON_HEADERS, **lowered}, id)


class LocalModel:
    """A loaded handler: a class, an instance or a `handle` function.

    `config` is what model-config.yaml would hold. `serialized_file` names a model file in `model_dir`.
    """

    def __init__(
        self,
        handler: Any,
        dialect: str | type[Envelope] = "auto",
        *,
        config: Mapping[str, Any] | None = None,
        name: str = "model",
        version: str = "1.0",
        model_dir: str | PathLike[str] = ".",
        serialized_file: str | None = None,
    ) -> None:
        config = dict(config or {})
        described = {"modelName": name, "modelVersion": version}
        if serialized_file:
            described["serializedFile"] = serialized_file
        self._batch_size = config.get("batchSize", 1)
        manifest = {"model": described, "archiverVersion": "0.12.0"}
        context = Context(name, fspath(model_dir), manifest, self._batch_size, None, "0.12.0", model_yaml_config=config)
        context.metrics = MetricsStore(None, name)
        handle = wrap(handler, dialect)
        handle(None, context)
        self._host = host_of(handle, context)

    def infer(self, inputs: Mapping[str, Any], parameters: Parameters = NO_PARAMETERS) -> dict[str, Any]:
        """Sends arrays, torch tensors or strings over v2, and returns arrays. An error is an `AssertionError`."""
        reply = self.send(_v2_message(inputs, parameters))
        if reply.status != 200:
            raise AssertionError(f"the model answered {reply.status}: {reply.body.decode(errors='replace')}")
        return {name: tensor.numpy() for name, tensor in _v2_outputs(reply).items()}

    def send(self, body: Any, headers: Mapping[str, str] | None = None) -> Reply:
        """One request: a `Message`, or the arguments of `message`."""
        return self.send_batch([body if isinstance(body, Message) else message(body, headers)])[0]

    def send_batch(self, messages: Sequence[Message]) -> list[Reply]:
        """One TorchServe batch. A reply's body starts with any chunks that were streamed to its caller."""
        self._host.context.metrics = MetricsStore(None, self._host.context.model_name)  # it only grows
        return self._host.ask(messages)

    def assert_same_in_batch(self, requests: Sequence[Message | Mapping[str, Any]], tolerance: float = 1e-5) -> None:
        """Fails unless each request gets the same answer in one batch as alone.

        A request is a `Message`, or inputs as `infer` takes them. Floats may differ by `tolerance`, both relative and
        absolute, since a batched kernel sums in another order.
        """
        if len(requests) > self._batch_size:
            raise ValueError(f"{len(requests)} requests need config={{'batchSize': {len(requests)}}} to be one batch")
        messages = [one if isinstance(one, Message) else _v2_message(one, NO_PARAMETERS) for one in requests]
        messages = [one._replace(id=one.id or f"request-{index}") for index, one in enumerate(messages)]
        for index, (one, batched) in enumerate(zip(messages, self.send_batch(messages))):
            alone, together = _content(self.send(one)), _content(batched)
            if not _is_close(alone, together, tolerance):
                raise AssertionError(
                    f"request {index} is answered {alone!r:.600} alone, but {together!r:.600} in the batch"
                )


class _Content(NamedTuple):
    status: int
    body: Any


def _v2_message(inputs: Mapping[str, Any], parameters: Parameters) -> Message:
    tensors = [Tensor(name, data) for name, data in inputs.items()]
    # Text goes as JSON, which is how a row handler comes to see a `str`.
    is_text = any(_starts_with_text(data) for data in inputs.values())
    body, headers = v2.write_request(tensors, binary=not is_text, parameters={**parameters, "binary_data_output": True})
    return Message(body, headers)


def _starts_with_text(data: Any) -> bool:
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return isinstance(data, str) or (isinstance(data, np.ndarray) and data.dtype.kind == "U")


def _v2_outputs(reply: Reply) -> Mapping[str, Tensor]:
    return v2.read_response(Message(bytearray(reply.body), reply.headers)).outputs


def _content(reply: Reply) -> _Content:
    if JSON_LENGTH_HEADER in reply.headers:
        return _Content(reply.status, {name: [one.datatype, one.numpy()] for name, one in _v2_outputs(reply).items()})
    if reply.body.startswith(NPY_MAGIC):
        return _Content(reply.status, np.load(io.BytesIO(reply.body), allow_pickle=False))
    return _Content(reply.status, reply.body)


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and _is_close(first.ravel().tolist(), second.ravel().tolist(), tolerance)
    if isinstance(first, dict):
        return list(first) == list(second) and _is_close(list(first.values()), list(second.values()), tolerance)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(_is_close(a, b, tolerance) for a, b in zip(first, second))
    if first == second:
        return True
    if isinstance(first, float):
        return bool(np.isclose(first, second, tolerance, tolerance, equal_nan=True))
    try:  # JSON text, whose numbers may differ in their last digits
        return isinstance(first, (bytes, str)) and _is_close(json.loads(first), json.loads(second), tolerance)
    except ValueError:
        return False
