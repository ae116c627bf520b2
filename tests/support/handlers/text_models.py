"""Toy models for the text dialects, whose tokens are words."""

import json
from itertools import zip_longest

import numpy as np

import envelopes
from envelopes import Schema, TensorHandler


def schema(inputs, **outputs):
    return Schema(
        [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in inputs],
        [
            {"name": name, "datatype": kind, "shape": [-1] * (1 + (name == "embedding"))}
            for name, kind in outputs.items()
        ],
    )


class Embedder(TensorHandler):
    schema = schema(["text"], embedding="FP32")

    def initialize(self, context):
        self.call_sizes = []

    @staticmethod
    def vectors(texts):
        vectors = np.array([[len(text), 1, 2] for text in texts], "float32")
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def predict(self, inputs):
        texts = inputs["text"]
        self.call_sizes.append(len(texts))
        return {"embedding": self.vectors(texts), "envelopes.prompt_tokens": [len(text.split()) for text in texts]}


class Reranker(TensorHandler):
    schema = schema(["text", "text_pair"], score="FP32")

    def predict(self, inputs):
        pairs = zip(inputs["text"], inputs["text_pair"])
        shared = np.array([len({*query.split()} & {*document.split()}) for query, document in pairs])
        return {"score": shared / 2, "logits": shared[:, None]}


class Generator(TensorHandler):
    schema = schema(["text"], generated_text="BYTES")

    def chat_prompt(self, messages):
        return " ".join(f"{one['role']}:{one['content']}" for one in messages)

    def predict(self, inputs, parameters):
        prompts = [text.decode().split() for text in inputs["text"]]
        answers = [words[: parameters.get("max_tokens")] for words in prompts]
        for words in zip_longest(*answers):
            if "crash" in words:
                raise ValueError
            yield {"generated_text": [f"{word.upper()} " if word else "" for word in words]}
        yield {
            "envelopes.prompt_tokens": [len(words) for words in prompts],
            "envelopes.completion_tokens": [len(words) for words in answers],
            "envelopes.finish_reason": ["stop" if one == all else "length" for one, all in zip(answers, prompts)],
        }


class Transcriber(TensorHandler):
    schema = schema(["audio"], text="BYTES")

    def predict(self, inputs, parameters):
        texts = [audio.decode() for audio in inputs["audio"]]
        parts = [[{"start": 0, "end": 1.5, "text": text, "word": text}] for text in texts]
        details = [json.dumps({"duration": 2, "segments": part, "words": part}) for part in parts]
        return {"text": [f"{text} {parameters}" for text in texts], "envelopes.transcript": details}


embedder, reranker, generator, transcriber = map(envelopes.wrap, (Embedder, Reranker, Generator, Transcriber))
