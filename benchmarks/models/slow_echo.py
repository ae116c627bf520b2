import time
from typing import Any

from envelopes import TensorHandler


class SlowEcho(TensorHandler):
    def predict(self, inputs: Any) -> Any:
        time.sleep(0.005)  # so that a replica always has requests in flight
        return inputs
