"""The same pipeline on BentoML. Its steps are services of their own, as ours are models of their own."""

import bentoml
import numpy as np


def step(name):
    class Step:
        @bentoml.api
        async def add(self, x: np.ndarray) -> np.ndarray:
            return x + 1

    Step.__name__ = Step.__qualname__ = name
    return bentoml.service(Step, name=name, logging={"access": {"enabled": False}}, metrics={"enabled": False})


Step0, Step1, Step2 = map(step, ["Step0", "Step1", "Step2"])


@bentoml.service(logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Pipeline:
    first, second, third = bentoml.depends(Step0), bentoml.depends(Step1), bentoml.depends(Step2)

    @bentoml.api
    async def run(self, x: np.ndarray) -> np.ndarray:
        for part in (self.first, self.second, self.third):
            x = await part.add(x)
        return x
