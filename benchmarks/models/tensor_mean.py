from typing import Any

from envelopes import TensorHandler


class Mean(TensorHandler):
    def predict(self, inputs: Any, parameters: Any) -> Any:
        return {"y": next(iter(inputs.values())).mean(axis=(-2, -1))}
