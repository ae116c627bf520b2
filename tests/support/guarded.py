"""Calls to the `rows` model of a gateway that has keys, TLS or observers."""

import subprocess

import requests

from envelopes._protocols import protobuf
from support.rig import SCRIPTS

SERVICE = "inference.GRPCInferenceService"
messages = protobuf.messages()
INFER = "/v2/models/rows/infer"


def ask(server, name="header", value="x", path=INFER, **keywords):
    body = {"inputs": [{"name": name, "shape": [1], "datatype": "BYTES", "data": [value]}]}
    return requests.post(server.url + path, json=body, timeout=60, **keywords)


def grpc_request(name="header", value="x"):
    tensor = {"name": name, "shape": [1], "datatype": "BYTES", "contents": {"bytes_contents": [value.encode()]}}
    return messages.ModelInferRequest(model_name="rows", inputs=[tensor]).SerializeToString()


def grpc_infer(channel, request=None, metadata=()):
    call = channel.unary_unary(f"/{SERVICE}/ModelInfer", None, messages.ModelInferResponse.FromString)
    return call(request or grpc_request(), metadata=metadata, timeout=60)


def stream_infer(channel, outgoing, metadata=()):
    call = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer", None, messages.ModelStreamInferResponse.FromString)
    return call(outgoing, metadata=metadata, timeout=60)


def refusal_at_start(store, *flags):
    """The one line with which the command gives up."""
    command = [SCRIPTS / "envelopes", "serve", "--model-store", store, "--http-port", "0", *flags]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1
    return line
