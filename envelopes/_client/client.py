"""`Client`, for any server of KServe v2 over HTTP, and for a TorchServe with no gateway in front of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from envelopes._client.errors import ClientError
from envelopes._client.inputs import input_tensor, is_untyped, request_body
from envelopes._client.transport import Transport, checked, document_of, path_of
from envelopes._codecs import v2
from envelopes._codecs.json_tensors import lone_input_name
from envelopes._core.datatypes import Array
from envelopes._core.errors import RequestError
from envelopes._core.messages import EMPTY, JSON_HEADERS, Message
from envelopes._core.tensor import NO_PARAMETERS, Outputs, Parameters, Tensor
from envelopes._dialects.auto import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._schema.schema import Schema
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec

_BINARY_EXTENSION = "binary_tensor_data"
_NO_SUCH_ROUTE = (404, 405, 501)


class _Server(NamedTuple):
    takes_binary: bool
    is_plain_torchserve: bool


class Client:
    """`timeout` is in seconds, for the connection and for each wait on the answer. `headers` go with every request.

    Tensors travel in binary where the server has that extension; `binary` overrides what the server says.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float | None = 60,
        headers: Mapping[str, str] | None = None,
        binary: bool | None = None,
    ) -> None:
        self._transport = Transport(url, timeout, headers or EMPTY)
        self._binary = binary

    def infer(
        self,
        model: str,
        inputs: Any,
        *,
        version: str | int | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str | None = None,
    ) -> Outputs[Array]:
        """Returns arrays by name, with the response's `parameters` as an attribute. BYTES are arrays of `bytes`.

        `inputs` maps names to arrays, torch tensors, strings, bytes or lists. A model's only input needs no name.
        """
        wanted = [outputs] if isinstance(outputs, str) else outputs or ()
        tensors = self._tensors(model, version, inputs)
        answer = self._infer(model, version, tensors, parameters or NO_PARAMETERS, wanted, request_id)
        return Outputs({name: tensor.numpy() for name, tensor in answer.items()}, answer.parameters)

    def is_live(self) -> bool:
        """Whether the server answers. False, rather than an error, if it cannot be reached."""
        try:
            # TorchServe has answered by now, and its ping is about its workers.
            if self._server.is_plain_torchserve:
                return self._transport.send("/ping") is not None
            return self._is_healthy("/v2/health/live")
        except ClientError as error:
            return _false_unless_refused(error)

    def is_ready(self, model: str | None = None, version: str | int | None = None) -> bool:
        """Whether the server, or one model on it, can serve. False if the server cannot be reached."""
        try:
            if not self._server.is_plain_torchserve:
                return self._is_healthy("/v2/health/ready" if model is None else _v2_path(model, version) + "/ready")
            if model is None:
                return self._is_healthy("/ping")
            self.metadata(model, version)
            return True
        except ClientError as error:
            return _false_unless_refused(error)

    def metadata(self, model: str | None = None, version: str | int | None = None) -> dict[str, Any]:
        """The v2 metadata of a model, or of the server."""
        if not self._server.is_plain_torchserve:
            return dict(self._json("/v2" if model is None else _v2_path(model, version), dict))
        if model is None:
            return {"name": "torchserve", "version": "", "extensions": [_BINARY_EXTENSION]}
        query = {**JSON_HEADERS, "describe": "True", DIALECT_HEADER: SCHEMA_QUERY}
        response = checked(self._transport.send(_predictions_path(model, version), b"{}", query))
        if response.headers.get(DIALECT_HEADER) != SCHEMA_QUERY:
            raise ClientError(response.status_code, f"{model!r} runs behind no envelope, so it has no metadata")
        return Schema.from_json(response.content).v2_metadata(model, [] if version is None else [str(version)])

    def models(self) -> list[str]:
        """The names of the server's models."""
        if self._server.is_plain_torchserve:
            raise ClientError(404, "TorchServe does not list its models on the inference port")
        try:
            entries = self._json("/v2/repository/index", list, b"{}")  # Triton and MLServer
        except ClientError as error:
            if error.status not in _NO_SUCH_ROUTE:
                raise
            return sorted(map(str, self._json("/v2/models", dict).get("models") or ()))  # KServe and the gateway
        return sorted({str(entry["name"]) for entry in entries if isinstance(entry, dict) and "name" in entry})

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._transport.url!r})"

    @cached_property
    def _server(self) -> _Server:
        """Asked once. A failure is not remembered, so a client may be made before its server starts."""
        response = self._transport.send("/v2")
        document = document_of(response)
        found = document if isinstance(document, dict) else {}
        if found.keys() == {"code", "type", "message"} or found.get("name") == "Torchserve":
            return _Server(takes_binary=True, is_plain_torchserve=True)
        if response.status_code not in _NO_SUCH_ROUTE:
            checked(response)
        return _Server(_BINARY_EXTENSION in (found.get("extensions") or ()), is_plain_torchserve=False)

    def _takes(self, model: str, version: str | int | None) -> Signature:
        """The inputs that the model declares. If it will not say, the inference call brings the better error."""
        try:
            entries = self.metadata(model, version).get("inputs") or ()
        except ClientError as error:
            if error.status is None:
                raise
            return Signature()
        return Signature(tuple(TensorSpec(one["name"], one["datatype"], tuple(one["shape"])) for one in entries))

    def _tensors(self, model: str, version: str | int | None, inputs: Any) -> list[Tensor]:
        is_named = isinstance(inputs, Mapping) or hasattr(inputs, "columns")  # a DataFrame is its columns
        needs_metadata = not is_named or any(is_untyped(value) for _, value in inputs.items())
        takes = self._takes(model, version) if needs_metadata else Signature()
        named = inputs.items() if is_named else [(lone_input_name(takes), inputs)]
        return [input_tensor(str(name), value, takes.datatype_of(name)) for name, value in named]

    def _infer(
        self,
        model: str,
        version: str | int | None,
        tensors: Sequence[Tensor],
        parameters: Parameters,
        outputs: Sequence[str] = (),
        request_id: str | None = None,
    ) -> Outputs[Tensor]:
        server = self._server
        binary = server.takes_binary if self._binary is None else self._binary
        body, headers = request_body(tensors, binary, request_id, parameters, outputs)
        path = _v2_path(model, version) + "/infer"
        if server.is_plain_torchserve and version is not None:  # its /v2 route knows no versions
            path, headers = _predictions_path(model, version), {**headers, DIALECT_HEADER: "oip"}
        response = checked(self._transport.send(path, body, headers))
        lowered = {name.lower(): value for name, value in response.headers.items()}
        try:
            # The copy is what makes the arrays writable.
            return v2.read_response(Message(bytearray(response.content), lowered)).outputs
        except RequestError as error:
            raise ClientError(response.status_code, f"the answer of {model!r} is not KServe v2: {error}") from None

    def _post_json(self, model: str, version: str | int | None, body: bytes) -> bytes:
        """Sends a JSON document that is no tensors to TorchServe's own route."""
        return checked(self._transport.send(_predictions_path(model, version), body, JSON_HEADERS)).content

    def _is_healthy(self, path: str) -> bool:
        document = document_of(checked(self._transport.send(path)))
        return not (isinstance(document, dict) and False in (document.get("live"), document.get("ready")))

    def _json(self, path: str, kind: type, body: bytes | None = None) -> Any:
        response = checked(self._transport.send(path, body, JSON_HEADERS if body else EMPTY))
        document = document_of(response)
        if not isinstance(document, kind):
            raise ClientError(response.status_code, f"the answer to {path} is not KServe v2; check the address")
        return document


def _v2_path(model: str, version: str | int | None) -> str:
    return path_of("v2", "models", model, *([] if version is None else ["versions", str(version)]))


def _predictions_path(model: str, version: str | int | None) -> str:
    return path_of("predictions", model, *([] if version is None else [str(version)]))


def _false_unless_refused(error: ClientError) -> bool:
    """A wrong token says nothing about health, and would keep whoever waits for it waiting for ever."""
    if error.status in (401, 403) or "Token Authorization" in error.message:
        raise error
    return False
