from typing import Any

from envelopes import TensorHandler


class Echo(TensorHandler):
    def predict(self, inputs: Any) -> Any:
        return inputs
