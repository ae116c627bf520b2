"""Tensor handlers whose timing matters."""

import asyncio
import time
from pathlib import Path

import envelopes


class Slow(envelopes.TensorHandler):
    def predict(self, inputs):
        time.sleep(1)
        return inputs


class Gated(envelopes.TensorHandler):
    """Yields its second piece only once the file named by its input exists."""

    def predict(self, inputs):
        yield {"said": ["first"]}
        while not Path(inputs["gate"][0].decode()).exists():
            time.sleep(0.01)
        yield {"said": ["second"]}


class Overlapping(envelopes.TensorHandler):
    """Answers two callers once both have arrived."""

    arrived = 0

    def initialize(self, context):
        time.sleep(2)  # TorchServe loses an async worker that loads before its frontend has begun to wait

    async def predict(self, inputs):
        self.arrived += 1
        while self.arrived % 2:
            await asyncio.sleep(0.01)
        yield [self.context.get_request_header(0, "x-user")]
        yield [b"+".join(next(iter(inputs.values())))]


class Flood(envelopes.TensorHandler):
    """Streams without end. Asked with the text `count`, it tells how many pieces it has made."""

    made = 0

    def predict(self, inputs):
        while inputs["text"][0] != b"count":
            self.made += 1
            yield {"generated_text": ["." * 100_000]}
        yield {"generated_text": [str(self.made)]}


slow, gated, overlapping, flood = map(envelopes.wrap, (Slow, Gated, Overlapping, Flood))
