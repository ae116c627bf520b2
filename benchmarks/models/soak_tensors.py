from typing import Any

from envelopes import TensorHandler


class AddOne(TensorHandler):
    """Works in place, so a retry from touched input would show. A value of -13 crashes the call."""

    def predict(self, inputs: Any) -> Any:
        (values,) = inputs.values()
        values += 1
        if (values == -12).any():
            raise ValueError("unlucky")
        return values
