"""One random request of the soak, and the check of its answer."""

from __future__ import annotations

import gzip
import io
import json
import socket
import time
from typing import Any

import grpc
import numpy as np
import requests
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.models.soak_fates import FATES

_SHAPES = [(1, 4), (1, 4), (3, 4), (2, 7), (5, 1), (4, 600)]
_ROW_FORMS = ("json", "binary", "gzip", "instances")
_TENSOR_FORMS = (*_ROW_FORMS, "columns", "csv", "npy")
_STATUSES = {"good": 200, "malformed": 400, "crashing": 500, "exiting": 500, "segfaulting": 500, "hanging": 500}
_MILD_MIX = {"good": 0.9, "malformed": 0.05, "crashing": 0.05}
_DEADLY_MIX = {**_MILD_MIX, "good": 0.8758, "leaving": 0.02, "exiting": 0.002, "segfaulting": 0.002, "hanging": 0.0002}
_GRPC_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.INTERNAL: 500}
_TIMEOUT = 60


class Caller:
    def __init__(self, seed: int, url: str, grpc_address: str | None, kills_workers: bool) -> None:
        self._mix = _DEADLY_MIX if kills_workers else _MILD_MIX
        self._random = np.random.default_rng(seed)
        self._url = url
        self._session = requests.Session()
        self._stub = grpc_address and service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(grpc_address))

    def call(self, kind: str = "") -> str:
        """Returns the kind of request. Raises `AssertionError` for an answer that is not this request's own."""
        pick = self._random.choice
        kind, model = kind or str(pick(list(self._mix), p=list(self._mix.values()))), str(pick(["rows", "tensors"]))
        form = str(pick([*(_ROW_FORMS if model == "rows" else _TENSOR_FORMS), *(["grpc"] if self._stub else [])]))
        values = self._random.integers(0, 2**40, _SHAPES[pick(len(_SHAPES))])
        tag = f"t{values.flat[0]}"
        if kind == "leaving":
            self._leave(*_encoded(model, "json", values, tag)[:2])
            return kind
        if kind in FATES:
            values.flat[-1] = FATES[kind]
        send = self._over_grpc if form == "grpc" else self._over_http
        status, answer = send(model, form, values, tag, kind == "malformed")
        assert status == _STATUSES[kind], (kind, model, form, status, answer)
        assert status != 200 or np.array_equal(answer, values + 1), (model, form, values, answer)
        return kind

    def _leave(self, path: str, body: bytes) -> None:
        """In mid-upload, in the queue, or while the handler runs."""
        sent = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(body), body)
        host, port = self._url.removeprefix("http://").split(":")
        with socket.create_connection((host, int(port)), _TIMEOUT) as connection:
            connection.sendall(sent[: -10 if self._random.random() < 0.3 else None])
            time.sleep(self._random.random() / 100)

    def _over_grpc(self, model: str, form: str, values: Any, tag: str, is_cut: bool) -> tuple[int | None, Any]:
        request = service_pb2.ModelInferRequest(
            model_name=model, id=tag, raw_input_contents=[values.tobytes()[is_cut:]]
        )
        request.inputs.add(name="input-0", datatype="INT64", shape=values.shape)
        try:
            response = self._stub.ModelInfer(request, timeout=_TIMEOUT)  # type: ignore[union-attr]
        except grpc.RpcError as error:
            return _GRPC_STATUSES.get(error.code()), error.details()
        assert response.id == tag
        return 200, np.frombuffer(response.raw_output_contents[0], "int64").reshape(response.outputs[0].shape)

    def _over_http(self, model: str, form: str, values: Any, tag: str, is_cut: bool) -> tuple[int | None, Any]:
        path, body, headers = _encoded(model, form, values, tag)
        if is_cut:
            # Under auto, a row handler takes broken JSON as it is, so this fault must leave the JSON whole.
            body = _encoded(model, form, values, tag, is_faulty=True)[1] if form in _ROW_FORMS else body[:-1] + b"?,?"
        response = self._session.post(self._url + path, body, headers={**headers, "tracestate": tag}, timeout=_TIMEOUT)
        assert response.headers["tracestate"] == response.headers.get("x-served", tag) == tag
        if not response.ok:
            return response.status_code, response.json()
        if form == "npy":
            return 200, np.load(io.BytesIO(response.content))
        if form == "csv":
            return 200, np.loadtxt(response.text.splitlines(), "int64", delimiter=",", ndmin=2)
        answer = response.json()
        if form in ("instances", "columns"):
            return 200, answer["predictions" if form == "instances" else "outputs"]
        assert answer["id"] == tag
        return 200, np.reshape(answer["outputs"][0]["data"], answer["outputs"][0]["shape"])


def _encoded(
    model: str, form: str, values: Any, tag: str, is_faulty: bool = False
) -> tuple[str, bytes, dict[str, str]]:
    file = io.BytesIO()
    if form == "npy":
        np.save(file, values)
        return f"/predictions/{model}", file.getvalue(), {"Content-Type": "application/x-npy"}
    if form == "csv":
        np.savetxt(file, values, "%d", ",")
        return f"/predictions/{model}", file.getvalue(), {"Content-Type": "text/csv"}
    if form in ("instances", "columns"):
        document = {"instances" if form == "instances" else "inputs": [] if is_faulty else values.tolist()}
        return f"/v1/models/{model}:predict", json.dumps(document).encode(), {"Content-Type": "application/json"}
    path, described = (
        f"/v2/models/{model}/infer",
        {"name": "input-0", "datatype": "INT46" if is_faulty else "INT64", "shape": values.shape},
    )
    if form == "binary":
        head = json.dumps({"id": tag, "inputs": [{**described, "parameters": {"binary_data_size": values.nbytes}}]})
        return path, head.encode() + values.tobytes(), {"Inference-Header-Content-Length": str(len(head))}
    body = json.dumps({"id": tag, "inputs": [{**described, "data": values.tolist()}]}).encode()
    return (path, gzip.compress(body, 1), {"Content-Encoding": "gzip"}) if form == "gzip" else (path, body, {})
