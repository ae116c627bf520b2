"""Pipelines and their parts. Each archive holds this whole file, and names one class."""

import asyncio
import os
import time
from pathlib import Path

import numpy as np

from envelopes import ClientError, Model, RequestError, Schema, TensorHandler


class Double(TensorHandler):
    """13 kills its worker. With the parameter `mark`, it makes that file, and waits until it is gone."""

    schema = Schema([{"name": "x", "datatype": "INT64", "shape": [-1, -1]}])
    factor = 2

    def predict(self, inputs, parameters):
        if (inputs["x"] < 0).any():
            raise RequestError("x is negative")
        if (inputs["x"] == 13).any():
            os._exit(1)
        if "mark" in parameters:
            Path(parameters["mark"]).touch()
            while Path(parameters["mark"]).exists():
                time.sleep(0.01)
        return {"y": inputs["x"] * self.factor}


class Triple(Double):
    factor = 3


class Chain(TensorHandler):
    double = Model("double")
    schema = Schema.from_samples({"x": np.ones((1, 1), "int64")})

    def predict(self, inputs, parameters):
        once = self.double.infer(inputs, parameters=parameters)["y"]
        return {"y": self.double.infer(once)["y"] + 1}


class Fan(TensorHandler):
    parts = (Model("double"), Model("chain", version="1.0"))

    async def predict(self, inputs):
        left, right = await asyncio.gather(*(part.infer_async(inputs) for part in self.parts))
        return {"y": left["y"] + right["y"]}


class Early(TensorHandler):
    def initialize(self, context):
        self.chain = Model("chain")
        self.offset = self.chain.infer([[1]])["y"]

    def predict(self, inputs):
        return {"y": inputs["x"] + self.offset}


class Any(TensorHandler):
    """Calls the first of the models that the parameter `route` names, and has that call the rest."""

    def predict(self, inputs, parameters):
        name, _, rest = parameters["route"].partition(" ")
        try:
            return Model(name).infer(inputs, parameters={"route": rest} if rest else None)
        except ClientError as error:
            if parameters.get("catches"):
                return {"y": [error.status]}
            raise


class Words(TensorHandler):
    def predict(self, inputs, parameters):
        try:
            for word in inputs["text"][0].split():
                if word == b"fail":
                    raise RequestError("a word failed")
                yield {"word": [word]}
                while word == b"again":
                    time.sleep(0.01)
                    yield {"word": [word]}
        finally:
            if "mark" in parameters:
                Path(parameters["mark"]).touch()


class Shout(TensorHandler):
    words = Model("words")

    def predict(self, inputs, parameters):
        for piece in self.words.stream(inputs, parameters=parameters):
            yield {"word": [piece["word"][0].upper()]}


class ShoutAsync(TensorHandler):
    shout = Model("shout")

    async def predict(self, inputs, parameters):
        async for piece in self.shout.stream(inputs, parameters=parameters):
            yield {"word": [piece["word"][0] + b"!"]}


class Ping(Chain):
    double = Model("pong")


class Pong(Chain):
    double = Model("ping")


def kinds(rows, context):
    return rows and [type(row["data"]).__name__ for row in rows]


KINDS = Model("kinds")


def over_rows(rows, context):
    return rows and [KINDS.infer({"text": [row["data"]]})["text"][0].decode() for row in rows]
