"""A pipeline of three steps, each of which adds one."""

from envelopes import Model, TensorHandler


class Step(TensorHandler):
    def predict(self, inputs):
        return {"x": inputs["x"] + 1}


class Pipeline(TensorHandler):
    steps = tuple(Model(f"step{number}") for number in range(3))

    async def predict(self, inputs):
        for step in self.steps:
            inputs = await step.infer_async(inputs)
        return inputs


class PlainPipeline(Pipeline):
    def predict(self, inputs):
        for step in self.steps:
            inputs = step.infer(inputs)
        return inputs
