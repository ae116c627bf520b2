"""The OpenAPI document against the worker: its examples are taken, and its schemas fit requests and answers."""

import io
import json

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from PIL import Image

from envelopes import Schema, TensorHandler
from envelopes._protocols.detect import DIALECT_HEADER
from envelopes._server.openapi.document import DocumentedModel, openapi_document
from envelopes.testing import LocalModel


def declared(*inputs, gives=()):
    def specs(entries):
        return [dict(zip(("name", "datatype", "shape"), entry)) for entry in entries]

    return Schema(specs(inputs), specs(gives))


def documented(schema, name="m"):
    return json.loads(json.dumps(openapi_document([DocumentedModel(name, {"1.0": schema}, "1.0")])))


def model_of(schema, function):
    return LocalModel(type("Handler", (TensorHandler,), {"schema": schema, "predict": lambda _, x: function(x)}))


def is_valid(document, schema, value):
    return Draft202012Validator({**schema, "components": document["components"]}).is_valid(value)


def try_example(document, path, model, dialect):
    operation = document["paths"][path]["post"]
    takes = operation["requestBody"]["content"]["application/json"]
    assert is_valid(document, takes["schema"], takes["example"])
    reply = model.send(takes["example"], {DIALECT_HEADER: dialect})
    assert reply.status == 200, reply.body
    assert is_valid(document, operation["responses"]["200"]["content"]["application/json"]["schema"], reply.json())


@pytest.mark.parametrize(
    "schema",
    [
        Schema.from_samples(np.float32([[1.5, 2]]), np.float32([[1.5, 2]])),
        Schema.from_samples({"$ref": np.uint8([[1]]), "on": np.array([True]), "raw": b"\xff\x00"}),
        Schema.from_samples("né"),
        declared(("x", "BF16", [-1, -1, 2]), ("k", "INT64", []), ("words", "BYTES", [2])),
    ],
)
def test_each_example_fits_its_schema_and_is_answered(schema):
    document, model = documented(schema), model_of(schema, dict)
    try_example(document, "/v2/models/m/infer", model, "oip")
    try_example(document, "/v1/models/m:predict", model, "tfserving")


def test_an_image_model_is_shown_a_picture_when_its_own_is_too_large():
    file = io.BytesIO()
    Image.effect_noise((200, 200), 50).save(file, "PNG")
    schema = Schema.from_samples({"image": file.getvalue()})
    model = model_of(schema, lambda inputs: [Image.open(io.BytesIO(inputs["image"][0])).convert("RGB").width])
    assert len(json.dumps(documented(schema))) < 10_000
    try_example(documented(schema), "/v2/models/m/infer", model, "oip")


@pytest.mark.parametrize(
    "changes", [{"name": "y"}, {"datatype": "INT16"}, {"shape": [1, 3]}, {"shape": [2]}, {"data": [1, 256]}]
)
def test_the_schema_refuses_what_the_model_does(changes):
    schema = declared(("x", "UINT8", [-1, 2]))
    document = documented(schema)
    takes = document["paths"]["/v2/models/m/infer"]["post"]["requestBody"]["content"]["application/json"]
    body = {"inputs": [{**takes["example"]["inputs"][0], **changes}]}
    assert not is_valid(document, takes["schema"], body)
    assert model_of(schema, dict).send(body).status == 400


@pytest.mark.parametrize(
    ("inputs", "output", "path", "dialect"),
    [
        (["text"], ("embedding", "FP32", [-1, 1]), "/v1/embeddings", "openai-embeddings"),
        (["text", "text_pair"], ("score", "FP32", [-1, 1]), "/v1/rerank", "cohere-rerank"),
        (["text"], ("generated_text", "BYTES", [-1]), "/v1/completions", "openai-completions"),
        (["text"], ("generated_text", "BYTES", [-1]), "/v2/models/m/generate", "generate"),
    ],
)
def test_a_text_model_has_the_routes_that_it_answers(inputs, output, path, dialect):
    schema = declared(*[(name, "BYTES", [-1]) for name in inputs], gives=[output])
    model = model_of(schema, lambda x: {output[0]: x["text"] if output[1] == "BYTES" else [[1.0]] * len(x["text"])})
    try_example(documented(schema), path, model, dialect)
    assert path not in documented(declared(("x", "FP32", [-1])))["paths"]


def test_a_large_tensor_makes_no_large_document():
    assert len(json.dumps(documented(Schema.from_samples(np.zeros((1, 3, 224, 224), "float32"))))) < 10_000


def test_no_name_or_sample_is_where_it_would_be_markup_or_a_template():
    name = "[evil](x){y}"
    document = documented(Schema.from_samples({name: np.array([name], object)}), name)
    assert "/v2/models/%5Bevil%5D%28x%29%7By%7D/infer" in document["paths"]
    descriptions = []
    json.loads(json.dumps(document), object_hook=lambda one: descriptions.append(one.get("description", "")))
    assert any(descriptions)
    assert "evil" not in "".join(descriptions)
