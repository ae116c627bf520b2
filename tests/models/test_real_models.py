"""Packs a real model of each task, and compares it with calling that model directly, one item at a time.

They download 4 GB, so they need `--slow`. `-rP` shows the largest differences.
"""

import base64
import importlib.util
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from packing.tools import loaded, succeeds
from PIL import Image, ImageDraw
from sentence_transformers import CrossEncoder, SentenceTransformer

from envelopes.testing import message

TEXTS = ["Fine.", "A dull, slow and joyless film that I could not finish.", " naïve café 🙂\n", "word " * 700, ""]
FACTS = ["Ada Lovelace was born in London in 1815.", "Oslo has about 700,000 inhabitants.", "Cats purr."]
LONG_FACT = "The committee met again and agreed on nothing. " * 150 + FACTS[0]

pytestmark = pytest.mark.slow
needs_timm = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs the timm extra")


class Packed:
    def __init__(self, name, folder):
        succeeds("pack", name, "--name", "m", "--batch-size", 8, cwd=folder)
        self.name, self.model = name, loaded(folder / "model_store/m.mar")

    def answers(self, rows, **parameters):
        """For each way of sending the rows, their predictions: alone, in one request, and in one batch of requests."""
        rows = [{name: _as_json(value) for name, value in row.items()} for row in rows]
        whole, *singles = (
            message({"instances": part, "parameters": parameters}) for part in [rows, *([row] for row in rows)]
        )
        for replies in (list(map(self.model.send, singles)), [self.model.send(whole)], self.model.send_batch(singles)):
            assert all(reply.status == 200 for reply in replies), [reply.body[:200] for reply in replies]
            yield [prediction for reply in replies for prediction in reply.json()["predictions"]]

    def assert_close(self, rows, expected, read=lambda prediction: prediction, **parameters):
        expected = np.concatenate([np.ravel(one) for one in expected])
        found = [np.concatenate([np.ravel(read(one)) for one in way]) for way in self.answers(rows, **parameters)]
        print(self.name, "alone, in a request, in a batch:", *(f"{np.abs(way - expected).max():.0e}" for way in found))
        np.testing.assert_allclose(found, [expected] * 3, rtol=0, atol=max(1e-4, 2e-5 * np.abs(expected).max()))

    def assert_equal(self, rows, expected, read=lambda prediction: prediction, **parameters):
        assert [list(map(read, way)) for way in self.answers(rows, **parameters)] == [expected] * 3
        print(self.name, "gives the same:", f"{expected!r:.300}")


def _as_json(value):
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value


def _parsed(value):
    return json.loads(value) if isinstance(value, str) else value


@pytest.fixture
def pack(tmp_path):
    with torch.no_grad():
        yield lambda name: Packed(name, tmp_path)
    shutil.rmtree(tmp_path)


def column(name, values):
    return [{name: value} for value in values]


def test_embedding(pack):
    packed = pack("sentence-transformers/all-MiniLM-L6-v2")
    packed.assert_close(column("text", TEXTS), list(map(SentenceTransformer(packed.name).encode, TEXTS)))


