import time
from pathlib import Path

import envelopes


class Words(envelopes.TensorHandler):
    def predict(self, inputs, parameters):
        for word in inputs["text"][0].decode().split(" "):
            if word == "fail":
                raise envelopes.RequestError("no such word")
            while word == "wait" and not Path(parameters["until"]).exists():
                time.sleep(0.01)
            yield {"generated_text": [word.upper()], "length": [len(word)]}
