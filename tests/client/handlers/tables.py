import random
import time

import numpy as np

import envelopes


class Tables(envelopes.TensorHandler):
    def predict(self, inputs, parameters):
        first = next(iter(inputs.values()))
        time.sleep(random.random() * parameters.get("sleep", 0) + parameters.get("stall", 0))
        if len(first) > parameters.get("most", len(first)):
            raise MemoryError
        if "poison" in parameters and (first == parameters["poison"]).any():
            raise envelopes.RequestError("that is poison")
        if "file" in inputs:
            if b"" in first.tolist():
                raise envelopes.RequestError("that is no picture")
            return {"size": np.array([len(one) for one in first])}
        answers = {
            "echo": lambda: inputs,
            "total": lambda: {"y": first.sum(keepdims=True)},
            "share": lambda: {"y": first / first.max()},
            "objects": lambda: [{"n": int(one)} for one in first],
            "wide": lambda: {"y": np.zeros((len(first), len(first)))},
            "twice": lambda: {"y": first * 2},
        }
        return answers[parameters.get("answer", "twice" if len(inputs) == 1 else "echo")]()
