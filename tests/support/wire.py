"""Requests as a client writes them, made without the project's codec."""

import io
import json

import numpy as np

from envelopes import Schema, TensorHandler
from envelopes._worker.call import Frontend, WorkerCall
from envelopes.testing import LocalModel, message

JSON = {"Content-Type": "application/json"}
CSV = {"Content-Type": "text/csv"}
NPY = {"Content-Type": "application/x-npy"}


class Echo(TensorHandler):
    def predict(self, inputs):
        return inputs


def echo_for(value):
    """An echo, whose outputs are declared as columns if `value` has them."""
    columns = isinstance(value, dict) and Schema.from_samples(value).inputs
    return LocalModel(predicting(lambda inputs, _: inputs, Schema(outputs=columns or None)))


def predicting(function, schema=None):
    """A tensor handler made of `function(inputs, parameters)`."""
    return type("Handler", (TensorHandler,), {"schema": schema, "predict": lambda self, *given: function(*given)})


def per_row(function):
    """A row handler made of `function(row)`."""
    return lambda rows, context: rows and [function(row) for row in rows]


def entry(name, data, shape=None, datatype="FP32", **extra):
    return {"name": name, "shape": [len(data)] if shape is None else shape, "datatype": datatype, "data": data, **extra}


def v2(*entries, headers=None, **fields):
    return message({"inputs": entries, **fields}, headers)


def v2_binary(name, raw, shape, datatype, **fields):
    sized = {"name": name, "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": len(raw)}}
    head = json.dumps({"inputs": [sized], **fields}).encode()
    return message(head + raw, {"Inference-Header-Content-Length": str(len(head))})


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def status_of(reply):
    return getattr(reply, "status_code", None) or reply.status


def outputs(reply):
    assert status_of(reply) == 200, reply.json()
    return reply.json()["outputs"]


def data(reply):
    (output,) = outputs(reply)
    return output["data"]


def error(reply, status):
    assert status_of(reply) == status, getattr(reply, "text", reply)
    return reply.json()["error"]


def events(reply):
    """What a stream of server-sent events holds: JSON, or OpenAI's `[DONE]`."""
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    body = reply.content if hasattr(reply, "content") else reply.body
    lines = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: ")]
    return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]


def form(model, fields, headers=None):
    """Sends a `LocalModel` the fields of a multipart form: each a name, a content type and a value."""
    content_type = "multipart/form-data; boundary=x"
    call = WorkerCall("id", {"content-type": content_type, **(headers or {})}, content_type, b"")
    call.form, call.dialect = fields, call.headers.get("envelopes-dialect", "")
    model._host.run([call], Frontend())
    return call.reply
