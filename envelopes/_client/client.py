"""`Client`, for any server of KServe v2 over HTTP, and for a TorchServe with no gateway in front of it."""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from envelopes._client.answers import arrays_of, read_outputs, read_stream
from envelopes._client.errors import CertificateError, ClientError
from envelopes._client.inputs import input_tensors, needs_schema, request_body
from envelopes._client.transport import (
    FilePath,
    Transport,
    checked,
    checked_tls,
    document_of,
    message_of,
    parse_address,
    predictions_path,
    server_root,
    v2_path,
)
from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._protocols.streams import EVENT_STREAM
from envelopes._schema.schema import Schema
from envelopes._schema.signature import FRAME, Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import Array
from envelopes._tensors.messages import EMPTY, JSON_HEADERS
from envelopes._tensors.tensor import NO_PARAMETERS, Outputs, Parameters, Tensor

_BINARY_EXTENSION = "binary_tensor_data"
_NO_SUCH_ROUTE = (404, 405, 501)


class _Server(NamedTuple):
    takes_binary: bool
    is_plain_torchserve: bool


class Client:
    """`timeout` is in seconds, for the connection and for each wait on the answer. `headers` go with every request.

    Tensors travel in binary where the server has that extension; `binary` overrides what the server says.

    `api_key` is sent as a bearer token. `verify` names the PEM file of the CA to trust. For mutual TLS, `cert` is a
    PEM file with a certificate and its private key, or a pair of files.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float | None = 60,
        headers: Mapping[str, str] | None = None,
        binary: bool | None = None,
        api_key: str | None = None,
        verify: bool | FilePath = True,
        cert: FilePath | tuple[FilePath, FilePath] | None = None,
    ) -> None:
        tls = checked_tls(verify, cert)
        address = server_root(parse_address(url, tls.default_scheme))
        self._transport = Transport(address, timeout, headers or EMPTY, api_key, tls)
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
        tensors = self._tensors(model, version, inputs)
        return arrays_of(self._infer(model, version, tensors, parameters or NO_PARAMETERS, outputs or (), request_id))

    def stream(
        self,
        model: str,
        inputs: Any,
        *,
        version: str | int | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """As `infer`, but gives each piece that the model yields, as it arrives. A row handler's chunks are `bytes`.

        The request is sent at once. Closing the iterator, or dropping it, hangs up.
        """
        tensors = self._tensors(model, version, inputs)
        path, body, headers = self._request(
            model, version, tensors, parameters or NO_PARAMETERS, outputs or (), request_id
        )
        response = checked(self._transport.send(path, body, {**headers, "accept": EVENT_STREAM}, stream=True))
        return read_stream(response, self._transport.chunks(response), model)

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
                return self._is_healthy("/v2/health/ready" if model is None else v2_path(model, version) + "/ready")
            if model is None:
                return self._is_healthy("/ping")
            self.metadata(model, version)
            return True
        except ClientError as error:
            return _false_unless_refused(error)

    def metadata(self, model: str | None = None, version: str | int | None = None) -> dict[str, Any]:
        """The v2 metadata of a model, or of the server."""
        if not self._server.is_plain_torchserve:
            return dict(self._json("/v2" if model is None else v2_path(model, version), dict))
        if model is None:
            return {"name": "torchserve", "version": "", "extensions": [_BINARY_EXTENSION]}
        query = {**JSON_HEADERS, "describe": "True", DIALECT_HEADER: SCHEMA_QUERY}
        response = checked(self._transport.send(predictions_path(model, version), b"{}", query))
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
        """The inputs that the model declares, or none if the server has no such route."""
        try:
            metadata = self.metadata(model, version)
        except ClientError as error:
            is_unknown_model = error.status == 404 and model in re.findall(r"[\w./-]*\w", error.message)
            if error.status in (None, 401) or is_unknown_model:
                raise
            return Signature()
        specs = (TensorSpec(one["name"], one["datatype"], tuple(one["shape"])) for one in metadata.get("inputs") or ())
        return Signature(tuple(specs), sample_kind=FRAME if metadata.get("parameters") == {"table": True} else None)

    def _tensors(self, model: str, version: str | int | None, inputs: Any) -> list[Tensor]:
        return input_tensors(inputs, self._takes(model, version) if needs_schema(inputs) else Signature())

    def _infer(
        self,
        model: str,
        version: str | int | None,
        tensors: Sequence[Tensor],
        parameters: Parameters,
        outputs: Sequence[str] = (),
        request_id: str | None = None,
    ) -> Outputs[Tensor]:
        request = self._request(model, version, tensors, parameters, outputs, request_id)
        response = checked(self._transport.send(*request))
        return read_outputs(message_of(response, response.content), model)

    def _request(
        self,
        model: str,
        version: str | int | None,
        tensors: Sequence[Tensor],
        parameters: Parameters,
        outputs: Sequence[str],
        request_id: str | None,
    ) -> tuple[str, bytes, Mapping[str, str]]:
        server = self._server
        binary = server.takes_binary if self._binary is None else self._binary
        wanted = [outputs] if isinstance(outputs, str) else outputs
        body, headers = request_body(tensors, binary, request_id, parameters, wanted)
        if server.is_plain_torchserve and version is not None:  # its /v2 route knows no versions
            return predictions_path(model, version), body, {**headers, DIALECT_HEADER: "oip"}
        return v2_path(model, version) + "/infer", body, headers

    def _post_json(self, model: str, version: str | int | None, body: bytes) -> bytes:
        """Sends a JSON document that is no tensors to TorchServe's own route."""
        return checked(self._transport.send(predictions_path(model, version), body, JSON_HEADERS)).content

    def _is_healthy(self, path: str) -> bool:
        document = document_of(checked(self._transport.send(path)))
        return not (isinstance(document, dict) and False in (document.get("live"), document.get("ready")))

    def _json(self, path: str, kind: type, body: bytes | None = None) -> Any:
        response = checked(self._transport.send(path, body, JSON_HEADERS if body else EMPTY))
        document = document_of(response)
        if not isinstance(document, kind):
            raise ClientError(response.status_code, f"the answer to {path} is not KServe v2; check the address")
        return document


def _false_unless_refused(error: ClientError) -> bool:
    """A wrong key or certificate says nothing about health, and would keep whoever waits for it waiting for ever."""
    if isinstance(error, CertificateError) or error.status in (401, 403) or "Token Authorization" in error.message:
        raise error
    return False
