import numpy as np

from envelopes import RequestError, TensorHandler


class Probe(TensorHandler):
    """Echoes, but fails on certain values, and tells the size of its call to an input named `count`."""

    def predict(self, inputs):
        for array in inputs.values():
            if array.dtype.kind in "if" and (array == -13).any():
                raise ValueError("unlucky")
            if array.dtype.kind in "if" and (array == -4).any():
                raise RequestError("refused")
        return {name: np.full(len(array), len(array)) if name == "count" else array for name, array in inputs.items()}
