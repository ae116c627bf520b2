from typing import Any

from soak_fates import suffer

from envelopes import TensorHandler


class AddOne(TensorHandler):
    """Works in place, so a retry from touched input would show."""

    def predict(self, inputs: Any) -> Any:
        (values,) = inputs.values()
        values += 1
        suffer(values - 1)
        return values
