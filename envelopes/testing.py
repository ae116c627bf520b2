"""Runs a handler behind an envelope in this process, as TorchServe's worker would, with no Java."""

from __future__ import annotations

import asyncio
import io
import json
import shutil
import tempfile
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from contextvars import copy_context
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np
from ts.context import Context
from ts.metrics.metrics_store import MetricsStore

from envelopes._archive import read_archive
from envelopes._client.inputs import input_tensors, request_body
from envelopes._pipelines.local import LocalLink, ModelFolder, Relay, linked
from envelopes._protocols import v2
from envelopes._protocols.call import PROTOCOL_ROUTE
from envelopes._protocols.npy import NPY_MAGIC
from envelopes._protocols.streams import V2_PIECES, read_pieces
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._schema.signature import Signature
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.messages import JSON_HEADERS, Message, Reply
from envelopes._tensors.series import is_frame
from envelopes._tensors.tensor import NO_PARAMETERS, Parameters, Tensor
from envelopes._worker.envelope import Envelope
from envelopes._worker.host import Host, call_of
from envelopes._worker.hosting import host_archive, host_of
from envelopes._worker.wrapping import envelope_class, wrap

__all__ = ["LocalModel", "message"]

_Result = TypeVar("_Result")


def message(body: Any, headers: Mapping[str, str] | None = None, id: str = "") -> Message:
    """A request for `LocalModel`. A `str` is sent as UTF-8, and whatever is neither that nor bytes as JSON."""
    lowered = {name.lower(): value for name, value in (headers or {}).items()}
    if isinstance(body, (bytes, bytearray, str)):
        return Message(body.encode() if isinstance(body, str) else bytes(body), lowered, id)
    return Message(json.dumps(body).encode(), {**JSON_HEADERS, **lowered}, id)


