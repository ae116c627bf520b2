from typing import Any

from envelopes import TensorHandler


class Echo(TensorHandler):
    def predict(self, inputs: Any, parameters: Any) -> Any:
        return inputs
