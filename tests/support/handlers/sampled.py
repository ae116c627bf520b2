import numpy as np

from envelopes import Schema, TensorHandler


class Sampled(TensorHandler):
    schema = Schema.from_samples(
        {"features": np.ones((1, 3), "float32")}, {"doubled": np.ones((1, 3), "float32"), "total": np.float32(3)}
    )

    def predict(self, inputs):
        return {"doubled": inputs["features"] * 2, "total": inputs["features"].sum()}