class LocalModel:
    """A loaded handler: a class, an instance or a `handle` function.

    `config` is what model-config.yaml would hold. `serialized_file` names a model file in `model_dir`.
    `models` are a pipeline's parts by name: each a `LocalModel` or a handler.
    """

    _folder: ModelFolder | None = None  # an archive's
    _link: LocalLink | None = None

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
        models: Mapping[str, Any] | None = None,
    ) -> None:
        self._link = _link_to(models)
        config = dict(config or {})
        described = {"modelName": name, "modelVersion": version}
        if serialized_file:
            described["serializedFile"] = serialized_file
        self._batch_size = config.get("batchSize", 1)
        manifest = {"model": described, "archiverVersion": "0.12.0"}
        context = Context(name, fspath(model_dir), manifest, self._batch_size, None, "0.12.0", model_yaml_config=config)
        context.metrics = MetricsStore(None, name)
        handle = wrap(handler, dialect)
        self._run(lambda: handle(None, context))
        self._host = host_of(handle, context)

    @classmethod
    def load(
        cls,
        archive: str | PathLike[str],
        dialect: str | type[Envelope] = "auto",
        *,
        batch_size: int | None = None,
        models: Mapping[str, Any] | None = None,
    ) -> LocalModel:
        """A packed archive, on the CPU. While it loads or answers, its folder is the process's current folder."""
        described, envelope = read_archive(Path(archive)), envelope_class(dialect)
        if described.is_workflow:
            raise ConfigError(f"{archive} is a workflow, which needs a server; load one of its models")
        model = cls.__new__(cls)
        model._link = _link_to(models)
        scratch = tempfile.mkdtemp(prefix="envelopes-")
        weakref.finalize(model, shutil.rmtree, scratch, ignore_errors=True)
        folder = described.unpack(Path(scratch).resolve()).folder
        model._folder = ModelFolder(folder)
        model._batch_size = size = batch_size or described.config.get("batchSize") or 1

        def hosted() -> Host:
            bare = host_archive(folder, described.name, described.handler, gpu_id=None, batch_size=size)
            return host_of(envelope(bare.entry_point).handle, bare.context)

        model._host = model._run(hosted)
        return model

    def infer(self, inputs: Mapping[str, Any], parameters: Parameters = NO_PARAMETERS) -> dict[str, Any]:
        """Sends arrays, torch tensors or strings over v2, and returns arrays. An error is an `AssertionError`."""
        return _arrays(_checked(self.send(self._v2_message(inputs, parameters))))

    def stream(self, inputs: Mapping[str, Any], parameters: Parameters = NO_PARAMETERS) -> Iterator[Any]:
        """As `infer`, with each piece that `predict` yields, when it is asked for. A row handler's chunks are bytes."""
        sent = self._v2_message(inputs, parameters)
        with closing(self._exchange(sent._replace(headers={**sent.headers, "accept": V2_PIECES}))) as replies:
            for reply, is_chunk in replies:
                if is_chunk:
                    is_piece = reply.headers.get("content-type") == V2_PIECES
                    yield _arrays(read_pieces(reply.body)[0]) if is_piece else reply.body
                elif _checked(reply).body and (arrays := _arrays(reply)):
                    yield arrays

    def send(self, body: Any, headers: Mapping[str, str] | None = None) -> Reply:
        """One request: a `Message`, or the arguments of `message`."""
        return self.send_batch([body if isinstance(body, Message) else message(body, headers)])[0]

    def send_batch(self, messages: Sequence[Message]) -> list[Reply]:
        """One TorchServe batch. A reply's body starts with any chunks that were streamed to its caller."""
        if self._folder is None:
            self._host.context.metrics = MetricsStore(None, self._host.context.model_name)  # it only grows
        return self._run(lambda: self._host.ask(messages))

    def assert_same_in_batch(self, requests: Sequence[Message | Mapping[str, Any]], tolerance: float = 1e-5) -> None:
        """Fails unless each request gets the same answer in one batch as alone.

        A request is a `Message`, or inputs as `infer` takes them. Floats may differ by `tolerance`, both relative and
        absolute, since a batched kernel sums in another order.
        """
        if len(requests) > self._batch_size:
            wanted = f"batch_size={len(requests)}" if self._folder else f"config={{'batchSize': {len(requests)}}}"
            raise ValueError(f"{len(requests)} requests need {wanted} to be one batch")
        messages = [one if isinstance(one, Message) else self._v2_message(one, NO_PARAMETERS) for one in requests]
        messages = [one._replace(id=one.id or f"request-{index}") for index, one in enumerate(messages)]
        for index, (one, batched) in enumerate(zip(messages, self._send_unchecked(messages))):
            alone, together = _content(self.send(one)), _content(batched)
            if not _is_close(alone, together, tolerance):
                raise AssertionError(
                    f"request {index} is answered {alone!r:.600} alone, but {together!r:.600} in the batch"
                )

    def _exchange(self, sent: Message) -> Generator[tuple[Reply, bool], None, None]:
        """Each chunk when it is asked for, and then the reply; with whether it is a chunk."""
        call = call_of(sent)
        call.route = PROTOCOL_ROUTE
        relay = Relay(self._host, call)
        try:
            while (chunk := self._run(relay.next_chunk)) is not None:
                yield chunk, True
        finally:
            self._run(relay.close)
        yield call.reply or Reply(b"no reply", status=500), False

    def _v2_message(self, inputs: Any, parameters: Parameters) -> Message:
        takes = self._host.batcher.model.takes if self._host.batcher else Signature()
        if takes.follows_pandas or is_frame(inputs):
            return Message(*request_body(input_tensors(inputs, takes), True, None, parameters, ()))
        tensors = [Tensor(name, data) for name, data in inputs.items()]
        # Text goes as JSON, which is how a row handler comes to see a `str`.
        is_text = any(_starts_with_text(data) for data in inputs.values())
        parameters = {**parameters, "binary_data_output": True}
        return Message(*v2.write_request(tensors, binary=not is_text, parameters=parameters))

    def _send_unchecked(self, messages: Sequence[Message]) -> list[Reply]:
        """A worker's own check of its first shared calls would hide the fault that the caller is looking for."""
        if self._host.batcher is None:
            return self.send_batch(messages)
        sharing = self._host.batcher.handler.sharing
        was_checked, sharing.is_checked = sharing.is_checked, False
        try:
            return self.send_batch(messages)
        finally:
            sharing.is_checked = was_checked

    def _run(self, action: Callable[[], _Result]) -> _Result:
        with self._folder.entered() if self._folder else nullcontext(), linked(self._link):
            if asyncio._get_running_loop() is None:
                return action()
            # As in a notebook. An async handler needs a loop of its own, which cannot run inside that one.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(copy_context().run, action).result()


class _Content(NamedTuple):
    status: int
    body: Any


def _link_to(models: Mapping[str, Any] | None) -> LocalLink | None:
    """Without one of its own, a part that is a pipeline calls the models that its caller was given."""
    if models is None:
        return None
    loaded = dict(models)

    def find(name: str, version: str) -> LocalModel | None:
        if name in loaded and not isinstance(loaded[name], LocalModel):
            loaded[name] = LocalModel(loaded[name], name=name, version=version or "1.0")
        return loaded.get(name)

    return LocalLink(find, "it is not in LocalModel's models")


def _starts_with_text(data: Any) -> bool:
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return isinstance(data, str) or (isinstance(data, np.ndarray) and data.dtype.kind == "U")


def _checked(reply: Reply) -> Reply:
    if reply.status != 200:
        raise AssertionError(f"the model answered {reply.status}: {reply.body.decode(errors='replace')}")
    return reply


def _arrays(response: Reply | Message) -> dict[str, Any]:
    outputs = v2.read_response(Message(bytearray(response.body), response.headers)).outputs
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def _content(reply: Reply) -> _Content:
    if JSON_LENGTH_HEADER in reply.headers:
        return _Content(reply.status, {name: [str(array.dtype), array] for name, array in _arrays(reply).items()})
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
