"""An echo that pauses over a long input, as a packed model does, until the test releases it."""

import os
import time
from pathlib import Path

from envelopes import TensorHandler
from envelopes._worker.context import pause


class Sliced(TensorHandler):
    def predict(self, inputs):
        calls = Path(os.environ["CALLS"])
        with calls.open("a") as file:
            file.write(f"{inputs['x'][0]:.0f}\n")
        while len(inputs["x"]) > 10 and not calls.with_suffix(".release").exists():
            time.sleep(0.02)
            pause(self.context)
        return {"y": inputs["x"]}