def test_reranking(pack):
    packed, query = pack("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Oslo?"
    library, documents = CrossEncoder(packed.name), FACTS + TEXTS
    expected = [library.predict([(query, text)], activation_fn=torch.nn.Identity()) for text in documents]
    packed.assert_close([{"text": query, "text_pair": text} for text in documents], expected, lambda one: one["logits"])


def test_text_classification(pack):
    packed = pack("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    direct = transformers.pipeline("text-classification", packed.name)
    expected = [direct.model(**direct.tokenizer(text, truncation=True, return_tensors="pt")).logits for text in TEXTS]
    packed.assert_close(column("text", TEXTS), expected, lambda one: one["logits"])
    packed.assert_equal(column("text", TEXTS[:2]), ["POSITIVE", "NEGATIVE"], lambda one: one["label"])


def test_zero_shot(pack):
    packed, labels = pack("facebook/bart-large-mnli"), ["animals", "history", "cities"]
    direct = transformers.pipeline("zero-shot-classification", packed.name)
    expected = [direct(text, labels)["scores"] for text in FACTS]
    packed.assert_close(column("text", FACTS), expected, lambda one: one["scores"], candidate_labels=labels)
    best = ["history", "cities", "animals"]
    packed.assert_equal(column("text", FACTS), best, lambda one: one["label"], candidate_labels=labels)


def test_fill_mask(pack):
    packed, texts = pack("distilbert/distilbert-base-uncased"), ["Cats [MASK].", "Oslo is the [MASK] of Norway."]
    expected = [[one["score"] for one in row] for row in map(transformers.pipeline("fill-mask", packed.name), texts)]
    packed.assert_close(column("text", texts), expected, lambda one: one["score"])


def test_entities(pack):
    packed = pack("dslim/bert-base-NER")
    direct = transformers.pipeline("ner", packed.name, aggregation_strategy="simple")

    def numbers(entities):
        return [[one["score"], one["start"], one["end"]] for one in _parsed(entities)]

    packed.assert_close(column("text", FACTS), [numbers(direct(text)) for text in FACTS], numbers)
    packed.assert_equal([{"text": LONG_FACT}], ["London"], lambda entities: _parsed(entities)[-1]["word"])


def test_question_answering(pack):
    """transformers 5 has no pipeline for it, so this takes the likeliest start and end, as the model's card does."""
    packed = pack("distilbert/distilbert-base-cased-distilled-squad")
    tokenizer = transformers.AutoTokenizer.from_pretrained(packed.name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(packed.name)
    questions, expected = ["Where was Ada born?", "How many people live in Oslo?", "What do cats do?"], []
    for question, context in zip(questions, FACTS):
        result = model(**(tokens := tokenizer(question, context, return_tensors="pt")))
        places = [0, *(place for place, part in enumerate(tokens.sequence_ids()) if part)]
        expected.append(result.start_logits[0, places].softmax(0).max() * result.end_logits[0, places].softmax(0).max())
    rows = [{"question": question, "context": context} for question, context in zip(questions, FACTS)]
    packed.assert_close(rows, expected, lambda one: one["score"])
    rows.append({"question": questions[0], "context": LONG_FACT})
    packed.assert_equal(rows, ["London", "700,000", "purr", "London"], lambda one: one["answer"])


def photographs():
    """A fractal, and a clock's face."""
    clock = Image.new("RGB", (300, 400), "tan")
    pen = ImageDraw.Draw(clock)
    pen.ellipse((50, 100, 250, 300), "white", "black", 8)
    pen.line([(150, 125), (150, 200), (195, 225)], "black", 6)
    for hour in range(1, 13):
        place = (150 + 78 * np.sin(hour * np.pi / 6), 200 - 78 * np.cos(hour * np.pi / 6))
        pen.text(place, str(hour), "black", anchor="mm", font_size=20)
    files = []
    for image in (Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB"), clock):
        image.save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return column("image", files), [Image.open(io.BytesIO(file)) for file in files]


def test_image_classification(pack):
    packed, (rows, images) = pack("microsoft/resnet-50"), photographs()
    processor = transformers.AutoImageProcessor.from_pretrained(packed.name, backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained(packed.name)
    expected = [model(**processor(image, return_tensors="pt")).logits for image in images]
    packed.assert_close(rows, expected, lambda one: one["logits"])
    assert "clock" in packed.model.send(rows[1]["image"]).json()["label"][0]


@needs_timm
def test_timm(pack):
    import timm

    packed, (rows, images) = pack("timm/resnet18.a1_in1k"), photographs()
    model = timm.create_model(f"hf-hub:{packed.name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    packed.assert_close(rows, [model(transform(image)[None]) for image in images], lambda one: one["logits"])
    packed.assert_equal(rows[1:], [True], lambda one: "clock" in one["label"])


@needs_timm
def test_object_detection(pack):
    packed, (rows, images) = pack("facebook/detr-resnet-50"), photographs()
    processor = transformers.AutoImageProcessor.from_pretrained(packed.name, backend="pil")
    direct = transformers.pipeline("object-detection", packed.name, image_processor=processor)

    def numbers(objects):
        return [[one["score"], *one["box"].values()] for one in _parsed(objects)]

    packed.assert_close(rows, [numbers(direct(image)) for image in images], numbers)
    packed.assert_equal(rows[1:], [["clock"]], lambda objects: [one["label"] for one in _parsed(objects)])
